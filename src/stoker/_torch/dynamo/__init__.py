"""Dynamo, as a caller of the backend and as a tracer of one call."""
