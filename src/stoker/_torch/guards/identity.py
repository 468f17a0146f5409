"""Names for objects that mean the same in another process.

Dynamo guards code, classes and modules by their address. A saved trace holds a fingerprint in its
place: the qualified name and a digest of the code.
"""

import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import hashlib
import inspect
import logging
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from stoker._errors import UnsupportedError
from stoker._torch.guards.pins import HEAP_TYPE as HEAP_TYPE
from stoker._torch.guards.pins import UNPINNED, Pins

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...), type(NotImplemented))
_PRINTABLE = (
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme),
    *(torch._ops.OperatorBase, torch._ops.OpOverloadPacket),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.GenericAlias, types.UnionType),
)
_NAMED = (types.ModuleType, torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_CONTAINERS = (dict, collections.OrderedDict, types.MappingProxyType, set, list)
_MAX_DEPTH = 8
# A larger container is a registry or a cache, which no two processes have alike.
_MAX_ITEMS = 1024
# The digest of each set of methods, with their code, which keeps its addresses from being reused.
_classes: dict[tuple[tuple[str, int], ...], tuple[str, object]] = {}

_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep


def fingerprint(value: object, pins: Pins = UNPINNED) -> bytes:
    """Raises UnsupportedError for an object that nothing but its address identifies."""
    return _digest(_text(value, 0, pins))


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16]


def _text(value: Any, depth: int, pins: Pins = UNPINNED) -> str:
    def of(*parts: object) -> str:
        return f"{type(value).__name__}({','.join(_text(part, depth + 1, pins) for part in parts)})"

    if type(value) in _PLAIN:
        return repr(value)
    if depth > _MAX_DEPTH:
        raise UnsupportedError("a guarded object is nested too deeply to identify")
    if isinstance(value, types.CodeType):
        return _code(value)
    if isinstance(value, type):
        members = value.__members__.items() if issubclass(value, enum.Enum) else ()
        values = of(*((name, member.value) for name, member in members))
        return "".join(map(_class, (*value.__mro__, *type(value).__mro__))) + values
    if isinstance(value, types.ModuleType):
        return of(value.__name__)
    if isinstance(value, types.FunctionType):
        code = pins.attribute(value, "__code__")
        return of(value.__module__, value.__qualname__, is_fixed(code) or code)
    if isinstance(value, types.BuiltinFunctionType):
        return of(value.__module__, value.__qualname__)
    if isinstance(value, types.MethodType):
        return of(value.__func__, value.__self__)
    if isinstance(value, _PRINTABLE) or type(value).__module__ == "typing":
        return of(str(value))
    if isinstance(value, enum.Enum):
        return of(type(value), value.name, value.value)
    if isinstance(value, logging.Logger | contextvars.ContextVar):
        return of(value.name)
    if isinstance(value, slice):
        return of(value.start, value.stop, value.step)
    if isinstance(value, re.Pattern):
        return of(value.pattern, value.flags)
    if isinstance(value, property):
        return of(value.fget, value.fset)
    if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
        return of(value.__wrapped__)
    if isinstance(value, functools.partial):
        return of(value.func, value.args, value.keywords)
    if isinstance(value, dataclasses.Field):
        return of(*(getattr(value, name) for name in value.__slots__))
    if isinstance(value, inspect.Parameter):
        return of(value.name, int(value.kind), value.default, str(value.annotation))
    if isinstance(value, inspect.Signature):
        return of(*value.parameters.values())
    if type(value) in _CONTAINERS and len(value) > _MAX_ITEMS:
        raise UnsupportedError(f"a guard holds a {type(value).__name__} of {len(value)} items")
    if type(value) in _CONTAINERS:
        pins.contents(value)
    if type(value) in (tuple, list, torch.Size) or is_named_tuple(value):
        return of(*value)
    if type(value) in (set, frozenset):
        return of(*sorted(_text(item, depth + 1, pins) for item in value))
    if type(value) in (dict, collections.OrderedDict, types.MappingProxyType):
        return of(*value.keys(), *value.values())
    if is_plain_instance(value):
        return of(type(value), getattr(value, "__dict__", None))
    raise UnsupportedError(f"a guard holds a {type(value).__qualname__} by its address")


