"""Running a function as Python, while each module that it calls goes to a router."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from stoker._report import ledger
from stoker._settings import UNFROZEN
from stoker._torch import modes, module_calls
from stoker._tracing import breaks, reach
from stoker._tracing.shared import Shared

if TYPE_CHECKING:
    from stoker._call.router import Router

_LEFT_ALONE = "code that runs as Python calls it under checkpoint, torch.compile or disable"


class Descent:
    """Modules that are built alike share a router, so a block that repeats is traced once."""

    def __init__(
        self,
        wrapped: object,
        row: ledger.Row,
        arguments: dict[str, Any],
        shared: Shared,
        make: "type[Router]",
    ) -> None:
        self.wrapped, self.row, self.arguments = wrapped, row, arguments
        self.shared, self.settings, self._make = shared, shared.settings, make
        self._routers: dict[tuple[str, bool], Router] = {}
        self._owned = weakref.WeakValueDictionary[int, torch.nn.Module]()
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
            kind = reach.build(module), not self.settings.freezes or self.owns(module)
            router = self._routers.get(kind) or self._routers.setdefault(
                kind, self._new_router(module, *kind)
            )
        forget = functools.partial(_forget, weakref.ref(self), id(module))
        self._known[id(module)] = router, weakref.ref(module, forget)
        return router

    def owns(self, module: torch.nn.Module) -> bool:
        """Whether the options that change weights apply to it."""
        if self._owned.get(id(module)) is not module:
            self._owned.update((id(m), m) for m in reach.modules([self.wrapped], owning=True))
        return self._owned.get(id(module)) is module

    def _new_router(self, module: torch.nn.Module, build: str, is_owned: bool) -> "Router":
        arguments = {**self.arguments, "name": type(module).__qualname__.rpartition("<locals>.")[2]}
        settings = (
            self.settings if is_owned else replace(self.settings.unfrozen(), precision="full")
        )
        if not is_owned:
            arguments["options"] = {**(arguments.get("options") or {}), **UNFROZEN}
        return self._make(module_calls.plain_call(module), arguments, settings, (self, build))


def _forget(descent: weakref.ref[Descent], address: int, _: object) -> None:
    if alive := descent():
        alive._known.pop(address, None)
