"""torch's global switches that change generated code or its results.

A graph records those that are not at their defaults, which puts them in its key, and the worker
sets them before it builds. `_graph.ops.SWITCHES` lists the values that each may have.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.utils.deterministic

_backends: Any = torch.backends
_deterministic: Any = torch.utils.deterministic
_FULL_PRECISION = ("none", "ieee")
_REDUCTIONS = ("fp16", "bf16")


def _precisions(device: str) -> dict[str, Any]:
    if device == "cuda":
        return {"cuda_matmul": _backends.cuda.matmul}
    return {name: getattr(_backends.mkldnn, name) for name in ("matmul", "conv", "rnn")}


def read(device: str) -> dict[str, str]:
    """The switches of this process that bear on a graph for the device."""
    found = {
        name: owner.fp32_precision
        for name, owner in _precisions(device).items()
        if owner.fp32_precision not in _FULL_PRECISION
    }
    if torch.are_deterministic_algorithms_enabled():
        warns = torch.is_deterministic_algorithms_warn_only_enabled()
        found["deterministic"] = "warn" if warns else "on"
        if not _deterministic.fill_uninitialized_memory:
            found["fill_memory"] = "off"
    for kind in _REDUCTIONS if device == "cuda" else ():
        if not getattr(_backends.cuda.matmul, f"allow_{kind}_reduced_precision_reduction"):
            found[f"{kind}_reduction"] = "off"
    return found


def apply(switches: Mapping[str, str]) -> None:
    """Set a graph's switches for good, in a process that has the defaults."""
    precisions = _precisions("cpu") | _precisions("cuda")
    for name, value in switches.items():
        if name in precisions:
            precisions[name].fp32_precision = value
        elif name == "deterministic":
            torch.use_deterministic_algorithms(True, warn_only=value == "warn")
        elif name == "fill_memory":
            _deterministic.fill_uninitialized_memory = False
        else:
            kind = name.removesuffix("_reduction")
            setattr(_backends.cuda.matmul, f"allow_{kind}_reduced_precision_reduction", False)
