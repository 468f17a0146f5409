"""A saved trace, loaded: its guards, and the function that runs in place of the model."""

import builtins
import contextlib
import importlib
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from stoker._capture.background import checks
from stoker._capture.background.record import Envelope, Record, library_versions
from stoker._errors import UnsupportedError
from stoker._fx.interpret import Uncompiled
from stoker._graph import codec
from stoker._graph.model import Graph
from stoker._runtime import overlap
from stoker._runtime.dispatch import Dispatcher
from stoker._settings import Settings


class Trace:
    def __init__(self, record: Record, name: str, settings: Settings) -> None:
        self.record, self.name, self.settings = record, name, settings
        self._scope = scope = {name: self._global(*found) for name, found in record.globals.items()}
        identities = checks.Identities(record.fingerprints)
        namespace = {
            **checks.NAMESPACE,
            "G": scope,
            "C": record.constants,
            "K": identities.objects,
            "bind": identities.bind,
            "modules": sys.modules,
        }
        exec(marshal.loads(record.guards), namespace)
        self._check = namespace["check"]
        code = marshal.loads(record.bytecode).replace(co_consts=record.bytecode_constants)
        self.run: Callable[..., Any] = types.FunctionType(code, scope)
        *assumed, self._traced = record.overlap
        self._signature = overlap.signature_reader(*assumed)  # type: ignore[arg-type]
        self._written = sorted(record.overlap[1])

    @classmethod
    def open(cls, envelope: Envelope, name: str, settings: Settings) -> "Trace":
        """This runs the code in it, so it is only for this user's own traces."""
        for module in envelope.modules:
            importlib.import_module(module)
        if library_versions(envelope.modules) != envelope.versions:
            raise UnsupportedError("the trace was made with other library versions")
        return cls(pickle.loads(envelope.record), name, settings)

    def holds(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            return self._check(function, args, kwargs)  # type: ignore[no-any-return]
        except Exception:
            # As in Dynamo, a value that cannot be reached fails its guard.
            return False

    def start_build(self, function: Any) -> None:
        slot = self.dispatcher.bind([])
        if self.settings.freezes:
            # Weights that come through the arguments are out of reach until the next call.
            with contextlib.suppress(Exception):
                slot.offer(self._weights(function))
        if slot.route(self.record.symbols, wait=False) is None:
            # Made now, so that no call has to.
            _ = self._uncompiled.program

    def _weights(self, function: Any) -> dict[int, Any]:
        scope = {"L": {"function": function}, "G": self._scope}
        found = {place: eval(path, scope) for place, path in self.record.weights.items()}
        first = len(self.dispatcher.graph.inputs) - len(self.record.literals)
        return found | dict(enumerate(self.record.literals, first))

    @cached_property
    def dispatcher(self) -> Dispatcher:
        graph = codec.unpack(self.record.graph, Graph, "graph")
        self._uncompiled = Uncompiled(graph.body)
        return Dispatcher(self.name, graph, self.record.literals, self.settings, self._uncompiled)

    def _graph(self, *args: Any) -> Sequence[Any]:
        if self._signature is not None and self._signature(args) != self._traced:
            raise overlap.Mismatch
        results = self.dispatcher(list(args))
        if self._written:
            torch.autograd.graph.increment_version([args[place] for place in self._written])
        if self.record.returned_inputs:
            results = list(results)
            for place, source in self.record.returned_inputs.items():
                results[place] = args[source]
        return results

    def _global(self, kind: str, value: Any) -> Any:
        if kind == "module":
            return importlib.import_module(value)
        return {"graph": self._graph, "builtins": vars(builtins)}.get(kind, value)
