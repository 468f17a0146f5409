"""The worker's half: a graph in, a shared library out."""

import dataclasses
import gc
import shutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from stoker._errors import describe
from stoker._graph import caches, codec, expr, model
from stoker._graph.model import Block, Graph, Node, Ref, Tensor
from stoker._kernels import passes
from stoker._protocol import options, platform
from stoker._protocol.messages import BuildRequest
from stoker._targets import Built, repeats, symbolic
from stoker._targets.inductor import calls, for_gpu, toolchain, tuning
from stoker._targets.inductor.faults import apply as faults
from stoker._targets.inductor.manifest import Manifest
from stoker._targets.inductor.pieces import Pieces
from stoker._targets.inductor.retrace import Function
from stoker._torch.inductor import fallbacks, pipeline, source

# The guards of a graph with fewer inputs are as quick in Python as in the helpers.
_MANY_INPUTS = 16


class _Generated(NamedTuple):
    manifest: Manifest
    code: str
    optimised: passes.Optimised


def build(graph: Graph, request: BuildRequest) -> Built:
    platform.compiler()
    built = for_gpu.build(graph, request, _job) if request.parts.gpu else _for_cpu(graph, request)
    blobs, code = dict(built.blobs), built.notes["cpp"]
    has_caches = not request.parts.gpu and (b"stoker::append(" in code or caches.role(graph))
    if "prepare" in blobs or has_caches or len(graph.inputs) >= _MANY_INPUTS:
        blobs["helpers"] = toolchain.helper_library(request.platform)
    libraries = b"".join(blobs.get(name, b"") for name in ("library", "model", "helpers"))
    return dataclasses.replace(built, blobs=blobs, needs=platform.runtime_needs(libraries))


def _for_cpu(graph: Graph, request: BuildRequest) -> Built:
    assumed, (manifest, code, optimised) = symbolic.for_any_size(
        graph, request.hints, lambda hints: _generate(graph, hints, request)
    )
    packs = any(packing.format for packing in optimised.packings)
    library = toolchain.compile_library(code, request.platform, packs)
    unread = _unread(optimised.graph) if optimised.prepare else ()
    manifest = replace(manifest, started=tuple(caches.started(graph)), unread=unread)
    blobs = {"library": library, "manifest": codec.pack(manifest)}
    if optimised.prepare:
        blobs["prepare"] = codec.pack(optimised.prepare)
        blobs["packings"] = codec.pack(optimised.packings)
    if optimised.precision != "full":
        blobs["precision"] = optimised.precision.encode()
    return Built(blobs=blobs, notes={"cpp": code.encode()}, guards=assumed.guards())


def _unread(graph: Graph) -> tuple[int, ...]:
    """The weights of fixed sizes that it neither reads nor returns."""
    body, inputs = graph.body, graph.inputs
    used = [*model.leaves(body.outputs), *(a for node in body.nodes for a in model.arguments(node))]
    unused = {*model.lasting_places(graph)} - {arg.i for arg in used if isinstance(arg, Ref)}
    layouts = {at: (*s.sizes, *s.strides) for at, s in enumerate(inputs) if isinstance(s, Tensor)}
    return tuple(at for at in sorted(unused) if all(type(size) is int for size in layouts[at]))


def _generate(
    graph: Graph, hints: Sequence[int], request: BuildRequest
) -> tuple[symbolic.Guarded, _Generated]:
    def lower(function: Function, name: str) -> source.Part:
        return source.part(_job(function, request.platform, request.parts.options), name)

    def with_options(given: Mapping[str, Any]) -> tuple[symbolic.Guarded, _Generated]:
        optimised = passes.optimise(graph, hints, request.platform, given, tuning)
        if cuts := repeats.cuts(optimised.graph):
            try:
                code, manifest = (pieces := Pieces(optimised.graph, hints, lower)).build(cuts)
                return pieces, _Generated(manifest, code, optimised)
            except Exception as error:
                print(f"Building the graph whole, after: {describe(error)}")
        function = Function(symbolic.Examples(optimised.graph, hints))
        with function.examples.oblivious():
            code = source.generate(_job(function, request.platform, request.parts.options))
        return function.examples, _Generated(function.manifest(), code, optimised)

    try:
        return with_options(request.parts.options)
    except (pipeline.LoweringError, ValueError) as error:
        # Inductor cannot simplify every symbolic stride that comes of moving channels last,
        # and some decompositions view their operand as though it had the traced strides.
        print(f"Keeping the traced layouts, after: {error}")
        return with_options({**request.parts.options, "layout_optimization": False})


def _job(function: Function, level: str, given: Mapping[str, Any]) -> pipeline.Job:
    chosen = {name: value for name, value in given.items() if name in options.INDUCTOR}
    # Inductor takes CXX for one word, and `ccache g++` is two.
    chosen["cpp.cxx"] = (None, next(filter(shutil.which, reversed(platform.compiler()))))
    patches = (*faults.PATCHES, fallbacks.written_by(calls.write_call), fallbacks.conforming)
    examples = function.examples
    return pipeline.Job(
        function, examples.args, examples.mode, level, chosen | faults.OPTIONS, patches
    )


def warm_up() -> None:
    """Pay once, before jobs are forked, for Inductor's lazy imports and pattern tables."""
    matrix = Tensor("float32", (expr.Sym(0), 16), (16, 1))
    nodes = (
        Node("aten.t.default", (Ref(0),)),
        Node("aten.mm.default", (Ref(0), Ref(1))),
        Node("aten._softmax.default", (Ref(2), 1, False)),
    )
    graph = Graph(codec.VERSION, "float32", (2,), (matrix,), Block(1, nodes, (Ref(3),)), (None,))
    source.generate(_job(Function(symbolic.Examples(graph, [8])), platform.host_platforms()[0], {}))
    # Or each job's collector would walk, and so copy, all that the parent has made.
    gc.freeze()
