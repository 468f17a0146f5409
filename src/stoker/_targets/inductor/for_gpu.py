"""The worker's half for a GPU: tuned on the device where the job sees one, and else without it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from stoker._errors import BuildError
from stoker._graph import codec
from stoker._graph.model import Graph
from stoker._protocol import gpus, platform
from stoker._protocol.messages import BuildRequest
from stoker._targets import Built, symbolic
from stoker._targets.inductor import toolchain
from stoker._targets.inductor.retrace import Function
from stoker._torch import cuda
from stoker._torch.inductor import container, pipeline

MakeJob = Callable[[Function, str, Mapping[str, Any]], pipeline.Job]


def build(graph: Graph, request: BuildRequest, make_job: MakeJob) -> Built:
    triton = None
    if on_gpu := request.parts.gpu != gpus.REHEARSAL:
        triton = gpus.triton_folder()
        _prepare(gpus.Gpu.parse(request.parts.gpu))

    def generate(hints: Sequence[int]) -> tuple[symbolic.Examples, tuple[Function, container.Code]]:
        function = Function(symbolic.Examples(graph, hints))
        with function.examples.oblivious():
            job = make_job(function, request.platform, request.parts.options)
            return function.examples, (function, container.generate(job, on_gpu))

    _, (function, code) = symbolic.for_any_size(graph, request.hints, generate)
    for name, image in code.images.items():
        Path(name).write_bytes(image)
    model = toolchain.compile_launcher(code.text, request.platform, triton and triton / "include")
    runtime = toolchain.runtime_library(request.platform)
    return Built(
        blobs={"library": runtime, "model": model, "manifest": codec.pack(function.manifest())},
        notes={"cpp": code.text.encode()},
        guards=function.examples.guards(),
        needs=platform.runtime_needs(runtime + model),
    )


def _prepare(gpu: gpus.Gpu) -> None:
    if gpus.are_hidden():
        # It imports Triton, which a CPU build of torch comes without.
        from stoker._torch.inductor import absent

        absent.pretend(gpu)
        return
    own = {index: gpus.Gpu(*cuda.facts(index)) for index in range(torch.cuda.device_count())}
    alike = [index for index, each in own.items() if each.capability == gpu.capability]
    if not alike:
        raise BuildError(f"the job finds no GPU of capability sm_{gpu.capability} to tune on")
    torch.cuda.set_device(min(alike, key=lambda index: own[index] != gpu))
