"""A compile service and shared cache for PyTorch."""

from stoker._bundle.api import export, load
from stoker._bundle.bundle import Bundle
from stoker._call.api import compile
from stoker._compare.api import compare
from stoker._compare.comparison import Comparison
from stoker._errors import StokerError
from stoker._predict.api import predict
from stoker._predict.prediction import Prediction
from stoker._report.ledger import stats, wait
from stoker._report.stats import Stats

__all__ = [
    "Bundle",
    "Comparison",
    "Prediction",
    "Stats",
    "StokerError",
    "compare",
    "compile",
    "export",
    "load",
    "predict",
    "stats",
    "wait",
]
