"""What `stoker.compile` returns for a module.

It is an instance of a subclass, and shares the model's `__dict__`. So attributes, hooks,
`state_dict` keys and `isinstance` are the model's, and methods such as `generate` reach the
compiled call. The subclass keeps no member of its own: each is looked up when it is used.
"""

import contextlib
import copy
import functools
import inspect
import types
from typing import Any

import torch

from stoker._call.wrappers import Compiled, Eager, original, pickled_as, wrap
from stoker._torch import modules

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def wrap_module(model: torch.nn.Module, arguments: dict[str, Any]) -> torch.nn.Module:
    wrapper: Any = object.__new__(_subclass(type(model)))
    object.__setattr__(wrapper, "__dict__", model.__dict__)
    # Apart from the call, which Dynamo 2.11 takes for a descriptor and cannot look into.
    object.__setattr__(wrapper, "_stoker_model", model)
    object.__setattr__(wrapper, "_stoker_call", Compiled(model, arguments))
    object.__setattr__(wrapper, "_stoker_forward", None)
    _compiled_forward(wrapper)
    return wrapper  # type: ignore[no-any-return]


def _model(wrapper: Any) -> Any:
    """It also follows the model to another class."""
    model, own = wrapper._stoker_model, type(wrapper)
    if not _is_dynamo_compiling() and type(model) is not own._stoker_kind:
        type.__setattr__(own, "_stoker_kind", type(model))
        type.__setattr__(own, "__bases__", (_Unregistered, type(model)))
    return model


def _compiled_forward(wrapper: Any) -> Compiled:
    """Of the `forward` that the model's class has now."""
    whole, bare = wrapper._stoker_call, wrapper._stoker_forward
    function = type(model := _model(wrapper)).forward
    if bare is None or bare._stoker_function.__func__ is not function:
        bare = Compiled(types.MethodType(function, model), whole._stoker_arguments)
        object.__setattr__(wrapper, "_stoker_forward", bare)
        if not isinstance(router := bare._stoker_router, Eager):
            router.note_use()
            router.unused = whole._stoker_router.row
    return bare  # type: ignore[no-any-return]


class _Method:
    """A method may go straight to submodules, past the model's own call."""

    def __init__(self, kind: type, name: str) -> None:
        self.name, self.first = name, inspect.getattr_static(kind, name)
        self._latest: Any = None

    def __get__(self, wrapper: Any, owner: Any = None) -> Any:
        if wrapper is None:
            return getattr(owner._stoker_kind, self.name)
        model = _model(wrapper)
        if _is_dynamo_compiling():
            return getattr(model, self.name)
        found = next(
            (vars(k)[self.name] for k in type(model).__mro__ if self.name in vars(k)), None
        )
        if type(found) is not types.FunctionType:
            return getattr(model, self.name)
        if self.name == "forward":
            return types.MethodType(_to_forward(found, _compiled_forward(wrapper)), wrapper)
        if (run := self._latest) is None or run.__wrapped__ is not found:
            run = self._latest = _descending(found)
        return types.MethodType(run, wrapper)


def _to_forward(function: Any, compiled: Compiled) -> Any:
    return functools.wraps(function)(lambda _, /, *args, **kwargs: compiled(*args, **kwargs))


def _descending(method: Any) -> Any:
    @functools.wraps(method)
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_dynamo_compiling() or isinstance(router := self._stoker_call._stoker_router, Eager):
            return method(self, *args, **kwargs)
        router.note_use()
        return router.descent.run(method, (self, *args), kwargs)

    return run


def _public_methods(kind: type) -> list[str]:
    """Those that the class adds to `nn.Module`'s."""
    members = {name: found for base in reversed(kind.__mro__) for name, found in vars(base).items()}
    return [
        name
        for name, found in members.items()
        if type(found) is types.FunctionType
        and not (name.startswith("_") or hasattr(torch.nn.Module, name))
        and not found.__code__.co_flags & _SUSPENDS
    ]


class _Unregistered:
    """A model's class may keep a register of its subclasses."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


def _subclass(kind: Any) -> type:
    # These reach the model through the instance, because a class is freed only by a collection.
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if modules.is_fx_tracing():
            # FX looks for the module that is called among its root's, which has only this one.
            return type(_model(self)).__call__(self, *args, **kwargs)
        model = _model(self)
        return (model if _is_dynamo_compiling() else self._stoker_call)(*args, **kwargs)

    def new(own: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)`, as in a slice of a Sequential, makes another model, uncompiled."""
        other = own._stoker_kind.__new__(own._stoker_kind)
        # Without arguments the caller may be one that fills in the `__dict__` by itself.
        with contextlib.nullcontext() if args or kwargs else contextlib.suppress(TypeError):
            other.__init__(*args, **kwargs)
        return other

    def missing(self: Any, name: str) -> Any:
        if name.startswith("_stoker") or type(self)._stoker_kind is type(_model(self)) is kind:
            return kind.__getattr__(self, name)
        return getattr(_model(self), name)

    def set_class(self: Any, other: type) -> None:
        """`parametrize` and FSDP derive it from the class that they find."""
        if getattr(other, "_stoker_kind", None) is not None:
            bases = tuple(vars(base).get("_stoker_kind", base) for base in other.__bases__)
            other = vars(other).get("_stoker_kind") or type(kind)(
                other.__name__, bases, {**vars(other)}
            )
        _model(self).__class__ = other
        _model(self)

    def again(self: Any, model: Any) -> Any:
        return wrap(model, self._stoker_call._stoker_arguments)

    members = {
        **{name: _Method(kind, name) for name in ("forward", *_public_methods(kind))},
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
        "__slots__": ("_stoker_model", "_stoker_call", "_stoker_forward"),
        "__new__": new,
        "__call__": call,
        "__getattr__": missing,
        "__class__": property(lambda self: type(_model(self)), set_class),
        "__reduce_ex__": lambda self, _: pickled_as(_model(self)),
        "__copy__": lambda self: again(self, _model(self)),
        "__deepcopy__": lambda self, memo: again(self, copy.deepcopy(_model(self), memo)),
        "_stoker_kind": kind,
        "_stoker_original": _model,
        **modules.marks_of_a_wrapper(property(_model), property(id)),
    }
    if kind.__eq__ is object.__eq__:
        # Hooks are given the model, and look it up among what `named_modules` gave.
        members["__eq__"] = lambda self, other: _model(self) is original(other)
        members["__hash__"] = lambda self: hash(_model(self))
    meta: Any = type(kind)
    return _forwarding(meta)(kind.__name__, (_Unregistered, kind), members)  # type: ignore[no-any-return]


@functools.cache
def _forwarding(meta: Any) -> type:
    """What is set on a wrapper's class, as by `mock.patch.object(type(model), ...)`, is set on the
    model's."""

    class Forwarding(meta):  # type: ignore[misc]
        def __setattr__(cls, name: str, value: Any) -> None:
            kind = vars(cls).get("_stoker_kind")
            if kind is None or name.startswith(("_abc", "__abstract")):
                super().__setattr__(name, value)
            else:
                # What `mock` puts back is the wrapper's own member, which stood for the model's.
                setattr(kind, name, value.first if isinstance(value, _Method) else value)

        def __delattr__(cls, name: str) -> None:
            kind = vars(cls).get("_stoker_kind")
            super().__delattr__(name) if kind is None else delattr(kind, name)

    return Forwarding
