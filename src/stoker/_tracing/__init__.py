"""How a call gets its trace: the queue of cases, the tracer, and saved traces."""
