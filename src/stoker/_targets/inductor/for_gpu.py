"""The worker's half for a GPU: tuned on the device where the job sees one, and else without it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from stoker._errors import BuildError, UnsupportedError, describe
from stoker._graph import codec
from stoker._graph.model import Graph
from stoker._protocol import gpus
from stoker._protocol.messages import BuildRequest
from stoker._targets import Built, repeats, symbolic
from stoker._targets.inductor import toolchain
from stoker._targets.inductor.manifest import Manifest
from stoker._targets.inductor.pieces import Pieces
from stoker._targets.inductor.retrace import Function
from stoker._torch import cuda
from stoker._torch.inductor import container, pipeline, source
from stoker._torch.symbols import surely

MakeJob = Callable[[Function, str, Mapping[str, Any]], pipeline.Job]
# The bytes that a kernel takes each input's address to be a multiple of.
_ALIGNED = 16


def build(graph: Graph, request: BuildRequest, make_job: MakeJob) -> Built:
    triton = None
    if on_gpu := request.parts.gpu != gpus.REHEARSAL:
        triton = gpus.triton_folder()
        _prepare(gpus.Gpu.parse(request.parts.gpu))

    def generate(hints: Sequence[int]) -> tuple[symbolic.Guarded, tuple[str, Manifest]]:
        if cuts := repeats.cuts(graph):
            try:
                return (pieces := Pieces(graph, hints, lower)), pieces.build(cuts)
            except Exception as error:
                print(f"Building the graph whole, after: {describe(error)}")
        function = Function(symbolic.Examples(graph, hints))
        with function.examples.oblivious():
            code = library.whole(make_job(function, request.platform, request.parts.options))
        return function.examples, (code, function.manifest())

    def lower(function: Function, name: str) -> source.Part:
        part = library.part(make_job(function, request.platform, request.parts.options), name)
        views = filter(torch.is_tensor, function.results)
        if not all(surely(view.storage_offset() * view.itemsize % _ALIGNED == 0) for view in views):
            raise UnsupportedError("a view would cross a cut without the alignment of an input")
        return part

    library = container.Library(on_gpu)
    assumed, (code, manifest) = symbolic.for_any_size(graph, request.hints, generate)
    for name, image in library.images.items():
        Path(name).write_bytes(image)
    code = library.finished(code)
    model = toolchain.compile_launcher(code, request.platform, triton and triton / "include")
    runtime = toolchain.runtime_library(request.platform)
    return Built(
        blobs={"library": runtime, "model": model, "manifest": codec.pack(manifest)},
        notes={"cpp": code.encode()},
        guards=assumed.guards(),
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