def is_fixed(value: object) -> bool:
    """Whether it is a function, class or module of torch or Python, whose versions stand for it."""
    if isinstance(value, types.FunctionType | types.CodeType):
        # By its file, since a wrapper copies the name of what it wraps.
        file = (value if isinstance(value, types.CodeType) else value.__code__).co_filename
        standard = file.startswith((_STANDARD, "<frozen ")) and "-packages" not in file
        return standard or file.startswith(_TORCH)
    if isinstance(value, type):
        package = str(value.__module__).partition(".")[0]
        return package == "torch" or package in sys.stdlib_module_names
    if isinstance(value, functools.partial | functools.partialmethod):
        return is_fixed(value.func)
    if isinstance(value, property | types.DynamicClassAttribute):
        return is_fixed(value.fget)
    name = value.__name__ if isinstance(value, types.ModuleType) else _home(value)
    package = name.partition(".")[0]
    named = isinstance(value, _NAMED) or inspect.isroutine(value)
    return named and (package == "torch" or package in sys.stdlib_module_names)


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(type(value), "_fields")


def is_dynamos(value: object) -> bool:
    """Whether it is Dynamo's own, such as a stand-in for a builtin, which eager never runs."""
    name = value.__name__ if isinstance(value, types.ModuleType) else _home(value)
    return name.startswith("torch._dynamo")


def is_literal(value: object) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(is_literal, value))  # type: ignore[call-overload]
    return type(value) in (*_PLAIN, torch.dtype, torch.device, torch.Size)


def is_private(value: object) -> bool:
    """Whether it is or holds text that a trace may keep only as a digest: all but a short word."""
    if type(value) in (tuple, list, set, frozenset):
        return any(map(is_private, value))  # type: ignore[call-overload]
    if type(value) is not str:
        return type(value) is bytes
    return not re.fullmatch(r"[\w+-]{0,24}", value) or value in os.environ.values()


def _home(value: object) -> str:
    owner = getattr(value, "__objclass__", value) if inspect.isroutine(value) else value
    routine = inspect.isroutine(value) or isinstance(value, type)
    return str((owner if routine else type(value)).__module__ or "torch")


def module_of(scope: dict[str, Any]) -> types.ModuleType | None:
    """The module whose globals these are."""
    module = sys.modules.get(scope.get("__name__", ""))
    return module if module is not None and vars(module) is scope else None


def importable(value: Any) -> tuple[types.ModuleType, list[str]] | None:
    """The module that has this object, and the names that lead to it from there."""
    if isinstance(value, types.ModuleType):
        return (value, []) if sys.modules.get(value.__name__) is value else None
    if isinstance(value, type) or inspect.isroutine(value):
        for path in (getattr(value, "__qualname__", ""), getattr(value, "__name__", "")):
            module, names = sys.modules.get(_home(value)), path.split(".")
            with contextlib.suppress(AttributeError):
                if module and functools.reduce(getattr, names, module) is value:
                    return module, names
    return None


def cells(function: types.FunctionType) -> list[Any]:
    """What its closure holds, with None for a cell that is empty."""
    found: list[Any] = []
    for cell in function.__closure__ or ():
        found.append(None)
        with contextlib.suppress(ValueError):
            found[-1] = cell.cell_contents
    return found


class _Plain:
    pass


def is_plain_instance(value: object) -> bool:
    """Whether it is an `object()`, or all of its state is in its `__dict__`."""
    kind = type(value)
    return kind is object or (
        (kind.__basicsize__, kind.__itemsize__) == (_Plain.__basicsize__, 0)
        and hasattr(value, "__dict__")
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
    )


@functools.lru_cache(maxsize=8192)
def _code(code: types.CodeType) -> str:
    """Leaves out the file and line numbers, so that a moved or copied source still matches."""
    constants = [
        _code(item) if isinstance(item, types.CodeType) else _text(item, 0)
        for item in code.co_consts
    ]
    names = (code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    return _digest(repr((code.co_code, code.co_exceptiontable, constants, names, counts))).hex()


def methods(kind: type) -> Iterator[tuple[str, types.FunctionType]]:
    """The Python functions that a class itself defines, properties included."""
    for name, member in list(vars(kind).items()):
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, staticmethod | classmethod):
            member = member.__func__
        if isinstance(member, types.FunctionType):
            yield name, member


def _class(kind: type) -> str:
    name = f"{kind.__module__}.{kind.__qualname__}"
    # Importing Dynamo alters torch's classes. What a trace reads of them is checked by member.
    if is_fixed(kind):
        return name
    own = [(member, function.__code__) for member, function in methods(kind)]
    # A base class is met again and again, and hashing its code objects is slow.
    identity = tuple((member, id(code)) for member, code in own)
    if (known := _classes.get(identity)) is None:
        if len(_classes) >= _MAX_ITEMS:
            _classes.clear()
        text = repr(sorted((member, _code(code)) for member, code in own))
        known = _classes[identity] = (_digest(text).hex(), own)
    return name + known[0]
