"""Time and memory without running: a trace of steps, the work of each, and a roofline for that."""
