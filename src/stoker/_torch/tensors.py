"""A tensor's memory and its count of writes, and tensors inside other values."""

import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeGuard

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as has_parts

__all__ = ["has_parts", "pytree"]

_C: Any = torch._C
_version_of = operator.attrgetter("_version")
# Tensors that share memory have the same number, for as long as that memory lives.
storage_number: Callable[[torch.Tensor], int] = _C._storage_address
to_capsule: Callable[[torch.Tensor], object] = _C._to_dlpack


def has_storage(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and _C._has_storage(value)


def write_counts(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Tensors that were made in inference mode count no writes."""
    try:
        return [*map(_version_of, tensors)]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def uncounted_writes(tensors: Iterable[torch.Tensor]) -> AbstractContextManager[object]:
    counting = tuple(tensor for tensor in tensors if not tensor.is_inference())
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(counting)


def tolerances(dtype: torch.dtype) -> tuple[float, float]:
    """The relative and the absolute one that `assert_close` takes by default."""
    return torch.testing._comparison.default_tolerances(dtype)
