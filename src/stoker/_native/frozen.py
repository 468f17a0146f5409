"""`freeze` in the client: running a variant's prepare graph, again whenever the weights change."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from stoker._background.tasks import COMPUTE, Again, Task, runner
from stoker._errors import describe
from stoker._fx.interpret import Uncompiled
from stoker._graph import codec, model
from stoker._graph.model import Block, Graph, Tensor
from stoker._native import pages
from stoker._native.weights import Stamp, WeakWeights
from stoker._protocol import key
from stoker._report.ledger import Row

# Prepared tensors by how and from what they were made, so that a model's graphs share them.
_shared: "weakref.WeakValueDictionary[Hashable, torch.Tensor]" = weakref.WeakValueDictionary()
Identity = tuple[int, ...]
# Is shown the inputs of the first calls with each set of weights.
Sample = Callable[[list[Any]], None]
_SAMPLES = 3


class NotPrepared(Exception):
    """These weights are being prepared. Nothing has been run."""


@dataclass
class _Prepared:
    stamp: Stamp
    tensors: list[torch.Tensor]
    # Each drops this entry when a weight or its storage goes, before the address can be reused.
    watchers: list[weakref.ref[Any]]
    samples: int = 0


class Frozen:
    """One variant's prepared weights, for each model that has been run through it."""

    def __init__(self, prepare: Graph, row: Row) -> None:
        self.prepare, self.row = prepare, row
        self.places = [at for at, spec in enumerate(prepare.inputs) if isinstance(spec, Tensor)]
        self._prepared: dict[Identity, _Prepared] = {}
        self._tasks: dict[Identity, Task] = {}

    def inputs(self, args: list[Any], wait: bool, sample: Sample | None = None) -> list[Any]:
        """The graph's inputs, and after them the prepared weights."""
        weights = [args[place] for place in self.places]
        prepared = self._current(weights)
        if prepared is None and wait and (earlier := self._tasks.get(tuple(map(id, weights)))):
            runner.finish(earlier)
            prepared = self._current(weights)
        if prepared is None:
            task = self.ask(weights)
            if wait:
                runner.finish(task)
            if (prepared := self._current(weights)) is None:
                raise NotPrepared
        if sample and prepared.samples < _SAMPLES:
            prepared.samples += 1
            sample(args)
        return args + prepared.tensors

    def ask(self, weights: list[torch.Tensor]) -> Task:
        identity = tuple(map(id, weights))
        task = self._tasks.get(identity)
        # A task that has started may have read the weights before their latest change.
        if task is None or task.done or task.running:
            work = partial(self._make, identity, WeakWeights(zip(self.places, weights)))
            self._tasks = {other: t for other, t in self._tasks.copy().items() if not t.done}
            task = self._tasks[identity] = runner.add(
                Task(COMPUTE, self.row, work, "its weights are being prepared")
            )
        return task

    def _current(self, weights: list[torch.Tensor]) -> _Prepared | None:
        prepared = self._prepared.get(tuple(map(id, weights)))
        return prepared if prepared and prepared.stamp.holds(weights) else None

    def _make(self, identity: Identity, given: WeakWeights) -> None:
        weights = given.at(self.places)
        try:
            if weights is not None and self._current(weights) is None:
                self._prepare(identity, weights)
        except Exception as error:
            self.row.fail("prepare", f"its weights cannot be prepared: {describe(error)}")
            raise Again from None
        self.row.reasons.pop("prepare", None)

    def _prepare(self, identity: Identity, weights: list[torch.Tensor]) -> None:
        # Held until the end, for the sake of the tensors whose weights have not changed.
        old = self._prepared.pop(identity, None)
        held = [*weights, *(weight.untyped_storage() for weight in weights)]
        stamp, tensors, given = Stamp(weights), [], dict(zip(self.places, weights))
        arena = pages.Arena(self.prepare.outputs)
        for output, spec in zip(self.prepare.body.outputs, self.prepare.outputs):
            places, block = model.cone(self.prepare.body, output)
            runner.give_way()
            tensors.append(_made(block, [given[place] for place in places], spec, arena))
            if not stamp.holds(weights):
                # They may yet change back, and the stamp would then vouch for the wrong tensors.
                return
        del old
        pages.give_back()
        forget = partial(_forget, weakref.ref(self), identity)
        self._prepared[identity] = _Prepared(stamp, tensors, [weakref.ref(h, forget) for h in held])


def _forget(frozen: weakref.ref[Frozen], identity: Identity, _: object) -> None:
    if alive := frozen():
        alive._prepared.pop(identity, None)


def _made(block: Block, weights: list[torch.Tensor], spec: Any, arena: pages.Arena) -> torch.Tensor:
    stamp = Stamp(weights)
    recipe = (key.digest(codec.pack((block, spec))), *map(id, weights), stamp.key)
    tensor = _shared.get(recipe)
    if tensor is None:
        tensor = arena.copy_of(Uncompiled(block)(weights)[0], spec)
        if stamp.holds(weights):
            tensor = _shared.setdefault(recipe, tensor)
    return tensor
