"""`freeze` in the client: running a variant's prepare graph, and noticing changed weights."""

import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stoker._errors import describe
from stoker._fx.interpret import Uncompiled
from stoker._graph import codec, model
from stoker._graph.model import Block, Graph, Tensor
from stoker._protocol import key
from stoker._runtime.registry import registry
from stoker._targets import Artifact, Run

_storage_of = torch._C._storage_address  # type: ignore[attr-defined]
_version_of = operator.attrgetter("_version")
# Prepared tensors by how and from what they were made, so that a model's graphs share them.
_shared: "weakref.WeakValueDictionary[Hashable, torch.Tensor]" = weakref.WeakValueDictionary()


class NotPrepared(Exception):
    """These weights are being prepared. Nothing has been run."""


def _state(weights: Sequence[torch.Tensor]) -> list[int]:
    """Differs after every write that can be seen."""
    try:
        versions = [*map(_version_of, weights)]
    except RuntimeError:
        versions = [0 if weight.is_inference() else weight._version for weight in weights]
    return [*versions, *map(_storage_of, weights), *map(torch.Tensor.data_ptr, weights)]


@dataclass
class _Prepared:
    state: list[int]
    tensors: list[torch.Tensor]
    # Each drops this entry when a weight or its storage goes, before the address can be reused.
    watchers: list[weakref.ref[Any]]


class Frozen:
    """One variant's prepared weights, for each model that has been run through it."""

    def __init__(self, prepare: Graph, waits: bool, fail: Callable[[str], None]) -> None:
        self.prepare, self.waits, self.fail = prepare, waits, fail
        self.places = [at for at, spec in enumerate(prepare.inputs) if isinstance(spec, Tensor)]
        self._prepared: dict[tuple[int, ...], _Prepared] = {}
        # Guarded by `registry.changed`.
        self.waiting: dict[tuple[int, ...], list[torch.Tensor]] = {}
        self._thread: threading.Thread | None = None
        self._stopped = False

    def around(self, artifact: Artifact) -> Artifact:
        def for_symbols(symbols: tuple[int, ...]) -> Run:
            run = artifact(symbols)
            return lambda args: run(args + self._tensors([args[at] for at in self.places]))

        return for_symbols

    def ask(self, weights: list[torch.Tensor]) -> None:
        """Have these weights prepared in the background."""
        with registry.changed:
            if not self._stopped:
                self.waiting[tuple(map(id, weights))] = weights
                self.resume()

    def resume(self) -> None:
        if self.waiting and self._thread is None:
            self._thread = threading.Thread(target=self._work, name="stoker-freeze", daemon=True)
            self._thread.start()

    def after_fork(self) -> None:
        self._thread = None

    def at_exit(self) -> None:
        """A daemon thread that comes out of a torch call during shutdown aborts the process."""
        self._stopped = True
        if thread := self._thread:
            thread.join()

    def _tensors(self, weights: list[torch.Tensor]) -> list[torch.Tensor]:
        prepared = self._current(weights)
        if prepared is None:
            if not self.waits:
                self.ask(weights)
            elif prepared := self._make(weights):
                return prepared.tensors
            raise NotPrepared
        return prepared.tensors

    def _current(self, weights: list[torch.Tensor]) -> _Prepared | None:
        prepared = self._prepared.get(tuple(map(id, weights)))
        return prepared if prepared and prepared.state == _state(weights) else None

    def _work(self) -> None:
        while True:
            with registry.changed:
                if not self.waiting:
                    self._thread = None
                    return
                identity, weights = next(iter(self.waiting.items()))
            made = self._current(weights) or self._make(weights)
            with registry.changed:
                # Weights that changed meanwhile, and were asked for again, take another turn.
                if made is None or self._current(weights) or self.waiting[identity] is weights:
                    del self.waiting[identity]
                del weights, made
                registry.changed.notify_all()

    def _make(self, weights: list[torch.Tensor]) -> _Prepared | None:
        identity, given = tuple(map(id, weights)), dict(zip(self.places, weights))
        # Held until the end, for the sake of the tensors whose weights have not changed.
        old = self._prepared.pop(identity, None)
        try:
            state, tensors = _state(weights), []
            held = [*weights, *(weight.untyped_storage() for weight in weights)]
            for output, spec in zip(self.prepare.body.outputs, self.prepare.outputs):
                if self._stopped:
                    return None
                places, block = model.cone(self.prepare.body, output)
                tensors.append(_made(block, [given[place] for place in places], spec))
        except Exception as error:
            self._stopped = True
            self.fail(f"its weights cannot be prepared: {describe(error)}")
            return None
        del old
        watchers = [
            weakref.ref(each, lambda _: self._prepared.pop(identity, None)) for each in held
        ]
        prepared = self._prepared[identity] = _Prepared(state, tensors, watchers)
        return prepared


def _made(block: Block, weights: list[torch.Tensor], spec: Any) -> torch.Tensor:
    recipe = (key.digest(codec.pack((block, spec))), *map(id, weights), *_state(weights))
    tensor = _shared.get(recipe)
    if tensor is None:
        [tensor] = Uncompiled(block)(weights)
        if tensor.stride() != spec.strides:
            tensor = tensor.new_empty_strided(spec.sizes, spec.strides).copy_(tensor)
        _shared[recipe] = tensor
    return tensor
