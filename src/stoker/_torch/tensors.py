"""A tensor's memory and its count of writes, and tensors inside other values."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeGuard

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as has_parts

__all__ = ["has_parts", "pytree"]

_C: Any = torch._C
# Tensors that share memory have the same number, for as long as that memory lives.
storage_number: Callable[[torch.Tensor], int] = _C._storage_address
to_capsule: Callable[[torch.Tensor], object] = _C._to_dlpack


def has_storage(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and _C._has_storage(value)


def is_exposed(tensor: torch.Tensor) -> bool:
    """Whether its memory came from outside torch, is shared, or was lent to numpy."""
    return not tensor.untyped_storage().resizable()


def viewer(tensor: torch.Tensor) -> Callable[[Any], torch.Tensor]:
    """What makes a tensor like this one, over any storage that is large enough."""
    dtype, layout = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
    is_conj, is_neg = tensor.is_conj(), tensor.is_neg()

    def view(storage: Any) -> torch.Tensor:
        # `set_` with a layout would enlarge a storage that is too small.
        found = torch.empty(0, dtype=dtype, device=storage.device).set_(storage).as_strided(*layout)
        found = found.conj() if is_conj else found
        return found._neg_view() if is_neg else found

    return view


def uncounted_writes(tensors: Iterable[torch.Tensor]) -> AbstractContextManager[object]:
    counting = tuple(tensor for tensor in tensors if not tensor.is_inference())
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(counting)


def tolerances(dtype: torch.dtype) -> tuple[float, float]:
    """The relative and the absolute one that `assert_close` takes by default."""
    return torch.testing._comparison.default_tolerances(dtype)
