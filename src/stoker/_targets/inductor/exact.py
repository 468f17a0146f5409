"""Calls that stay on eager's kernel, because generated code would give another result."""

from collections.abc import Sequence
from typing import Any

import torch

from stoker._fx import interpret, names


def needs_eager_kernel(op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    schema = names.resolve(op)._schema  # type: ignore[attr-defined]
    if any(result.alias_info is not None for result in schema.returns) or ".sym_" in op:
        return False
    values = interpret.flatten([args, list(kwargs.values())])
    # Inductor generates no code for complex numbers, and its fallbacks mishandle the lazy bits.
    return any(_is_complex(value) for value in values)


def _is_complex(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_complex()
    return isinstance(value, complex) or (isinstance(value, torch.dtype) and value.is_complex)
