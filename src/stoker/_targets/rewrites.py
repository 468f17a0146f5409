"""Operators that a compiler would get subtly wrong, spelled so that it matches eager."""

from collections.abc import Callable
from typing import Any

import torch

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


REWRITES: dict[str, Function] = {
    "aten.embedding.default": _embedding,
    "aten.index_select.default": _indexed(aten.index_select.default),
    "aten.gather.default": _indexed(aten.gather.default),
    "aten.index_add.default": _indexed(aten.index_add.default),
    "aten.index_copy.default": _indexed(aten.index_copy.default),
    "aten._assert_scalar.default": _assert_scalar,
    # A decomposition may give other strides than the operator it replaces.
    "aten.view.default": aten.reshape.default,
    "aten._unsafe_view.default": aten.reshape.default,
    # Generated code reads memory and ignores the lazy bits, so none is ever set.
    "aten._conj.default": aten.conj_physical.default,
    "aten._neg_view.default": aten.neg.default,
    "aten.lift_fresh_copy.default": aten.clone.default,
}
