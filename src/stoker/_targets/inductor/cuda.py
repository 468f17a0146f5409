"""The client's half for a GPU: launching a model on the caller's device and stream."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import torch

from stoker._fx import attention
from stoker._graph import model
from stoker._graph.model import Graph, Tensor
from stoker._protocol.key import digest
from stoker._targets.inductor import libraries
from stoker._targets.inductor.manifest import Manifest
from stoker._targets.inductor.replay import Replayer, can_replay
from stoker._torch import cuda

# Never unloaded, since a launch that has returned may still be running on the GPU.
_libraries: dict[str, ctypes.CDLL] = {}
# What runtime.cpp calls a Launch.
_LAUNCH = struct.Struct("Pqq")


class Host:
    """The CPU in the part of a GPU, for a rehearsal."""

    # As c10 numbers the types of device.
    number = 0
    can_record = False

    def stream(self, index: int) -> int:
        return 0

    def is_recording(self) -> bool:
        return False

    def record(self, index: int, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Notes the work of `run` without doing it. Gives what does it, and the results' place."""
        raise NotImplementedError


class Gpu(Host):
    number = 1
    can_record = True

    def __init__(self) -> None:
        # Recordings that never run at once share their memory.
        self._pools: dict[tuple[int, int], tuple[Any, Any]] = {}

    def stream(self, index: int) -> int:
        return cuda.current_stream(index)

    def is_recording(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def record(self, index: int, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        # Not `torch.cuda.graph`, which synchronises the device and empties the allocator's cache.
        graph, place = torch.cuda.CUDAGraph(), (index, self.stream(index))
        if place not in self._pools:
            self._pools[place] = torch.cuda.graph_pool_handle(), torch.cuda.Stream(index)
        pool, side = self._pools[place]
        with torch.cuda.device(index), torch.cuda.stream(side):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                results = run()
            finally:
                graph.capture_end()
        return graph.replay, results


class Launcher:
    """Stands in for the runtime, which still does the checks and lets go of the GIL."""

    def __init__(
        self,
        runtime: libraries.Runtime,
        graph: Graph,
        manifest: Manifest,
        blob: bytes,
        replays: bool,
    ) -> None:
        self.runtime, name, kind = runtime, digest(blob), model.device_of(graph)
        self.device = Gpu() if kind == "cuda" else Host()
        if name not in _libraries:
            with libraries.memory_file(blob) as path:
                _libraries.setdefault(name, ctypes.CDLL(path))
        self.entry = ctypes.cast(_libraries[name].stoker_launch, ctypes.c_void_p).value
        anywhere = attention.state_inputs(graph)
        specs = ((at, spec) for at, spec in enumerate(graph.inputs) if at not in anywhere)
        self.first = next(at for at, s in specs if isinstance(s, Tensor) and s.device == kind)
        replays = replays and self.device.can_record and can_replay(graph, manifest)
        self.replayer = Replayer(self.device.record) if replays else None

    def run(self, args: list[Any], table: bytes, run_site: Any) -> Any:
        index, device = args[self.first].get_device(), self.device
        if index < 0 and device.number:
            return None
        launch = _LAUNCH.pack(self.entry, device.number, index)

        def run() -> Any:
            return self.runtime.run(args, table, run_site, launch, device.stream(index))

        if self.replayer is None or device.is_recording():
            return run()
        # Without a stream, the runtime only checks the inputs, and says where they lie.
        if (places := self.runtime.run(args, table, run_site, launch)) is None:
            return run()
        return self.replayer(index, (table, places, device.stream(index)), run)
