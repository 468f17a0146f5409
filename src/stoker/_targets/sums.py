"""Sums and means that are as accurate as eager's, for every target."""

import math
from collections.abc import Callable
from typing import Any

import torch

from stoker._torch.symbols import surely

aten = torch.ops.aten
_SHORT_SUM = 32


def would_drift(tensor: torch.Tensor, dims: Any, dtype: torch.dtype | None) -> bool:
    dims = dims or range(tensor.dim())
    terms = math.prod(tensor.shape[dim] for dim in dims) if tensor.dim() else 1
    single = tensor.dtype == torch.float32 and dtype in (None, torch.float32)
    # A GPU adds up in a tree anyway, and many take 32 times as long over float64.
    return single and tensor.is_cpu and not surely(terms <= _SHORT_SUM)


def _accumulated_in_float64(op: Callable[..., Any]) -> Callable[..., Any]:
    """Generated code adds float32 up in long runs, which drifts further than eager's tree of sums.
    It also picks its method by the size, which would cost a variant."""

    def summed(tensor: torch.Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
        if not would_drift(tensor, args[0] if args else None, dtype):
            return op(tensor, *args, dtype=dtype)
        return op(tensor.double(), *args).float()

    return summed


SUMS = {
    str(op): _accumulated_in_float64(op)
    for op in (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
}
