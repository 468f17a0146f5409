"""The `foreach` operators, spelled as eager runs them on a CPU: one tensor after another."""

from typing import Any

import torch

from stoker._graph import ops
from stoker._targets.inductor.faults.remedy import Call
from stoker._torch import operators

OPERATORS = " ".join(sorted({op.split(".")[1] for op in ops.tensor_ops() if "._foreach_" in op}))
_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max", "norm": "linalg_vector_norm"}
# The overload by whether the last operand is a tensor. Any other operator takes its default.
_OVERLOADS = {
    **dict.fromkeys(("add", "sub", "mul", "div"), ("Tensor", "Tensor")),
    **dict.fromkeys(("clamp_min", "clamp_max"), ("default", "Tensor")),
    "lerp": ("Scalar", "Tensor"),
    "pow": ("Tensor_Scalar", "Tensor_Tensor"),
}


def _name(call: Call) -> str:
    name = operators.short_name(call.op).removeprefix("_foreach_")
    return _RENAMED.get(name, name)


def has_no_spelling(call: Call) -> bool:
    """A GPU's own kernel takes all the tensors in one launch."""
    return (
        not all(tensor.is_cpu for tensor in call.tensors())
        or _name(call) in ("powsum", "zero")
        or torch.is_tensor(call["scalars"])
    )


def one_by_one(call: Call) -> list[Any]:
    count = next(len(arg) for arg in call.args if isinstance(arg, list | tuple))
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in call.args]
    return [_one(call, *row, **call.kwargs) for row in zip(*columns, strict=True)]


def _one(call: Call, *args: Any, **kwargs: Any) -> Any:
    name = _name(call)
    overload = _OVERLOADS.get(name, ("default", "default"))[torch.is_tensor(args[-1])]
    if name == "pow" and not torch.is_tensor(args[0]):
        overload = "Scalar"
    elif name in ("addcmul", "addcdiv") and len(args) > 3:
        args, kwargs = args[:3], {"value": args[3]}
    elif name == "linalg_vector_norm":
        args, kwargs = args[:2], {"dtype": call["dtype"]}
    return call.corrected(f"{name}.{overload}")(*args, **kwargs)
