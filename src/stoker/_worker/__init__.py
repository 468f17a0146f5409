"""The job process, and the engine that starts it."""
