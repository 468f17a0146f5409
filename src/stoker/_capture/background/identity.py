"""Names for objects that mean the same in another process.

Dynamo guards code, classes and modules by their address. A saved trace holds a fingerprint in its
place: the qualified name and a digest of the code.
"""

import collections
import contextvars
import enum
import functools
import hashlib
import logging
import re
import types
from collections.abc import Iterator
from typing import Any

import torch

from stoker._errors import UnsupportedError

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...), type(NotImplemented))
_PRINTABLE = (
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme),
    *(torch._ops.OperatorBase, torch._ops.OpOverloadPacket),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.GenericAlias, types.UnionType),
)
_MAX_DEPTH = 6


def fingerprint(value: object) -> bytes:
    """Raises UnsupportedError for an object that nothing but its address identifies."""
    return _digest(_text(value, 0))


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16]


def _text(value: Any, depth: int) -> str:
    def of(*parts: object) -> str:
        return f"{type(value).__name__}({','.join(_text(part, depth + 1) for part in parts)})"

    if type(value) in _PLAIN:
        return repr(value)
    if depth > _MAX_DEPTH:
        raise UnsupportedError("a guarded object is nested too deeply to identify")
    if isinstance(value, types.CodeType):
        return _code(value)
    if isinstance(value, type):
        return "".join(_class(base) for base in value.__mro__)
    if isinstance(value, types.ModuleType):
        return of(value.__name__)
    if isinstance(value, types.FunctionType):
        return of(value.__module__, value.__qualname__, value.__code__)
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
    if isinstance(value, re.Pattern):
        return of(value.pattern, value.flags)
    if isinstance(value, property):
        return of(value.fget, value.fset)
    if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
        return of(value.__wrapped__)
    if type(value) in (tuple, list):
        return of(*value)
    if type(value) in (set, frozenset):
        return of(*sorted(_text(item, depth + 1) for item in value))
    if type(value) in (dict, collections.OrderedDict):
        return of(*value.keys(), *value.values())
    if is_plain_instance(value):
        return of(type(value), getattr(value, "__dict__", None))
    raise UnsupportedError(f"a guard holds a {type(value).__qualname__} by its address")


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
    # torch's version stands for its own classes, which importing Dynamo alters.
    if str(kind.__module__).partition(".")[0] in ("torch", "builtins"):
        return name
    return name + repr(sorted((member, _code(f.__code__)) for member, f in methods(kind)))
