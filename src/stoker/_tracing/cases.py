"""A rough description of a call, which tells whether a trace that is under way will serve it."""

import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from stoker._torch import modes
from stoker._tracing import reach

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
_MAX_DEPTH = 6
_MAX_VALUES = 4096


@dataclass(frozen=True)
class Case:
    # A hash of the arguments' containers, types, strings, dtypes and ranks, and of torch's modes.
    structure: int
    # Every dimension of every tensor, in order.
    sizes: tuple[int, ...]
    numbers: tuple[int | float, ...]

    @property
    def kind(self) -> int:
        """Cases of one kind can share a trace. Sizes 0 and 1 always get their own."""
        return hash((self.structure, *(min(size, 2) for size in self.sizes)))

    def differences(self, other: "Case") -> frozenset[int]:
        return frozenset(at for at, (a, b) in enumerate(zip(self.sizes, other.sizes)) if a != b)


def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Case, list[torch.Tensor]]:
    """With the tensors that its sizes are of."""
    shape: list[object] = [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        modes.hooks_saved_tensors(),
    ]
    tensors: list[torch.Tensor] = []
    numbers: list[int | float] = []
    unvisited: list[tuple[Any, int]] = [((args, kwargs), 0)]
    while unvisited and len(shape) <= _MAX_VALUES:
        value, depth = unvisited.pop()
        shape.append(type(value))
        if isinstance(value, torch.Tensor):
            if not value.is_nested:
                shape.append((value.dtype, value.device, value.dim(), value.requires_grad))
                tensors.append(value)
        elif value is None or type(value) in (bool, str):
            shape.append(value)
        elif type(value) in (int, float):
            numbers.append(value)
        elif depth < _MAX_DEPTH and not callable(value):
            if isinstance(value, list | tuple):
                shape.append(len(value))
                unvisited += ((item, depth + 1) for item in value[:_MAX_VALUES])
            else:
                fields = dict(value if isinstance(value, dict) else getattr(value, "__dict__", {}))
                shape += (name if type(name) is str else None for name in fields)
                unvisited += ((item, depth + 1) for item in fields.values())
    sizes = tuple(size for tensor in tensors for size in tensor.shape)
    return Case(hash(tuple(shape)), sizes, tuple(numbers)), tensors


def reached(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """What lies near the function and its callable arguments."""
    return reach.values([function, *filter(callable, (*args, *kwargs.values()))], _MAX_DEPTH // 2)


def state_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """A hash of what the call may read beside its arguments."""
    state: list[object] = []
    for value in reached(function, args, kwargs):
        kind = type(value)
        if kind in reach.ATOMS:
            # Python hashes -1 as it does -2.
            state.append(value if value != -1 else "-1")
        elif kind in reach.TENSORS:
            state += (value.dtype, value.requires_grad, value.dim())
        elif kind is types.CodeType:
            state.append(id(value))
        else:
            state.append(0 if kind in reach.CONTAINERS and not value else kind)
    return hash(tuple(state))
