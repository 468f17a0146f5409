"""What `stoker.compile` returns, which stands in for a function or a module."""

import contextlib
import copy
import functools
import inspect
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
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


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
        return _wrap_module(model, arguments)
    # As for torch.compile, the outermost of `compile` and `disable` decides.
    return Compiled(modules.innermost(model), arguments)


def original(model: Any) -> Any:
    """What was given to `stoker.compile`, if this came from there."""
    return getattr(type(model), "_stoker_original", lambda _: model)(model)


def options_of(model: Any) -> Any:
    compiled = getattr(model, "_stoker_call", getattr(model, "__func__", model))
    return compiled._arguments.get("options") if isinstance(compiled, Compiled) else None


class _Eager:
    """In the router's place, where there can be no native code."""

    def __init__(self, function: Callable[..., Any], reason: str, settings: Settings) -> None:
        self.function, self.reason, self.off = function, reason, settings.policy == "off"
        self.strict = settings.strict and not self.off

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        ledger.uncompiled(name, self.reason, self.strict, failure=not self.off).count_eager()
        return self.function(*args, **kwargs)


class Compiled:
    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._arguments = function, arguments
        settings = _settings.for_running(arguments.get("options"), arguments.get("mode"))
        self._router: Any
        if reason := platform.why_not_here():
            self._router = _Eager(function, reason, settings)
        else:
            # It uses torch's private API, so it waits for the check of its version.
            from stoker._call.router import Router

            self._router = Router(function, arguments, settings)
        vars(self).update(modules.marks_of_a_wrapper(function, id(self)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Inside another trace this is just more code.
        if _is_dynamo_compiling():
            return self._function(*args, **kwargs)
        return self._router.call(args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not isinstance(self._function, types.FunctionType):
            return self
        return types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_function"), name)

    def __reduce__(self) -> Any:
        # A decorated function has given its name to this object.
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return _pickled_as(self._function)

    def __copy__(self) -> Any:
        return Compiled(self._function, self._arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if isinstance(self._function, types.FunctionType):
            return self
        return Compiled(copy.deepcopy(self._function, memo), self._arguments)

    def _stoker_original(self) -> Callable[..., Any]:
        return self._function


def _pickled_as(plain: object) -> tuple[Any, ...]:
    """A saved model is the plain one, so that it loads without stoker. Files of release 78b209b
    name `wrap` and `Compiled` instead."""
    return operator.getitem, ((plain,), 0)


def _own_methods(kind: type) -> dict[str, types.FunctionType]:
    """The public methods that the class adds to `nn.Module`'s."""
    members = {name: found for base in reversed(kind.__mro__) for name, found in vars(base).items()}
    return {
        name: found
        for name, found in members.items()
        if type(found) is types.FunctionType
        and not (name.startswith("_") or hasattr(torch.nn.Module, name))
        and not found.__code__.co_flags & _SUSPENDS
    }


def _descending(method: types.FunctionType) -> Callable[..., Any]:
    """A method may go straight to submodules, past the model's own call."""

    @functools.wraps(method)
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_dynamo_compiling() or isinstance(router := self._stoker_call._router, _Eager):
            return method(self, *args, **kwargs)
        router.note_use()
        return router.descent.run(method, (self, *args), kwargs)

    return run


def _wrap_module(model: torch.nn.Module, arguments: dict[str, Any]) -> torch.nn.Module:
    """An instance of a subclass that shares the model's `__dict__`. So attributes, `state_dict`
    keys and `isinstance` are unchanged, and methods such as `generate` reach the compiled call."""
    kind: Any = type(model)

    # These reach the model through the instance, because a class is freed only by a collection.
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if modules.is_fx_tracing():
            # FX looks for the module that is called among its root's, which has only this one.
            return kind.__call__(self, *args, **kwargs)
        return self._stoker_call(*args, **kwargs)

    @functools.wraps(kind.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._stoker_forward(*args, **kwargs)

    def new(_: type, /, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)`, as in a slice of a Sequential, makes another model, uncompiled."""
        other = kind.__new__(kind)
        # Without arguments the caller may be one that fills in the `__dict__` by itself.
        with contextlib.nullcontext() if args or kwargs else contextlib.suppress(TypeError):
            other.__init__(*args, **kwargs)
        return other

    def members(namespace: dict[str, Any]) -> None:
        namespace.update({name: _descending(found) for name, found in _own_methods(kind).items()})
        namespace.update(
            __module__=kind.__module__,
            __qualname__=kind.__qualname__,
            __doc__=kind.__doc__,
            __slots__=("_stoker_call", "_stoker_forward"),
            __new__=new,
            __call__=call,
            forward=forward,
            __reduce_ex__=lambda self, _: _pickled_as(original(self)),
            __copy__=lambda self: wrap(original(self), arguments),
            __deepcopy__=lambda self, memo: wrap(copy.deepcopy(original(self), memo), arguments),
            _stoker_original=lambda self: self._stoker_call._function,
            **modules.marks_of_a_wrapper(
                property(lambda self: self._stoker_call._function), property(id)
            ),
        )

    wrapper: torch.nn.Module = object.__new__(types.new_class(kind.__name__, (kind,), {}, members))
    object.__setattr__(wrapper, "__dict__", model.__dict__)
    whole, bare = (
        Compiled(model, arguments),
        Compiled(types.MethodType(kind.forward, model), arguments),
    )
    object.__setattr__(wrapper, "_stoker_call", whole)
    object.__setattr__(wrapper, "_stoker_forward", bare)
    if not isinstance(bare._router, _Eager):
        bare._router.note_use()
        bare._router.unused = whole._router.row
    return wrapper
