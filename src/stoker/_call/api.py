"""`stoker.compile`. Importing this does not import torch."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

Model = TypeVar("Model", bound=Callable[..., Any])


@overload
def compile(model: Model, **arguments: Any) -> Model: ...
@overload
def compile(model: None = None, **arguments: Any) -> Callable[[Model], Model]: ...
def compile(model: Callable[..., Any] | None = None, **arguments: Any) -> Any:
    """Like `torch.compile(model, backend="stoker")`, but no call waits for tracing.

    Takes a module, a function or a bound method, and torch.compile's keyword arguments. Calls run
    eagerly while a child process traces and a server builds. The trace is saved, so that the next
    process is native from its first call. It also works as a decorator.
    """
    if model is None:
        return functools.partial(compile, **arguments)
    from stoker._call import wrappers

    return wrappers.wrap(model, arguments)
