"""The modes of a thread that decide what an operator does."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["DispatchMode"]

_C: Any = torch._C


def without_autocast() -> AbstractContextManager[object]:
    return _C._DisableAutocast()  # type: ignore[no-any-return]


def without_overrides() -> AbstractContextManager[object]:
    """Switches `__torch_function__` off."""
    return _C.DisableTorchFunction()  # type: ignore[no-any-return]


def hooks_saved_tensors() -> bool:
    """Whether what autograd saves goes through hooks, as it does under `checkpoint`."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def in_transform() -> bool:
    """Whether the thread is within one of `torch.func`'s transforms."""
    return bool(_C._are_functorch_transforms_active())


@contextlib.contextmanager
def for_real() -> Iterator[None]:
    """Operators compute, though a tracer is at work on this thread."""
    with _disable_current_modes(), without_overrides():
        yield
