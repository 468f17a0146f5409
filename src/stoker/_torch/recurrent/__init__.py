"""torch's RNN kernels as operators, and the stand-ins that put those into a trace."""
