"""`stoker calibrate`: times many kernels in turns until the time is up, and fits curves to them."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from msgspec.structs import replace

from stoker import _settings, _targets
from stoker._errors import StokerError, UnsupportedError
from stoker._graph import codec, expr
from stoker._hardware.device import Curve, Device
from stoker._log import log
from stoker._predict import cases, estimate, fitting, graphs, kernels, models, peaks, roofline
from stoker._predict.stopwatch import Stopwatch, timed
from stoker._protocol import key, platform
from stoker._protocol.messages import BuildRequest
from stoker._supply.fetch import Fetch
from stoker._supply.http import Client

# What the command is doing, and the share of it that is done.
Progress = Callable[[str, float], None]
# The least and the most that one timed kernel would take at the peaks, and the sizes between.
_SPAN = {"cpu": (2e-5, 2.5e-2), "gpu": (1e-6, 1e-3)}
_SIZES = 5
_MOST_BYTES = {"cpu": 56e6, "gpu": 600e6}
_MOST_ROWS = {"cpu": 2048, "gpu": 32768}
_STARTS = {"cpu": Curve(fixed=3e-5, cached=1, rows=8, overlap=0.5), "gpu": Curve(rows=8, grid=4000)}
_FIT_SECONDS, _LEAST_ROUNDS = 8, 2


@dataclass
class Trial:
    sample: fitting.Sample
    run: Callable[[], float]
    times: list[float] = field(default_factory=list)


def calibrate(where: torch.device, deadline: float, progress: Progress) -> Device:
    """`deadline` is on the monotonic clock."""
    progress("measuring the peaks", 0)
    with torch.no_grad():
        device = peaks.of_cpu() if where.type == "cpu" else peaks.of_gpu(where)
        trials = list(_trials(device, where, progress))
        block, launches = _Block().to(where).eval(), []
        began, rounds = time.monotonic(), 0
        end = max(deadline - _FIT_SECONDS, began + 1)
        while rounds < _LEAST_ROUNDS or time.monotonic() < end:
            # In a new order each time, so that a slow spell of the machine hits all kinds alike.
            for number, trial in enumerate(random.Random(rounds).sample(trials, len(trials))):
                if rounds >= _LEAST_ROUNDS and time.monotonic() > end:
                    break
                trial.times.append(trial.run())
                if not number % 20:
                    launches.append(block.seconds(where))
                    progress("timing kernels", (time.monotonic() - began) / (end - began))
            rounds += 1
    progress("fitting", 1)
    samples = [t.sample._replace(seconds=typical(t.times[1:])) for t in trials]
    return fitted(device, samples, typical(launches))


def typical(times: Sequence[float]) -> float:
    """A mean, since means add up to a whole model's, but with each stall cut short."""
    return float(numpy.minimum(times, 1.5 * numpy.median(times)).mean())


def fitted(device: Device, samples: Sequence[fitting.Sample], block_seconds: float) -> Device:
    device = replace(device, curves=fitting.fit_all(samples, {}, _STARTS[device.kind]), launch=1)
    traced = models.trace(_Block().eval(), (torch.ones(_Block.SHAPE),), {}, device)
    launches = estimate.estimate(traced, device, compiled=False).launch_seconds
    return replace(device, launch=float(f"{block_seconds / launches:.3g}"))


def _trials(device: Device, where: torch.device, progress: Progress) -> Iterator[Trial]:
    scale = 1 if device.kind == "cpu" else 3
    for dtype in ("float32",) if device.kind == "cpu" else ("float16", "float32"):
        watch = Stopwatch(where, getattr(torch, dtype), device.cache)
        for case in cases.Suite(False, scale).cases():
            graph = cases.graph_of([case], dtype)
            for batch, sample in _samples(graph, device, watch, compiled=False):
                yield Trial(sample, watch.eager(graph, batch))
    if device.kind == "cpu":
        progress("compiling kernels", 0)
        try:
            yield from list(_compiled_trials(device, watch))
        except StokerError as error:
            log.warning("stoker: compiled code will be predicted from eager's kernels: %s", error)


