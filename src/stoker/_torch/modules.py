"""What torch.nn and torch.compile keep on a module or a function.

This is all that runs on a torch which stoker does not know, so no name here has to exist.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.fx

# The attribute in which `Module.compile` leaves the compiled call.
COMPILED_CALL = "_compiled_call_impl"
_fx_tracing = getattr(torch.fx._symbolic_trace, "is_fx_symbolic_tracing", bool)


def is_fx_tracing() -> bool:
    return bool(_fx_tracing())


def compile_arguments() -> list[str]:
    return list(inspect.signature(torch.compile).parameters)[1:]


def compiled(function: Callable[..., Any], arguments: dict[str, Any]) -> Callable[..., Any]:
    """`torch.compile`, which would switch off the checks of `torch.distributions` for everyone."""
    kind = torch.distributions.Distribution
    validates = kind._validate_args
    try:
        return torch.compile(function, **arguments)
    finally:
        kind.set_default_validate_args(validates)


def own_buffers(module: torch.nn.Module) -> list[torch.Tensor]:
    return [buffer for buffer in module._buffers.values() if torch.is_tensor(buffer)]


def uncompiled(value: Any) -> Any:
    """What torch.compile made this from, or else the value itself."""
    if isinstance(value, torch.nn.Module):
        return value._modules.get("_orig_mod", value)
    if isinstance(value, types.FunctionType):
        return vars(value).get("_torchdynamo_inline", value)
    return value


def innermost(function: Any) -> Any:
    """The function inside every `torch.compile` and `torch.compiler.disable`."""
    while getattr(function, "_torchdynamo_wrapper_id", None) == id(function):
        function = function._torchdynamo_orig_callable
    return function


def marks_of_a_wrapper(function: object, own_id: object) -> dict[str, object]:
    """The attributes by which `torch.compiler.disable` finds the function in a wrapper."""
    return {"_torchdynamo_orig_callable": function, "_torchdynamo_wrapper_id": own_id}
