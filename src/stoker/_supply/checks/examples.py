"""Copies of a call's inputs, on which a graph can run without touching the caller's tensors."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from stoker._fx import names
from stoker._graph import model, ops
from stoker._graph.model import Graph
from stoker._native import overlap
from stoker._native.weights import WeakWeights

# A call with more than this beside its weights is not kept, and a later call is checked instead.
_MAX_BYTES = 256 << 20


class Example:
    """A call, kept for the code that is being built for it. Its weights are not kept alive."""

    def __init__(self, graph: Graph, symbols: tuple[int, ...], args: Sequence[Any]) -> None:
        self.symbols = symbols
        self.lasting = model.lasting_places(graph)
        self._weights = WeakWeights((place, args[place]) for place in self.lasting)
        self._args = detached(graph, args)

    @property
    def is_kept(self) -> bool:
        return self._args is not None

    def inputs(self) -> list[Any] | None:
        """None once the model has gone."""
        places = self.lasting
        weights = self._weights.at(places)
        if weights is None or self._args is None:
            return None
        found = dict(zip(places, weights))
        return [found.get(place, arg) for place, arg in enumerate(self._args)]


def runs_unnoticed(graph: Graph) -> bool:
    """Whether it can run on another thread: it draws no random numbers and calls no user's code."""
    used = {node.op for node in model.walk(graph.body)}
    effects = any(ops.is_opaque(op) or names.is_random(op) for op in used)
    return not effects and model.device_of(graph) == "cpu"


def detached(graph: Graph, args: Sequence[Any]) -> list[Any] | None:
    """The inputs, with None for lasting weights and copies of the other tensors."""
    lasting = set(model.lasting_places(graph))
    given = [None if place in lasting else arg for place, arg in enumerate(args)]
    places = [place for place, arg in enumerate(given) if torch.is_tensor(arg)]
    try:
        if sum(_bytes(graph, given, place) for place in places) > _MAX_BYTES:
            return None
        return with_copies(graph, given, places)
    except (RuntimeError, MemoryError):
        # Some tensors have no memory of their own to copy.
        return None


def with_copies(graph: Graph, args: Sequence[Any], places: Collection[int]) -> list[Any]:
    """The inputs, with copies of the same layout in these places."""
    copies = list(args)
    for place in places:
        copies[place] = overlap.copy_of(args[place], _reaches_storage(graph, place))
    return copies


def livelier(args: Sequence[Any], places: Collection[int]) -> list[Any] | None:
    """Inputs with random values in these places, if each of them has only one value, as in a
    warm-up on zeros. Wrong code is often right on those."""
    tensors = {at: args[at] for at in places if torch.is_tensor(args[at]) and args[at].numel()}
    if not tensors or not all(bool((t == t[(0,) * t.dim()]).all()) for t in tensors.values()):
        return None
    generator, changed = torch.Generator().manual_seed(0), list(args)
    for place, tensor in tensors.items():
        changed[place] = overlap.copy_of(tensor, whole=True)
        memory = changed[place].as_strided([overlap.span(tensor)], [1])
        noise = torch.randn(len(memory), generator=generator, device="cpu")
        # 0 and 1 are in range for nearly every index.
        memory.copy_(noise if memory.is_floating_point() or memory.is_complex() else noise > 0)
    return changed


def _reaches_storage(graph: Graph, place: int) -> bool:
    return getattr(graph.inputs[place], "offset", None) is not None


def _bytes(graph: Graph, args: Sequence[Any], place: int) -> int:
    tensor: torch.Tensor = args[place]
    whole = _reaches_storage(graph, place)
    return tensor.untyped_storage().nbytes() if whole else overlap.span(tensor) * tensor.itemsize
