"""Taking over the calls of modules on one thread, through the hook that `Module.compile` uses."""

import functools
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from stoker._errors import StokerError
from stoker._torch.modules import COMPILED_CALL

Route = Callable[..., Any]
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


class _Thread(threading.local):
    # Takes a module and the arguments of its call.
    route: Route | None = None


thread = _Thread()


class _Gate:
    """Stands where `nn.Module` has None, and gives None unless this thread has a route. It stays
    once it is in, since each change to the class empties the caches of all its subclasses."""

    def __get__(self, module: torch.nn.Module | None, _: type | None = None) -> Route | None:
        if _is_dynamo_compiling() or (route := thread.route) is None or module is None:
            return None
        return functools.partial(route, module)


def run(
    route: Route | None, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call a function, with the calls of modules within it going to `route`."""
    if (
        route is not None
        and type(found := vars(torch.nn.Module).get(COMPILED_CALL, 0)) is not _Gate
    ):
        if found is not None:
            raise StokerError(f"nn.Module.{COMPILED_CALL} is not what stoker expects")
        setattr(torch.nn.Module, COMPILED_CALL, _Gate())
    outer, thread.route = thread.route, route
    try:
        return function(*args, **kwargs)
    finally:
        thread.route = outer


def remove_gate() -> None:
    """For a tracing child, whose trace has to hold in processes without the gate too."""
    setattr(torch.nn.Module, COMPILED_CALL, None)


def ungated(member: Any) -> Any:
    """A class's member as guards have to see it. They never run while there is a route."""
    return None if type(member) is _Gate else member


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    """The function that runs hooks and `forward`. Its first argument is the module."""
    return type(module)._call_impl


def is_left_to_dynamo() -> bool:
    """Whether `torch.compile` or `torch.compiler.disable` has been entered since `run`."""
    if (dynamo := sys.modules.get("torch._dynamo.eval_frame")) is None:
        return False
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not run.__code__:
        if frame.f_globals is vars(dynamo):
            return True
        frame = frame.f_back
    return False
