"""A compile service and shared cache for PyTorch."""

from stoker._capture.background.api import compile
from stoker._errors import StokerError
from stoker._runtime.registry import stats, wait
from stoker._runtime.stats import Stats

__all__ = ["Stats", "StokerError", "compile", "stats", "wait"]
