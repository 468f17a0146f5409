"""Why a guard has failed, in the user's words."""

import json
import re
import types
from typing import Any

import torch

from stoker._torch.guards import conditions

_C: Any = torch._C
# What a guard is about: its kind, the path or text, and what it was for the trace.
Subject = tuple[str, Any, Any]
_PLAIN = (
    (r"\.__dict__\['(\w+)'\]", r".\1"),
    (r"\._(?:modules|parameters|buffers)\['([A-Za-z_]\w*)'\]", r".\1"),
    (r"\._modules\['(\d+)'\]", r"[\1]"),
    (r"L\['kwargs'\]\['(\w+)'\]", r"\1"),
    (r"G\['__import_(\w+)'\]\.?", lambda name: name[1].replace("_dot_", ".") + "."),
    (r"\b__main__\.", ""),
    (r"\.__dict__$", ""),
    (r"\.size\(\)\[", ".shape["),
)
_MODES = {
    "grad_mode": "whether gradients are computed",
    "num_threads": "the number of threads",
    "default_dtype": "the default dtype",
}


def brief(value: Any) -> str:
    """It runs none of the user's code, and quotes no tensor's contents."""
    kind = type(value)
    if kind in (bool, int, float, str, type(None), torch.dtype):
        return f"{value!r:.60}"
    if issubclass(kind, torch.Tensor):
        return "a tensor"
    for container in (dict, list, tuple, set):
        if issubclass(kind, container):
            count = container.__len__(value)
            return f"{count} item{'s' * (count != 1)}"
    if kind is types.CodeType:
        return f"the code of {value.co_qualname}"
    is_named = issubclass(kind, type) or kind is types.FunctionType
    return str(value.__qualname__) if is_named else f"a {kind.__qualname__}"


def explained(subject: Subject, values: list[Any], names: dict[str, str]) -> str:
    """`values` are the subject's now, and `names` has the user's names for Dynamo's paths."""
    kind, path, before = subject
    if kind == "state":
        now = json.loads(_C._dynamo.guards.GlobalStateGuard().__getstate__())
        then = json.loads(before)
        name = min((n for n in then if then[n] != now[n]), key="num_threads".__eq__, default="")
        what = _MODES.get(name, f"torch's setting {name}")
        is_simple = type(then.get(name)) in (bool, int)
        return f"{what} changed" + (f" from {then[name]} to {now[name]}" if is_simple else "")
    if kind == "tensors":
        for each, spec, tensor in zip(path, before, values):
            if not conditions.fits(tensor, spec):
                return _tensor(plain(each, names), spec, tensor)
        return "a tensor has another class"
    if kind == "text":
        return str(path)
    if kind == "condition":
        return f"the earlier trace holds only while `{plain(path, names):.200}`"
    if kind == "key":
        return f"`{plain(path, names)}` has {'lost' if before[0] else 'gained'} {before[1]!r:.60}"
    name = plain(path, names)
    if hooks := re.fullmatch(r"(.*?)\._(?:global_)?(\w+?)_hooks\w*", name):
        return f"a {hooks[2].replace('_', ' ')} hook of `{hooks[1]}` was added or removed"
    now = brief(values[0]) if values else before
    return f"`{name}` changed from {before} to {now}" if now != before else f"`{name}` has changed"


def plain(path: str, names: dict[str, str]) -> str:
    for theirs, ours in names.items():
        path = path.replace(theirs, ours)
    for pattern, replacement in _PLAIN:
        path = re.sub(pattern, replacement, path)
    return re.sub(r"L\['(\w+)'\]", r"\1", path).rstrip(".")


def _tensor(name: str, spec: conditions.TensorSpec, tensor: torch.Tensor) -> str:
    dtype, device, requires_grad, _, sizes, strides = spec

    def listed(numbers: Any) -> str:
        return f"[{', '.join('any' if number is None else str(number) for number in numbers)}]"

    def differ(expected: Any, actual: Any) -> bool:
        pairs = zip(expected, actual)
        return len(expected) != len(actual) or any(a not in (None, b) for a, b in pairs)

    for field, before, now, changed in (
        ("dtype", dtype, tensor.dtype, dtype != str(tensor.dtype)),
        ("device", device, tensor.device, device != str(tensor.device)),
        ("requires_grad", requires_grad, not requires_grad, requires_grad != tensor.requires_grad),
        ("shape", listed(sizes), list(tensor.shape), differ(sizes, tensor.shape)),
        ("stride()", listed(strides), list(tensor.stride()), differ(strides, tensor.stride())),
    ):
        if changed:
            return f"`{name}.{field}` changed from {before} to {now}"
    return f"autocast or inference mode differs for `{name}`"
