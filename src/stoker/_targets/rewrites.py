"""Operators that a compiler would get subtly wrong, spelled so that it matches eager."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stoker._targets import sequences

aten = torch.ops.aten
Function = Callable[..., Any]


def _check_indices(index: torch.Tensor, size: Any) -> None:
    aten._assert_async.msg(((index >= 0) & (index < size)).all(), "index out of range")


def _indexed(op: Function) -> Function:
    """Generated code wraps a negative index, and does not look at one whose result is unused."""

    def checked(tensor: torch.Tensor, dim: int, index: torch.Tensor, *args: Any, **kw: Any) -> Any:
        _check_indices(index, tensor.shape[dim] if tensor.dim() else 1)
        return op(tensor, dim, index, *args, **kw)

    return checked


def _embedding(weight: torch.Tensor, index: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    _check_indices(index, weight.shape[0])
    return aten.embedding.default(weight, index, *args, **kwargs)


def _assert_scalar(condition: Any, message: str) -> None:
    # Later operators may rely on the fact, so the shape environment has to learn it.
    torch._check(condition)
    if not isinstance(condition, bool):
        aten._assert_scalar.default(condition, message)


def _accumulated_in_float64(op: Function) -> Function:
    """Generated code adds float32 up in long runs, which drifts further than eager's tree of sums.
    It also picks its method by the size, which would cost a variant."""

    def summed(tensor: torch.Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
        dims = (args[0] if args else None) or range(tensor.dim())
        terms = math.prod(tensor.shape[dim] for dim in dims) if tensor.dim() else 1
        single = tensor.dtype == torch.float32 and dtype in (None, torch.float32)
        if not single or statically_known_true(terms <= _SHORT_SUM):
            return op(tensor, *args, dtype=dtype)
        return op(tensor.double(), *args).float()

    return summed


_SHORT_SUM = 32
SUMS = {
    str(op): _accumulated_in_float64(op)
    for op in (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
}
_INDEXED = (
    *(aten.index_select.default, aten.index_add.default, aten.index_copy.default),
    *(aten.gather.default, aten.index_reduce.default, aten.scatter_add.default),
    *(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce),
    aten.scatter_reduce.two,
)
REWRITES: dict[str, Function] = {
    **sequences.REWRITES,
    "aten.embedding.default": _embedding,
    **{str(op): _indexed(op) for op in _INDEXED},
    **SUMS,
    "aten._assert_scalar.default": _assert_scalar,
    # A decomposition may give other strides than the operator it replaces.
    "aten.view.default": aten.reshape.default,
    "aten._unsafe_view.default": aten.reshape.default,
    # Generated code reads memory and ignores the lazy bits, so none is ever set.
    "aten._conj.default": aten.conj_physical.default,
    "aten._neg_view.default": aten.neg.default,
    "aten.lift_fresh_copy.default": aten.clone.default,
}
