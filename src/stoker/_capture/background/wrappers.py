"""Models that release 78b209b pickled, as `torch.save` does, name these two at this place."""

from stoker._call.wrappers import Compiled, wrap

__all__ = ["Compiled", "wrap"]
