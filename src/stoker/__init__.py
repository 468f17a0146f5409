"""A compile service and shared cache for PyTorch."""

from stoker._bundle.api import export, load
from stoker._bundle.bundle import Bundle
from stoker._capture.background.api import compile
from stoker._errors import StokerError
from stoker._runtime.registry import stats, wait
from stoker._runtime.stats import Stats

__all__ = ["Bundle", "Stats", "StokerError", "compile", "export", "load", "stats", "wait"]
