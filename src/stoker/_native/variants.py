"""The native code that one key has in this process, as a table that calls read without a lock."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from stoker import _targets
from stoker._background.tasks import runner
from stoker._errors import BuildError, describe
from stoker._graph import expr, model, text
from stoker._graph.model import Graph
from stoker._log import log
from stoker._native.frozen import Frozen, Observer
from stoker._native.recipe import Recipe
from stoker._native.weights import WeakWeights, identity
from stoker._protocol import messages
from stoker._protocol.messages import Variant
from stoker._report import ledger
from stoker._settings import Settings
from stoker._targets import Artifact, Run

Symbols = tuple[int, ...]
# A bound on what a stream of new sizes or models can make a graph remember.
MAX_REMEMBERED = 1024
OTHER_LAYOUT = "some calls have inputs of another layout or type than was traced"


@dataclass(frozen=True)
class Loaded:
    variant: Variant
    artifact: Artifact
    frozen: Frozen | None
    precision: str
    # How many calls still have to be compared with the uncompiled graph.
    trials: int = 0
    # The sizes at which it is clearly slower than the uncompiled graph.
    slow: frozenset[Symbols] = frozenset()

    @property
    def rounds(self) -> bool:
        return self.precision != "full"

    def run(self, symbols: Symbols, wait: bool, observer: Observer | None = None) -> Run:
        """`wait` says whether a call prepares the weights that it finds unprepared."""
        run, frozen = self.artifact(symbols), self.frozen
        return run if frozen is None else functools.partial(frozen.call, run, wait, observer)

    def with_weights(self, symbols: Symbols, args: list[Any]) -> Run:
        """For a check, on inputs that have the same weights as these."""
        run, prepared = self.artifact(symbols), self.frozen.exactly(args) if self.frozen else []
        return lambda inputs: run(inputs + prepared)


@dataclass(frozen=True)
class Table:
    loaded: tuple[Loaded, ...] = ()
    # Whether the graph is set aside for good.
    closed: bool = False
    # What calls have found in this table, by the values of the symbols.
    routes: dict[Symbols, Run] = field(default_factory=dict)

    def serving(self, symbols: Symbols) -> Loaded | None:
        return next((each for each in self.loaded if expr.hold(each.variant.guards, symbols)), None)

    def has(self, variant: Variant) -> bool:
        return any(each.variant == variant for each in self.loaded)


class Variants:
    def __init__(self, label: ledger.Label, graph: Graph, key: str, settings: Settings) -> None:
        self.label, self.graph, self.settings = label, graph, settings
        self.row = ledger.observe(self, ledger.Row(label.name, settings.strict, key, label.where))
        self.row.inputs = text.arguments(graph)
        self.table = Table()
        self._lock = runner.lock()
        # Under `freeze`, the weights of the models that have come for this graph.
        self._offered: dict[object, WeakWeights] = {}

    def load(self, variant: Variant, blobs: Mapping[str, bytes]) -> Loaded:
        if missing := messages.missing_runtime(variant):
            raise BuildError(
                f"the artifact needs {', '.join(missing)}, which this host lacks;"
                " run the server on a system as old as its clients'"
            )
        graph, frozen = self.graph, None
        try:
            if "prepare" in blobs:
                frozen = Frozen(Recipe(blobs), model.lasting_places(graph), self.row)
                graph = msgspec.structs.replace(graph, inputs=graph.inputs + frozen.recipe.layouts)
            with runner.unforkable():
                artifact = _targets.load(self.settings.target, graph, blobs, self.settings.replays)
            return Loaded(variant, artifact, frozen, blobs.get("precision", b"full").decode())
        except MemoryError:
            raise
        except Exception as error:
            raise BuildError(f"the artifact does not load: {describe(error)}") from error

    def publish(self, new: Loaded) -> None:
        """Once it is loaded and, unless a call has to do that, checked."""
        with self._lock:
            if self.table.closed or self.table.has(new.variant):
                return
            # This assignment is the swap.
            self.table = Table((*self.table.loaded, new))
        self.row.empty, self.row.precision = False, new.precision
        if not new.rounds and self.settings.precision != "full":
            self.row.note = (
                self.row.note or f"it runs at full precision: {_why_full(self.settings)}"
            )
        log.info("stoker: %s is native (%.12s)", self.row.name, self.row.key)
        for weights in list(self._offered.values()):
            _prepare(new, weights)

    def change(self, variant: Variant, **fields: Any) -> None:
        with self._lock:
            table = self.table
            loaded = (replace(e, **fields) if e.variant == variant else e for e in table.loaded)
            self.table = Table(tuple(loaded), table.closed)

    def close(self) -> bool:
        """Never run this graph's native code again. False if that was settled already."""
        with self._lock:
            was_open, self.table = not self.table.closed, Table(closed=True)
        self.row.precision, self.row.error = "full", None
        return was_open

    def set_aside(self, reason: str) -> None:
        self.close()
        self.row.fail("aside", reason)

    def offer(self, weights: Mapping[int, Any]) -> None:
        """A model's weights by their places, to be prepared for each variant that there will be."""
        if len(self._offered) >= MAX_REMEMBERED:
            self._offered.clear()
        offered = self._offered[identity(weights.values())] = WeakWeights(weights.items())
        for loaded in self.table.loaded:
            _prepare(loaded, offered)


def _why_full(settings: Settings) -> str:
    if settings.target != "inductor":
        return f"the target {settings.target} has no kernels for fewer bits"
    if settings.rounding == "full":
        return "it has gradients"
    return f"none of its layers gains from {settings.rounding} on this device"


def _prepare(loaded: Loaded, offered: WeakWeights) -> None:
    if loaded.frozen and (weights := offered.at(loaded.frozen.places)) is not None:
        loaded.frozen.ask(weights)
