"""Copies of a call's inputs, on which a graph can run without touching the caller's tensors."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from stoker._fx import names
from stoker._graph import model, ops
from stoker._graph.model import Graph, Tensor
from stoker._native.overlap import span
from stoker._native.weights import WeakWeights

# A call with more than this beside its weights is not kept, and a later call is checked instead.
_MAX_BYTES = 256 << 20


class Example:
    """A call, kept for the code that is being built for it. Its weights are not kept alive."""

    def __init__(self, graph: Graph, symbols: tuple[int, ...], args: Sequence[Any]) -> None:
        self.symbols = symbols
        lasting = lasting_places(graph)
        self._weights = WeakWeights((place, args[place]) for place in lasting)
        self._args = detached(graph, args)

    @property
    def is_kept(self) -> bool:
        return self._args is not None

    def inputs(self) -> tuple[list[Any], list[torch.Tensor]] | None:
        """All inputs, and the weights among them. None once the model has gone."""
        places = list(self._weights.references)
        weights = self._weights.at(places)
        if weights is None or self._args is None:
            return None
        found = dict(zip(places, weights))
        return [found.get(place, arg) for place, arg in enumerate(self._args)], weights


def runs_unnoticed(graph: Graph) -> bool:
    """Whether it can run on another thread: it draws no random numbers and calls no user's code."""
    used = {node.op for node in model.walk(graph.body)}
    effects = any(ops.is_opaque(op) or names.is_random(op) for op in used)
    return not effects and model.device_of(graph) == "cpu"


def lasting_places(graph: Graph) -> list[int]:
    """The weights that the graph only reads."""
    written = model.mutated_inputs(graph)
    specs = ((at, spec) for at, spec in enumerate(graph.inputs) if isinstance(spec, Tensor))
    return [at for at, spec in specs if spec.role != "argument" and at not in written]


def detached(graph: Graph, args: Sequence[Any]) -> list[Any] | None:
    """The inputs, with None for lasting weights and copies of the other tensors."""
    lasting = set(lasting_places(graph))
    given = [None if place in lasting else arg for place, arg in enumerate(args)]
    places = [place for place, arg in enumerate(given) if torch.is_tensor(arg)]
    try:
        if sum(_memory(graph, given, place).nbytes for place in places) > _MAX_BYTES:
            return None
        return with_copies(graph, given, places)
    except (RuntimeError, MemoryError):
        # Some tensors have no memory of their own to copy.
        return None


def with_copies(graph: Graph, args: Sequence[Any], places: Collection[int]) -> list[Any]:
    """The inputs, with copies of the same layout in these places."""
    copies = list(args)
    with torch.inference_mode(False), torch.no_grad():
        for place in places:
            tensor, memory = args[place], _memory(graph, args, place)
            offset = tensor.storage_offset() - memory.storage_offset()
            copies[place] = memory.clone().as_strided(tensor.shape, tensor.stride(), offset)
    return copies


def _memory(graph: Graph, args: Sequence[Any], place: int) -> torch.Tensor:
    """All that the graph can reach through this input."""
    tensor: torch.Tensor = args[place].detach()
    if getattr(graph.inputs[place], "offset", None) is not None:
        return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
    return tensor.as_strided([span(tensor)], [1])
