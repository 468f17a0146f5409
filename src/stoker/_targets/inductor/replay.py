"""`reduce-overhead`: a call whose sizes and addresses recur is recorded as a CUDA graph."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch

from stoker._errors import describe
from stoker._fx import names
from stoker._graph import model, ops
from stoker._graph.model import Enum, Graph, Tensor
from stoker._log import count, warn_once
from stoker._targets.inductor.manifest import Manifest

Record = Callable[[int, Callable[[], Any]], tuple[Callable[[], None], Any]]
MAX_RECORDINGS, _MAX_SEEN = 32, 1024
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def can_replay(graph: Graph, manifest: Manifest) -> bool:
    """Whether all of its work is on the GPU, and all of its results can be copied out."""
    device, nodes = model.device_of(graph), list(model.walk(graph.body))
    named = {arg.name for n in nodes for arg in model.arguments(n) if isinstance(arg, Enum)}
    devices = {spec.device for spec in graph.inputs if isinstance(spec, Tensor)}
    computing = (names.resolve(node.op) for node in nodes if node.op in ops.tensor_ops())
    return (
        not manifest.sites
        and all(manifest.fresh)
        and devices | (named & ops.DEVICES) == {device}
        and not any(node.op in ops.CONTROL_FLOW for node in nodes)
        and not any(_WAITS.intersection(op.tags) for op in computing)  # type: ignore[attr-defined]
    )


class Replayer:
    def __init__(self, record: Record) -> None:
        self.record: Record | None = record
        self._seen: set[Hashable] = set()
        self._recordings: dict[Hashable, tuple[Callable[[], None], list[torch.Tensor]]] = {}
        self._lock = threading.Lock()

    def __call__(self, index: int, case: Hashable, run: Callable[[], Any]) -> Any:
        """`case` has all that a recording holds fixed: sizes, numbers, addresses and the stream."""
        with self._lock:
            if recording := self._recordings.get(case) or self._recorded(index, case, run):
                recording[0]()
                count("replays")
                # The next replay writes to the same memory.
                return [result.clone() for result in recording[1]]
        return run()

    def _recorded(self, index: int, case: Hashable, run: Callable[[], Any]) -> Any:
        if self.record is None or len(self._recordings) >= MAX_RECORDINGS:
            return None
        if case not in self._seen:
            if len(self._seen) >= _MAX_SEEN:
                self._seen.clear()
            self._seen.add(case)
            return None
        try:
            replay, results = self.record(index, run)
        except RuntimeError as error:
            results = describe(error)
        if type(results) is list:
            return self._recordings.setdefault(case, (replay, results))
        self.record = None
        message = f"a graph cannot be recorded, so its kernels are launched one by one: {results}"
        warn_once(message, message)
        return None
