"""A rough description of a call, which tells whether a trace that is under way will serve it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

_MAX_DEPTH = 6
_MAX_VALUES = 4096


@dataclass
class Case:
    # Containers, types, dtypes, ranks and modes.
    structure: Hashable
    # Every dimension of every tensor, in order.
    sizes: tuple[int, ...]
    numbers: tuple[int | float, ...]
    # The arguments that `sizes` describes. The parent clears this, so as not to keep them alive.
    tensors: list[torch.Tensor] = field(compare=False)

    @property
    def kind(self) -> Hashable:
        """Cases of one kind can share a trace. Sizes 0 and 1 always get their own."""
        return self.structure, tuple(min(size, 2) for size in self.sizes)

    def covers(self, other: "Case", varying: frozenset[int]) -> bool:
        return (self.kind, self.numbers) == (other.kind, other.numbers) and (
            self.differences(other) <= varying
        )

    def differences(self, other: "Case") -> frozenset[int]:
        return frozenset(at for at, (a, b) in enumerate(zip(self.sizes, other.sizes)) if a != b)


def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Case:
    shape: list[object] = [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
    ]
    tensors: list[torch.Tensor] = []
    numbers: list[int | float] = []

    def visit(value: Any, depth: int) -> None:
        if len(shape) > _MAX_VALUES:
            return
        shape.append(type(value))
        if isinstance(value, torch.Tensor):
            if not value.is_nested:
                shape.append((value.dtype, value.dim()))
                tensors.append(value)
        elif value is None or type(value) in (bool, str):
            shape.append(value)
        elif type(value) in (int, float):
            numbers.append(value)
        elif depth < _MAX_DEPTH and not callable(value):
            if isinstance(value, list | tuple):
                shape.append(len(value))
                for item in value:
                    visit(item, depth + 1)
            else:
                fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
                for name, item in list(fields.items()):
                    shape.append(name if type(name) is str else None)
                    visit(item, depth + 1)

    visit((args, kwargs), 0)
    sizes = tuple(size for tensor in tensors for size in tensor.shape)
    return Case(tuple(shape), sizes, tuple(numbers), tensors)
