"""What all operators share: how Inductor comes to know them, and the parts of a layer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from stoker._torch.symbols import is_surely_contiguous

# What a graph may compute in. The kernels themselves take and give float32.
DTYPES = (torch.float32, torch.bfloat16)
NAMESPACE = "stoker_kernel"
# What to trace for each of the calls that passes make.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
NO_ACTIVATION = ("none", 0.0, 0.0)

_library = torch.library.Library(NAMESPACE, "DEF")
native: Any = getattr(torch.ops, NAMESPACE)


# The types of the fields of kernels.h's structs.
ACTIVATION = "str float float"
ENDING = f"Tensor? Tensor? Tensor? {ACTIVATION} bool"
LAYER = f"Tensor? int str SymInt bool {ENDING}"
WINDOW = "int[]"


def declare(name: str, fields: str, results: int = 1) -> Callable[[Callable[..., Any]], None]:
    """Declares the C++ function whose struct has these fields, and takes its fake kernel."""
    arguments = ", ".join(f"{kind} field{at}" for at, kind in enumerate(fields.split()))
    returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    _library.define(f"{name}({arguments}) -> {returns}", tags=(torch.Tag.needs_exact_strides,))

    def register(fake: Callable[..., Any]) -> None:
        torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)

    return register


def named(function: Callable[..., Any]) -> str:
    """The function's name in a graph. The colon keeps it off the allow-list, so that only a pass
    can put it there."""
    name = f"kernel:{function.__name__.lstrip('_')}"
    FUNCTIONS[name] = function
    return name


def ending(facts: Mapping[str, Any], shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """The fields of an Ending, for a result of this shape."""
    scale, shift, residual = map(facts.get, ("scale", "shift", "residual"))
    require(all(part is None or part.shape[0] == shape[-1] for part in (scale, shift)))
    parts = scale, shift, residual if residual is None else dense(residual).view(shape)
    activation = facts.get("activation", NO_ACTIVATION)
    return (*map(dense, parts), *activation, facts.get("adds_last", False))


def layer(
    weight: Tensor | None, layout: int, facts: Mapping[str, Any], shape: tuple[Any, ...]
) -> tuple[Any, ...]:
    """The fields of a Layer."""
    own = dense(weight), int(layout), facts.get("format", "float32"), shape[-1], "no_sign" in facts
    return (*own, *ending(facts, shape))


def dense(tensor: Tensor | None) -> Any:
    # Asking `contiguous` would put a guard on every size that could be 1.
    if tensor is None or is_surely_contiguous(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def by_rows(tensor: Tensor) -> Any:
    return tensor if tensor.stride(-1) == 1 else dense(tensor)


def require(condition: Any) -> None:
    """Passes see only the hinted sizes. Looking at a symbolic condition makes it a guard."""
    if not condition:
        raise RuntimeError("the sizes of a kernel's operands do not match")


def _shaped_like(tensor: Tensor, other: Tensor) -> Tensor:
    require(tensor.shape == other.shape)
    return tensor


# Its first operand. A pass uses it to rely at every size on what it saw at the hinted ones.
SHAPED_LIKE = named(_shaped_like)
