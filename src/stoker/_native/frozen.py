"""`freeze` in the client: having a variant's weights prepared, again whenever they change."""

import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from stoker._background.tasks import COMPUTE, Again, Task, runner
from stoker._errors import describe
from stoker._log import warn_once
from stoker._native import mapped, pages
from stoker._native.recipe import Recipe
from stoker._native.weights import Stamp, WeakWeights, checksum, identity
from stoker._report.ledger import Row
from stoker._targets import Run
from stoker._targets.inductor.libraries import Helpers

# A call waits for its weights to be prepared if running it eagerly would page in this many bytes.
_LARGE = 512 << 20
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

    def __init__(self, recipe: Recipe, lasting: list[int], row: Row) -> None:
        """`lasting` has the places of all weights, also of those that are used as they are."""
        self.recipe, self.places, self._lasting, self.row = recipe, recipe.places, lasting, row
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
            return results
        prepared.calls += 1
        if prepared.calls == 1:
            self._let_go(args)
        if observer:
            observer(args, prepared.calls, began)
        return results

    def find(self, weights: list[torch.Tensor], wait: bool) -> _Prepared:
        if (prepared := self._current(weights)) is None:
            wait = wait or mapped.absent_bytes(weights) >= _LARGE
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
        marks = Helpers.marks(weights)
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

    def _let_go(self, args: list[Any]) -> None:
        weights = WeakWeights((at, args[at]) for at in self._lasting if mapped.signature(args[at]))
        if weights.places:
            work = partial(_let_go, weights)
            runner.add(Task("pages", None, work, "a checkpoint's pages are being let go"))
            runner.start()

    def _drop(self, weights: list[torch.Tensor], stamp: Stamp) -> None:
        if Helpers.marks(weights) == stamp.marks:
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
        # Otherwise a weight has changed meanwhile, and the next call asks again.
        if (tensors := self.recipe.follow(weights, sums)) is None:
            return
        forget = partial(_forget, weakref.ref(self), name)
        watchers = [weakref.ref(weight.untyped_storage(), forget) for weight in weights.values()]
        self._prepared[name] = _Prepared(Stamp([*sums.values()]), tensors, watchers)
        pages.give_back()


def _let_go(weights: WeakWeights) -> None:
    mapped.let_go(weights.at(weights.places) or ())


def _forget(frozen: weakref.ref[Frozen], name: Hashable, _: object) -> None:
    if alive := frozen():
        alive._prepared.pop(name, None)
