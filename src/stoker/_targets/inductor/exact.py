"""Calls that stay on eager's kernel, because generated code would give another result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stoker._fx import interpret, names

# Recurrences that lose accuracy when they are spelled another way.
_ALWAYS = {
    f"special_{name}"
    for name in ("hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l")
}
# With no degree of freedom eager gives NaN, and generated code gives 0.
_VARIANCES = ("aten.var.", "aten.var_mean.", "aten.std.", "aten.std_mean.")


def needs_eager_kernel(op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    schema = names.resolve(op)._schema  # type: ignore[attr-defined]
    if any(result.alias_info is not None for result in schema.returns) or ".sym_" in op:
        return False
    values = interpret.flatten([args, list(kwargs.values())])
    if op.split(".")[1] in _ALWAYS:
        return True
    # stoker's kernel for a recurrent layer goes forwards, in float32.
    if op == "stoker.rnn_backward.default":
        return True
    if op == "stoker.rnn.default":
        return bool(args[0].dtype != torch.float32)
    if op.startswith(_VARIANCES) and _has_single_element(args[0]):
        return True
    # Inductor generates no code for complex numbers, and its fallbacks mishandle the lazy bits.
    return any(_is_complex(value) for value in values)


def _has_single_element(tensor: torch.Tensor) -> bool:
    return statically_known_true(tensor.numel() <= 1)


def _is_complex(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_complex()
    return isinstance(value, complex) or (isinstance(value, torch.dtype) and value.is_complex)