def _compiled_trials(device: Device, watch: Stopwatch) -> Iterator[Trial]:
    suite = cases.Suite(True, 1).cases()
    alone = [cases.graph_of([case], "float32") for case in suite]
    sized = [list(_samples(graph, device, watch, compiled=True)) for graph in alone]
    whole = cases.graph_of(suite, "float32")
    artifact = _built(whole, tuple(max(each[len(each) // 2][0], 2) for each in sized))
    idle = [watch.inputs(graph.inputs, [0]) for graph in alone]

    def call(place: int, batch: int) -> float:
        """All other cases have no rows, and so do nothing."""
        run = artifact(tuple(batch * (at == place) for at in range(len(suite))))
        own = watch.inputs(alone[place].inputs, [batch])
        inputs = [x for at, each in enumerate(idle) for x in (own if at == place else each)]
        results: list[Any] = []
        seconds = timed(lambda: results.append(run(inputs)))
        if results[0] is None:
            raise UnsupportedError("native code refused the inputs of a calibration")
        return seconds

    def trial(place: int, batch: int) -> float:
        call(place, 0)
        empty = call(place, 0)
        return max(call(place, batch) - empty, 1e-6)

    for place, each in enumerate(sized):
        for batch, sample in each:
            yield Trial(sample, lambda place=place, batch=batch: trial(place, batch))  # type: ignore[misc]


def _built(graph: Any, hints: tuple[int, ...]) -> _targets.Artifact:
    settings = _settings.read()
    if reason := platform.why_not_here():
        raise UnsupportedError(reason)
    if settings.policy in ("offline", "off"):
        raise UnsupportedError(f"the policy is {settings.policy}")
    encoded, levels = codec.pack(graph), platform.host_platforms()
    request = BuildRequest(key.local_parts(encoded, "inductor", {}), encoded, hints, levels[0])
    variant, blobs = Fetch(Client(settings), request, levels, lambda: 1).run()
    # Guards against 0 and 1 concern only the layout of results, which are never read here.
    if not all(expr.hold(variant.guards, [size] * len(hints)) for size in (2, 10**6)):
        raise UnsupportedError("the compiler limited the sizes of a calibration's kernels")
    return _targets.load("inductor", graph, blobs)


def _samples(
    graph: Any, device: Device, watch: Stopwatch, compiled: bool
) -> Iterator[tuple[int, fitting.Sample]]:
    """One case at batch sizes from the smallest that is worth timing to the largest that fits."""

    def kernel_at(batch: int) -> kernels.Kernel:
        return kernels.plan(graphs.trace(graph, [batch]), device.kind == "gpu", compiled).kernels[0]

    two = kernel_at(2)
    seconds = roofline.compute_seconds(two.works[0], roofline.PLAIN, device)
    each = max(seconds, two.activations / device.bandwidth) / 2
    least, most = (limit / each for limit in _SPAN[device.kind])
    most = max(min(most, _MOST_BYTES[device.kind] / (two.activations / 2)), 2)
    if two.works[0].kind in ("linear", "matmul"):
        most = min(most, _MOST_ROWS[device.kind])
        batches = {1, *_spaced(4, most, _SIZES + 1)}
    else:
        batches = {*_spaced(min(max(least, 1), most), most, _SIZES)}
    for batch in sorted(batches):
        kernel = kernel_at(batch)
        label = roofline.label(kernel.works[0], compiled)
        # Whether such a result gets fresh pages depends on the heap's past.
        if not (kernel.fresh and device.fault):
            yield batch, fitting.Sample(label, kernel, watch.weight_bytes, device, math.nan)


def _spaced(least: float, most: float, count: int) -> list[int]:
    sizes = (round(size) for size in numpy.geomspace(least, most, count))
    return [size if size < 32 else size // 8 * 8 for size in sizes]


class _Block(torch.nn.Module):
    """Layers with next to nothing to compute, whose time is that of Python and the dispatcher."""

    SHAPE = (1, 8, 32)

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.drop = torch.nn.LayerNorm(32), torch.nn.Dropout()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(5))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = [layer(self.norm(x)).view(1, 8, 2, 16).transpose(1, 2) for layer in self.layers[:3]]
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2)
        x = x + self.drop(self.layers[3](mixed.reshape(x.shape)))
        return x + self.drop(torch.nn.functional.gelu(self.layers[4](x)))  # type: ignore[no-any-return]

    def seconds(self, where: torch.device) -> float:
        x = torch.ones(self.SHAPE, device=where)
        return min(timed(self, x) for _ in range(5))
