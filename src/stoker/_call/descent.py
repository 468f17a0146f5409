"""Running a function as Python, while each module that it calls goes to a router."""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from stoker._protocol.key import digest
from stoker._report import ledger
from stoker._torch import modes, module_calls
from stoker._tracing import breaks

if TYPE_CHECKING:
    from stoker._call.router import Router

_LEFT_ALONE = "code that runs as Python calls it under checkpoint, torch.compile or disable"


class Descent:
    """Modules that are built alike share a router, so a block that repeats is traced once."""

    def __init__(self, make: Callable[["Descent", torch.nn.Module, str], "Router"]) -> None:
        self._make = make
        # That of the outermost function, whose router sets it.
        self.row: ledger.Row
        self._routers: dict[str, Router] = {}
        # By a module's address, for as long as the module lives. A scrap has no router.
        self._known: dict[int, tuple[Router | None, weakref.ref[Any]]] = {}

    def run(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return module_calls.run(functools.partial(self._call, function), function, args, kwargs)

    def _call(self, root: object, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        router = None if module is root else self._router(module)
        if router is None:
            return module_calls.plain_call(module)(module, *args, **kwargs)
        # A recomputation comes in the backward pass, where no route is set.
        if modes.hooks_saved_tensors() or module_calls.is_left_to_dynamo():
            ledger.excused(router.row.name, _LEFT_ALONE).eager_calls += 1
            return module_calls.run(None, router.function, (module, *args), kwargs)
        return router.call((module, *args), kwargs)

    def _router(self, module: torch.nn.Module) -> "Router | None":
        if known := self._known.get(id(module)):
            return known[0]
        router = None
        if not breaks.is_scrap(module):
            build = _build(module)
            router = self._routers.get(build) or self._routers.setdefault(
                build, self._make(self, module, build)
            )
        forget = functools.partial(_forget, weakref.ref(self), id(module))
        self._known[id(module)] = router, weakref.ref(module, forget)
        return router


def _forget(descent: weakref.ref[Descent], address: int, _: object) -> None:
    if alive := descent():
        alive._known.pop(address, None)


def _build(module: torch.nn.Module) -> str:
    """A digest of its classes and the sizes of its weights."""
    parts: list[object] = [(type(m).__module__, type(m).__qualname__) for m in module.modules()]
    parts += (w.shape for w in module.parameters() if not torch.nn.parameter.is_lazy(w))
    return digest(repr(parts).encode())
