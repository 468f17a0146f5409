"""`freeze` in the client: running a variant's prepare graph, again whenever the weights change.

Each weight is prepared from a copy, whose checksum is kept. So whatever is written meanwhile, a
call can tell exactly whether the prepared tensors are those of the weights that it has.
"""

import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from stoker._background.tasks import COMPUTE, Again, Task, runner
from stoker._errors import describe
from stoker._fx.interpret import Uncompiled
from stoker._graph import codec, model
from stoker._graph.model import Graph, Tensor
from stoker._log import warn_once
from stoker._native import overlap, pages
from stoker._native.weights import Stamp, WeakWeights, checksum, identity
from stoker._protocol import key
from stoker._report.ledger import Row
from stoker._targets import Run
from stoker._targets.inductor.libraries import Storages

# Prepared tensors by how and from what they were made, so that a model's graphs share them.
_shared: "weakref.WeakValueDictionary[Hashable, torch.Tensor]" = weakref.WeakValueDictionary()
# Is shown each call's inputs, how many calls its weights have had, and when it began.
Observer = Callable[[list[Any], int, float], None]


class NotPrepared(Exception):
    """These weights are being prepared. Nothing has been run."""


@dataclass
class _Prepared:
    stamp: Stamp
    tensors: list[torch.Tensor]
    # Each drops this entry when a weight's storage goes, before the address can be reused.
    watchers: list[weakref.ref[Any]]
    calls: int = 0


class Frozen:
    """One variant's prepared weights, for each model that has been run through it."""

    def __init__(self, prepare: Graph, row: Row) -> None:
        self.prepare, self.row = prepare, row
        self.places = [at for at, spec in enumerate(prepare.inputs) if isinstance(spec, Tensor)]
        self._prepared: dict[Hashable, _Prepared] = {}
        self._tasks: dict[Hashable, Task] = {}

    def call(
        self, run: Run, wait: bool, observer: Observer | None, args: list[Any]
    ) -> Sequence[Any] | None:
        weights = [args[place] for place in self.places]
        prepared, began = self.find(weights, wait), time.perf_counter()
        results = run(args + prepared.tensors)
        if not prepared.stamp.sweep(weights, began):
            self._drop(weights, prepared.stamp)
        elif observer:
            prepared.calls += 1
            observer(args, prepared.calls, began)
        return results

    def find(self, weights: list[torch.Tensor], wait: bool) -> _Prepared:
        if (prepared := self._current(weights)) is None:
            self._prepare_now(weights) if wait else self.ask(weights)
            if not wait or (prepared := self._current(weights)) is None:
                raise NotPrepared
        return prepared

    def exactly(self, args: list[Any]) -> list[torch.Tensor]:
        """The prepared tensors, by checksums alone. Only a call may trust marks, since a write of
        its own thread cannot be under way."""
        weights = [args[place] for place in self.places]
        if not self.is_prepared(args):
            self._prepare_now(weights)
            if not self.is_prepared(args):
                raise NotPrepared
        return self._prepared[identity(weights)].tensors

    def is_prepared(self, args: list[Any]) -> bool:
        weights = [args[place] for place in self.places]
        found = self._prepared.get(identity(weights))
        return found is not None and found.stamp.checksums == [*map(checksum, weights)]

    def _current(self, weights: list[torch.Tensor]) -> _Prepared | None:
        marks = Storages.marks(weights)
        for prepared in [*self._prepared.values()]:
            if prepared.stamp.marks == marks:
                return prepared
        found = self._prepared.get(identity(weights))
        return found if found and found.stamp.holds(weights, marks) else None

    def ask(self, weights: list[torch.Tensor]) -> Task:
        task = self._tasks.get(name := identity(weights))
        # A task that has started may have read the weights before their latest change.
        if task is None or task.done or task.running:
            work = partial(self._make, name, WeakWeights(zip(self.places, weights)))
            self._tasks = {other: t for other, t in self._tasks.copy().items() if not t.done}
            task = self._tasks[name] = runner.add(
                Task(COMPUTE, self.row, work, "its weights are being prepared")
            )
        return task

    def _prepare_now(self, weights: list[torch.Tensor]) -> None:
        if earlier := self._tasks.get(identity(weights)):
            runner.finish(earlier)
        runner.finish(self.ask(weights))

    def _drop(self, weights: list[torch.Tensor], stamp: Stamp) -> None:
        if Storages.marks(weights) == stamp.marks:
            message = (
                f"a frozen weight of {self.row.name} was changed behind torch's back, as through an"
                " older numpy view, so the latest calls may have used its old values"
            )
            warn_once(message, message, self.row.where)
        stamp.marks = b""

    def _make(self, name: Hashable, given: WeakWeights) -> None:
        weights = given.at(self.places)
        try:
            if weights is not None:
                self._prepare(name, dict(zip(self.places, weights)))
        except Exception as error:
            self.row.fail("prepare", f"its weights cannot be prepared: {describe(error)}")
            raise Again from None
        self.row.reasons.pop("prepare", None)

    def _prepare(self, name: Hashable, weights: dict[int, torch.Tensor]) -> None:
        sums = {place: checksum(weight) for place, weight in weights.items()}
        if (known := self._prepared.get(name)) and known.stamp.checksums == [*sums.values()]:
            return
        tensors, arena = [], pages.Arena(self.prepare.outputs)
        for output, spec in zip(self.prepare.body.outputs, self.prepare.outputs):
            places, block = model.cone(self.prepare.body, output)
            runner.give_way()
            used, expected = [weights[at] for at in places], [sums[at] for at in places]
            recipe = (key.digest(codec.pack((block, spec))), identity(used), *expected)
            if (tensor := _shared.get(recipe)) is None:
                copies = [*map(overlap.copy_of, used)]
                if [*map(checksum, copies)] != expected:
                    # The next call asks again.
                    return
                tensor = _shared.setdefault(
                    recipe, arena.copy_of(Uncompiled(block)(copies)[0], spec)
                )
            tensors.append(tensor)
        forget = partial(_forget, weakref.ref(self), name)
        watchers = [weakref.ref(weight.untyped_storage(), forget) for weight in weights.values()]
        self._prepared[name] = _Prepared(Stamp([*sums.values()]), tensors, watchers)
        pages.give_back()


def _forget(frozen: weakref.ref[Frozen], name: Hashable, _: object) -> None:
    if alive := frozen():
        alive._prepared.pop(name, None)
