"""Loading and calling an artifact. This half needs no compiler, no Dynamo and no disk."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch

from stoker._fx import attention, interpret
from stoker._graph import codec, model
from stoker._graph.expr import Sym, evaluate
from stoker._graph.model import Graph, Int, Tensor
from stoker._targets import Artifact, NativeError, Run
from stoker._targets.inductor import libraries
from stoker._targets.inductor.manifest import Manifest, Site, arranger

# The kinds of input and the flags of a tensor, as runtime.cpp numbers them.
_TENSOR, _INT, _UNREAD = 1, 2, 6
_WRITTEN, _ON_DEVICE, _GROWS, _ANYWHERE = 1, 2, 4, 8
_SCALARS = {"none": 0, "float": 3, "bool": 4, "int": 5}
_SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def load(graph: Graph, blobs: Mapping[str, bytes], replays: bool) -> Artifact:
    manifest = codec.unpack(blobs["manifest"], Manifest, "manifest")
    if "helpers" in blobs:
        libraries.Helpers.load(blobs["helpers"])
    library: Any = libraries.runtime(blobs["library"])
    if "model" in blobs:
        from stoker._targets.inductor import cuda

        library = cuda.Launcher(library, graph, manifest, blobs["model"], replays)
    sites = [_site(site) for site in manifest.sites]
    arrange = arranger(manifest)
    outputs = (len(manifest.fresh), *manifest.fresh)
    given = (len(graph.symbols), *map(Sym, range(len(graph.symbols))), len(graph.inputs))
    rows = _rows(graph, {*manifest.unread}, launched="model" in blobs)
    table_for = _table_maker([*given, *rows, *outputs])

    def run_site(number: int, values: list[Any]) -> list[torch.Tensor]:
        return sites[number](values)

    def for_symbols(symbols: tuple[int, ...]) -> Run:
        table = table_for(symbols)

        def run(args: list[Any]) -> Sequence[Any] | None:
            results = library.run(args, table, run_site)
            if type(results) is list:
                results = results if arrange is None else arrange(args, results)
                for place in manifest.started:
                    libraries.Helpers.note_repeats(results[place])
                return results
            if results is None:
                return None
            raise NativeError(results)

        return run

    if manifest.started:
        weakref.finalize(library, libraries.Helpers.drop_spares)
    return for_symbols


def _table_maker(cells: list[Any]) -> Callable[[tuple[int, ...]], bytes]:
    """Each decode step comes with new sizes, so only what depends on them is worked out anew."""
    varying = [place for place, cell in enumerate(cells) if not isinstance(cell, int)]
    numbers = {cell: at for at, cell in enumerate(dict.fromkeys(cells[p] for p in varying))}
    places, sources = numpy.array([varying, [numbers[cells[place]] for place in varying]], int)
    fixed = numpy.array([cell if isinstance(cell, int) else 0 for cell in cells], numpy.int64)

    def table_for(symbols: tuple[int, ...]) -> bytes:
        table = fixed.copy()
        table[places] = numpy.array([evaluate(cell, symbols) for cell in numbers], int)[sources]
        return table.tobytes()

    return table_for


def _rows(graph: Graph, unread: set[int], launched: bool) -> Iterator[Any]:
    """What runtime.cpp checks each input against."""
    written, device = model.mutated_inputs(graph), model.device_of(graph) if launched else None
    anywhere = attention.state_inputs(graph) if launched else ()
    for place, spec in enumerate(graph.inputs):
        if place in unread:
            yield _UNREAD
        elif isinstance(spec, Tensor):
            offset = -1 if spec.offset is None else spec.offset
            flags = _WRITTEN * (place in written) | _ON_DEVICE * (spec.device == device)
            flags |= _ANYWHERE * (place in anywhere)
            yield from (_TENSOR, _dtype_number(spec.dtype), flags | _GROWS * spec.grows, offset)
            yield from (len(spec.sizes), *spec.sizes, *spec.strides)
        elif isinstance(spec, Int):
            yield from (_INT, spec.value)
        else:
            yield _SCALARS[spec.kind]


@functools.cache
def _dtype_number(name: str) -> int:
    torch_cpu = ctypes.CDLL("libtorch_cpu.so")
    return int(getattr(torch_cpu, f"aoti_torch_dtype_{name}")())


def _site(site: Site) -> Callable[[list[Any]], list[torch.Tensor]]:
    codec.check_op(site.node.op)
    step = interpret.step(site.node)
    declared = interpret.flatten(site.node.returns) if site.node.returns is not None else None

    def run(values: list[Any]) -> list[torch.Tensor]:
        leaves = interpret.flatten(step(values))
        results = [torch.empty(0)] if site.token else []
        for pick in site.picks:
            leaf = leaves[pick]
            if type(leaf) in _SCALAR_DTYPES:
                leaf = torch.tensor(leaf, dtype=_SCALAR_DTYPES[type(leaf)])
            elif declared is not None and not _is_as_declared(leaf, declared[pick]):
                raise NativeError(f"{site.node.op} gave another type than its fake kernel declared")
            results.append(torch.empty(0) if leaf is None else leaf)
        return results

    return run


def _is_as_declared(leaf: object, spec: Tensor) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.dtype == getattr(torch, spec.dtype)
