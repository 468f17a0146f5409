"""Timing a kernel as it runs within a model: its input is in the cache, and its weights are not."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stoker._fx import interpret
from stoker._graph.expr import evaluate_all
from stoker._graph.model import Graph, Node
from stoker._predict.cases import ATTENTION

_GPU_REPEATS = 6


class Stopwatch:
    def __init__(self, device: torch.device, dtype: torch.dtype, cache: float) -> None:
        self.device, self.dtype = device, dtype
        # Weights are taken from here in turn, so each has left the cache before it comes again.
        self.weight_bytes = int(min(max(8 * cache, 256e6), 1e9))
        self._weights = self._random(self.weight_bytes // dtype.itemsize)
        self._arguments, self._next = self._random(0), 0

    def inputs(self, specs: Sequence[Any], symbols: Sequence[int]) -> list[torch.Tensor]:
        layouts = [
            (evaluate_all(s.sizes, symbols), evaluate_all(s.strides, symbols)) for s in specs
        ]
        counts = [-(-math.prod(sizes) // 64) * 64 for sizes, _ in layouts]
        needed = sum(count for count, spec in zip(counts, specs) if spec.role == "argument")
        if needed > len(self._arguments):
            self._arguments = self._random(needed * 3 // 2)
        tensors, start = [], 0
        for spec, (sizes, strides), count in zip(specs, layouts, counts):
            if spec.dtype == "int64":
                tensors.append(torch.arange(sizes[0], device=self.device) * 37 % 4000)
            elif spec.role == "weight":
                self._next = self._next if self._next + count <= len(self._weights) else 0
                tensors.append(self._weights.as_strided(sizes, strides, self._next))
                self._next += count
            else:
                tensors.append(self._arguments.as_strided(sizes, strides, start))
                start += count
        self._arguments[:needed].mul_(1)
        return tensors

    def eager(self, graph: Graph, batch: int) -> Callable[[], float]:
        program = interpret.Program(graph.body, _AsCalled())
        if self.device.type == "cpu":
            return lambda: timed(program, self.inputs(graph.inputs, [batch]))
        return lambda: self._on_gpu(program, graph.inputs, batch)

    def _on_gpu(self, program: Any, specs: Sequence[Any], batch: int) -> float:
        """A captured graph leaves the host out. The first call chooses the algorithms."""
        calls = [self.inputs(specs, [batch]) for _ in range(_GPU_REPEATS)]
        program(calls[0])
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            for inputs in calls:
                program(inputs)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        captured.replay()
        self._weights.sum()
        start.record()
        captured.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / _GPU_REPEATS

    def _random(self, count: int) -> torch.Tensor:
        # Positive, so that it serves as a variance too. Zeros would let a GPU run faster.
        return torch.empty(count, dtype=self.dtype, device=self.device).uniform_(0.01, 0.1)


def timed(function: Callable[..., Any], *args: Any) -> float:
    began = time.perf_counter()
    function(*args)
    return time.perf_counter() - began


class _AsCalled(interpret.Lowering):
    def function(self, node: Node) -> Callable[..., Any]:
        if node.op.endswith(ATTENTION):
            attend = torch.nn.functional.scaled_dot_product_attention
            return lambda q, k, v, _, causal: (attend(q, k, v, is_causal=causal),)
        return super().function(node)
