"""The job process, the engine that starts it, and the worker that takes jobs from a broker."""
