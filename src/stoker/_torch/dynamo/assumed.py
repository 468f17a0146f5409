"""What a trace assumes, as a guard for the process that made it, where an address is a name."""

import operator
import types
from collections.abc import Callable
from itertools import repeat
from typing import Any

import torch

from stoker._torch.guards import conditions, identity, pins
from stoker._torch.guards.reads import Reads

_ABSENT = pins.ABSENT
_PLAIN = (type(_ABSENT), types.NoneType, bool, str, property)


def unchanged(reads: Reads) -> Callable[[object], bool]:
    owners, names, members, checks = [], [], [], []
    for form, objects, *_ in reads.assumptions.values():
        if not _is_checked(form, objects):
            continue
        text = form.format(*(f"objects[{place}]" for place in range(len(objects))))
        if form.startswith(("member", "outline")):
            name = form.split("'")[1]
            found = getattr(objects[0], name, _ABSENT)
            # Most are methods or missing, and those are compared in one pass of C code.
            plain = callable(found) or type(found) in _PLAIN
            if plain and found is getattr(objects[0], name, _ABSENT):
                owners.append(objects[0])
                names.append(name)
                members.append(found)
                continue
        read = eval(f"lambda objects=objects: {text}", {**conditions.NAMESPACE, "objects": objects})
        # The value is kept, so that no other object comes to have an address that is in its state.
        checks.append((read, _state(value := read()), value))

    def check(_: object) -> bool:
        now = map(getattr, owners, names, repeat(_ABSENT))
        return all(map(operator.is_, now, members)) and all(
            _state(read()) == state for read, state, _ in checks
        )

    return check


def _is_checked(form: str, objects: tuple[Any, ...]) -> bool:
    """Not the functions that are declared constant, nor instances, which it would keep alive."""
    if form.startswith("{}("):
        return str(objects[0].__module__).startswith("torch") and identity.is_fixed(objects[0])
    lasting = all(isinstance(each, type | types.ModuleType) for each in objects)
    return form != "{}" and (lasting or form.startswith("behaviour"))


def _state(value: Any, depth: int = 4) -> object:
    if type(value) in (int, float, complex, str, bytes, torch.device, torch.Size):
        return repr(value)
    if depth and type(value) in (tuple, list, set, frozenset, dict):
        parts = value.items() if type(value) is dict else value
        return [_state(part, depth - 1) for part in parts]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return value
    return id(value), type(value) is types.FunctionType and value.__code__
