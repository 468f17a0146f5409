"""What `stoker.compile` returns, which stands in for a function or another callable."""

import copy
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from stoker import _settings
from stoker._background import openmp
from stoker._errors import SettingError
from stoker._protocol import platform
from stoker._report import ledger
from stoker._settings import Settings
from stoker._torch import modules

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_ROUTINES = (types.FunctionType, types.MethodType, types.BuiltinFunctionType)
# Python looks these up on the class, past `__getattr__`.
_PROTOCOLS = [
    f"__{name}__"
    for name in "len iter contains getitem setitem delitem enter exit repr str dir eq hash".split()  # noqa: SIM905
]


def wrap(model: Any, arguments: dict[str, Any]) -> Any:
    if not callable(model) or isinstance(model, type):
        raise SettingError(f"stoker.compile takes a module or a function, not {model!r:.80}")
    # stoker acts on the last two itself, so they work where torch.compile lacks them.
    known = dict.fromkeys([*modules.compile_arguments(), "name", "recompile_limit"])
    if unknown := [name for name in arguments if name not in known]:
        raise SettingError(f"unknown argument {unknown[0]!r}; the choices are {', '.join(known)}")
    if arguments.get("backend") not in (None, "stoker"):
        raise SettingError(
            "stoker.compile has one backend; options={'target': ...} picks a compiler"
        )
    if arguments.get("disable"):
        return model
    openmp.settle()
    model = original(model)
    if isinstance(model, torch.nn.Module):
        from stoker._call.module_wrappers import wrap_module

        return wrap_module(model, arguments)
    # As for torch.compile, the outermost of `compile` and `disable` decides.
    kind: Any = type(model := modules.innermost(model))
    return (Compiled if issubclass(kind, _ROUTINES) else _like(kind))(model, arguments)


def original(model: Any) -> Any:
    """What was given to `stoker.compile`, if this came from there."""
    return getattr(type(model), "_stoker_original", lambda _: model)(model)


def options_of(model: Any) -> Any:
    compiled = getattr(model, "_stoker_call", getattr(model, "__func__", model))
    return compiled._stoker_arguments.get("options") if isinstance(compiled, Compiled) else None


class Eager:
    """In the router's place, where there can be no native code."""

    def __init__(self, function: Callable[..., Any], reason: str, settings: Settings) -> None:
        self.function, self.reason, self.off = function, reason, settings.policy == "off"
        self.strict = settings.strict and not self.off

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        ledger.uncompiled(name, self.reason, self.strict, failure=not self.off).count_eager()
        return self.function(*args, **kwargs)


class Compiled:
    """All attributes but its own few are read from the callable, and set on it."""

    _stoker_function: Callable[..., Any]
    _stoker_arguments: dict[str, Any]
    _stoker_router: Any

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        settings = _settings.for_running(arguments.get("options"), arguments.get("mode"))
        router: object
        if reason := "the policy is off" if settings.policy == "off" else platform.why_not_here():
            router = Eager(function, reason, settings)
        else:
            # It uses torch's private API, so it waits for the check of its version.
            from stoker._call.router import Router

            router = Router(function, arguments, settings)
        names = (name for name in ("__module__", "__doc__") if hasattr(function, name))
        vars(self).update(
            {name: getattr(function, name) for name in names},
            __wrapped__=function,
            _stoker_function=function,
            _stoker_arguments=arguments,
            _stoker_router=router,
            **modules.marks_of_a_wrapper(function, id(self)),
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Inside another trace this is just more code.
        if _is_dynamo_compiling():
            return self._stoker_function(*args, **kwargs)
        return self._stoker_router.call(args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not isinstance(self._stoker_function, types.FunctionType):
            return self
        return types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stoker_function"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Methods and builtins take no attributes, and decorators set some on whatever they get.
        if name in vars(self) or isinstance(self._stoker_function, _ROUTINES[1:]):
            vars(self)[name] = value
        else:
            setattr(self._stoker_function, name, value)

    def __delattr__(self, name: str) -> None:
        if vars(self).pop(name, self) is self:
            delattr(self._stoker_function, name)

    def __reduce_ex__(self, _: object) -> Any:
        # A decorated function has given its name to this object.
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return pickled_as(self._stoker_function)

    def __copy__(self) -> Any:
        return wrap(self._stoker_function, self._stoker_arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if isinstance(self._stoker_function, types.FunctionType):
            return self
        return wrap(copy.deepcopy(self._stoker_function, memo), self._stoker_arguments)

    def _stoker_original(self) -> Callable[..., Any]:
        return self._stoker_function


@functools.lru_cache(maxsize=256)
def _like(kind: type) -> type[Compiled]:
    """For an object of this class, such as a pipeline, which `isinstance` takes its wrapper for."""

    def forwarded(name: str) -> Callable[..., Any]:
        return lambda self, *args: getattr(self._stoker_function, name)(*map(original, args))

    members: dict[str, Any] = {n: forwarded(n) for n in _PROTOCOLS if getattr(kind, n, None)}
    members["__class__"] = property(lambda self: type(self._stoker_function))
    return type(kind.__name__, (Compiled,), members)


def pickled_as(plain: object) -> tuple[Any, ...]:
    """A saved model is the plain one, so that it loads without stoker. Files of release 78b209b
    name `wrap` and `Compiled` instead."""
    return operator.getitem, ((plain,), 0)
