"""Calling a library that has AOTInductor's own runtime, as a CUDA graph's does.

That runtime checks nothing and holds the GIL, so inputs are checked here, in Python.
"""

from collections.abc import Sequence
from typing import Any

import torch

from stoker._graph import model
from stoker._graph.expr import evaluate
from stoker._graph.model import Graph, Input, Int, Tensor
from stoker._targets import SCALARS, Artifact, NativeError, Run
from stoker._targets.inductor.manifest import Manifest, arranger


def load(graph: Graph, manifest: Manifest, path: str) -> Artifact:
    arrange = arranger(manifest)
    aoti: Any = torch._C._aoti
    runners: dict[torch.device, Any] = {}

    def runner_for(args: list[Any]) -> Any:
        on_gpu = model.device_of(graph) == "cuda"
        given = (arg.device for arg in args if torch.is_tensor(arg) and arg.is_cuda)
        device = next(given, torch.device("cuda" if on_gpu else "cpu"))
        if device not in runners:
            runners[device] = (
                aoti.AOTIModelContainerRunnerCuda(path, 1, str(device))
                if on_gpu
                else aoti.AOTIModelContainerRunnerCpu(path, 1)
            )
        return runners[device]

    def for_symbols(symbols: tuple[int, ...]) -> Run:
        carriers = [torch.tensor(symbol) for symbol in symbols]

        def run(args: list[Any]) -> Sequence[Any] | None:
            if not all(_fits(arg, spec, symbols) for arg, spec in zip(args, graph.inputs)):
                return None
            inputs = [
                arg
                if isinstance(spec, Tensor)
                else torch.tensor(arg, dtype=getattr(torch, SCALARS[spec.kind]))
                for arg, spec in zip(args, graph.inputs)
                if isinstance(spec, Tensor) or (not isinstance(spec, Int) and spec.kind != "none")
            ]
            try:
                results: list[Any] = runner_for(args).run(carriers + inputs)
            except RuntimeError as error:
                raise NativeError(str(error)) from None
            held = {tensor.untyped_storage()._cdata for tensor in inputs}
            for place in (place for place, fresh in enumerate(manifest.fresh) if fresh):
                if results[place].untyped_storage()._cdata in held:
                    results[place] = results[place].clone()
                held.add(results[place].untyped_storage()._cdata)
            return results if arrange is None else arrange(args, results)

        return run

    return for_symbols


def _fits(arg: Any, spec: Input, symbols: tuple[int, ...]) -> bool:
    if not isinstance(spec, Tensor):
        return not isinstance(spec, Int) or bool(arg == evaluate(spec.value, symbols))
    sizes, strides = (
        [evaluate(each or 0, symbols) for each in part] for part in (spec.sizes, spec.strides)
    )
    return (
        isinstance(arg, torch.Tensor)
        and (arg.dtype, arg.device.type) == (getattr(torch, spec.dtype), spec.device)
        and list(arg.shape) == sizes
        and all(size < 2 or a == b for size, a, b in zip(sizes, arg.stride(), strides))
        and (spec.offset is None or arg.storage_offset() == evaluate(spec.offset, symbols))
        and not (arg.is_conj() or arg.is_neg())
    )
