"""stoker's C++ kernels, and the passes that put them into a graph."""
