"""A file for each operator declares its C++ function, and says how a graph calls it."""

from stoker._kernels.ops import attention, convolve, enlarge, linear, norms, recurrent, turn
from stoker._kernels.ops.declare import FUNCTIONS

__all__ = ["FUNCTIONS", "attention", "convolve", "enlarge", "linear", "norms", "recurrent", "turn"]
