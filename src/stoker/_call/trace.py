"""A saved trace, loaded: its guards, and the function that runs in place of the model."""

import builtins
import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from stoker._background.tasks import runner
from stoker._call.guards import Guards
from stoker._errors import StokerError
from stoker._fx.interpret import Uncompiled
from stoker._graph import codec
from stoker._graph.model import Graph
from stoker._native import overlap
from stoker._native.dispatch import Dispatcher, Interpreted
from stoker._native.gradients import Gradients
from stoker._report.ledger import Label, Row
from stoker._settings import Settings
from stoker._supply.checks.examples import detached, runs_unnoticed
from stoker._torch import modes
from stoker._torch.guards import causes
from stoker._tracing import saved
from stoker._tracing.cases import Call
from stoker._tracing.record import Declined, Envelope, Record, Traced

_MAX_TWINS = 4


class Trace:
    def __init__(
        self, envelope: Envelope, row: Row, settings: Settings, path: Path | None, rehearsing: bool
    ) -> None:
        """This runs the code in the envelope, so it has to be the user's own or be vouched for. A
        trace that is `rehearsing` runs its graphs uncompiled."""
        self.envelope, self._unused_file = envelope, path
        self.record: Record = _Unpickler(io.BytesIO(envelope.record)).load()
        self._graph = _Graph(self.record, row, settings, Interpreted if rehearsing else Dispatcher)
        self._scope = {name: self._global(*found) for name, found in self.record.globals.items()}
        # One for each set of objects that has passed for those of the trace, the latest first.
        self._guards: tuple[Guards, ...] = (Guards(self.record, self._scope),)
        code = marshal.loads(self.record.bytecode).replace(co_consts=self.record.bytecode_constants)
        self.run: Callable[..., Any] = types.FunctionType(code, self._scope)

    def holds(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        twins = False
        for guards in self._guards:
            if guards.hold(function, args, kwargs):
                if self._unused_file:
                    saved.mark_used(self._unused_file)
                    self._unused_file = None
                return True
            twins |= guards.identities.met_twin
            guards.identities.met_twin = False
        # Equal objects at other addresses do as well here as they would in another process.
        if twins and (fresh := Guards(self.record, self._scope)).hold(function, args, kwargs):
            self._guards = (fresh, *self._guards[: _MAX_TWINS - 1])
            return True
        return False

    def failure(self, call: Call) -> list[Any] | None:
        return self._guards[0].failure(*call)

    def explained(self, failure: list[Any], names: dict[str, str]) -> str:
        line, *values = failure
        if line < 0:
            return f"something that the earlier trace read is gone ({values[0]})"
        return causes.explained(marshal.loads(self.record.subjects)[line], values, names)

    def example(self, call: Call) -> tuple[tuple[int, ...], list[Any] | None] | None:
        """In a child: the sizes and inputs that the call gives its graph, if that takes them."""
        stopping = {n: _stop for n, (kind, _) in self.record.globals.items() if kind == "graph"}
        try:
            types.FunctionType(self.run.__code__, self._scope | stopping)(*call)
        except StopIteration as stop:
            dispatcher, args = self._graph.dispatcher, [*stop.value, *self.record.forward.literals]
            if self._graph.takes(stop.value):
                is_checked = runs_unnoticed(graph := dispatcher.graph)
                return dispatcher.read_symbols(args), detached(graph, args) if is_checked else None
        return None

    def start_build(
        self, function: Any, module: object, traced: Traced, origin: str | None
    ) -> None:
        """Ask for the code of the call that was traced. `module` is its first argument, if the
        function is the call of a module. Either is None if it has gone."""
        dispatcher, example = self._graph.dispatcher, traced.example
        symbols = traced.shared or self.record.forward.symbols
        runner.give_way()
        variants = dispatcher.bind(index=self.record.forward.gpu)
        variants.row.origin = variants.row.origin or origin
        runner.give_way()
        if (weights := self._weights(function, module)) is not None:
            if dispatcher.settings.freezes:
                variants.offer(weights)
            if example is not None:
                args = [weights.get(at) if arg is None else arg for at, arg in enumerate(example)]
                dispatcher.resolver.checker.expect(symbols, args)
        runner.give_way()
        dispatcher.resolver.find(symbols, wait=False)
        if (symbols, None) not in dispatcher.resolver.downloads:
            dispatcher.resolver.checker.forget(symbols)
        self.start_backward()

    def start_backward(self) -> None:
        """Ask for the code of the gradients that are most likely to come."""
        half, gradients = self.record.backward, self._graph.gradients
        if half and gradients and half.symbols is not None:
            runner.give_way()
            (backward := gradients.dispatcher(gradients.plan.likely)).bind(
                index=self.record.forward.gpu
            )
            backward.resolver.find(half.symbols, wait=False)
        runner.start()

    def _weights(self, function: Any, module: object) -> dict[int, Any] | None:
        forward = self.record.forward
        scope = {
            "L": {"function": function, "args": (module,) if module is not None else ()},
            "G": self._scope,
        }
        try:
            found = {place: eval(path, scope) for place, path in forward.weights.items()}
        except (LookupError, AttributeError, NameError, SyntaxError, TypeError):
            # They come through the arguments, or have been taken away, so the next call will tell.
            return None
        first = len(self._graph.dispatcher.graph.inputs) - len(forward.literals)
        found |= dict(enumerate(forward.literals, first))
        return found if all(map(torch.is_tensor, found.values())) else None

    def _global(self, kind: str, value: Any) -> Any:
        if kind == "module":
            # The envelope leaves out stoker's own modules, which are quick to import.
            with runner.unforkable():
                return sys.modules.get(value) or importlib.import_module(value)
        return {"graph": self._graph.call, "builtins": vars(builtins)}.get(kind, value)


class _Graph:
    """What the trace's bytecode calls, in place of AOTAutograd's wrapper."""

    def __init__(
        self, record: Record, whole: Row, settings: Settings, kind: type[Dispatcher]
    ) -> None:
        self.forward, self.whole, backward = record.forward, whole, record.backward
        self.settings = settings if backward is None else settings.unfrozen()
        self._maker = partial(_dispatcher, kind, whole, self.settings)
        *assumed, self._traced = self.forward.overlap
        self._signature = overlap.signature_reader(*assumed)  # type: ignore[arg-type]
        self._written = sorted(self.forward.overlap[1])
        self.gradients: Gradients | None = None
        if backward is not None:
            graph = partial(codec.unpack, backward.graph, Graph, "graph")
            make = partial(self._maker, "backward", backward.literals)
            self.gradients = Gradients(backward.plan, graph, make)

    @cached_property
    def dispatcher(self) -> Dispatcher:
        graph = codec.unpack(self.forward.graph, Graph, "graph")
        inputs: list[Any] = list(graph.inputs)
        for place in self.forward.foreign if self.settings.freezes else ():
            inputs[place] = replace(inputs[place], role="argument")
        graph = replace(graph, inputs=tuple(inputs))
        return self._maker(self.forward.role, self.forward.literals, graph)

    def takes(self, args: Sequence[Any]) -> bool:
        """Whether the inputs share memory as they did for the trace."""
        return self._signature is None or self._signature(args) == self._traced

    def call(self, *args: Any) -> Sequence[Any]:
        if not self.takes(args):
            raise Declined(None)
        try:
            return self._run(args)
        except (RuntimeError, IndexError, ValueError) as error:
            if (
                isinstance(error, StokerError)
                or self._written
                or not runs_unnoticed(self.dispatcher.graph)
            ):
                raise
        # Nothing has changed, so the function itself can raise, after its earlier side effects.
        raise Declined(self.dispatcher.resolver.row)

    def _run(self, args: Sequence[Any]) -> Sequence[Any]:
        results: Any
        if self.gradients is None:
            if (results := self.dispatcher.native(list(args))) is not None:
                if self._written:
                    torch.autograd.graph.increment_version([args[at] for at in self._written])
                for place, source in self.forward.returned_inputs.items():
                    results = [*results[:place], args[source], *results[place + 1 :]]
        elif modes.in_transform():
            raise Declined(None)
        else:
            results = self.gradients.call(self.whole.name, self.dispatcher.native, args)
        if results is None:
            raise Declined(self.dispatcher.resolver.row)
        return results  # type: ignore[no-any-return]


def _stop(*args: Any) -> None:
    raise StopIteration(args)


def _dispatcher(
    kind: type[Dispatcher], whole: Row, settings: Settings, role: str, literals: Any, graph: Graph
) -> Dispatcher:
    label = Label(whole.name + f" ({role})" * bool(role), whole.where, whole)
    return kind(label, graph, literals, settings, Uncompiled(graph.body))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """An import would wait for a module that is half run, and whose code may wait for this."""
        if module not in sys.modules:
            return super().find_class(module, name)
        return reduce(getattr, name.split("."), sys.modules[module])
