"""Loading and calling an artifact. This half needs no compiler, no Dynamo and no disk."""

import _ctypes
import ctypes
import functools
import itertools
import os
import sys
import weakref
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from stoker._fx import interpret
from stoker._graph import codec, model
from stoker._graph.expr import evaluate
from stoker._graph.model import Graph, Int, Tensor
from stoker._protocol.key import digest
from stoker._targets import Artifact, NativeError, Run
from stoker._targets.inductor import stock
from stoker._targets.inductor.manifest import Manifest, Site, arranger

# The kinds of input, as runtime.cpp numbers them.
_TENSOR, _INT = 1, 2
_SCALARS = {"none": 0, "float": 3, "bool": 4, "int": 5}
_SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_libraries: "weakref.WeakValueDictionary[str, _Library]" = weakref.WeakValueDictionary()
_files = itertools.count(1)


def load(graph: Graph, blobs: Mapping[str, bytes]) -> Artifact:
    manifest = codec.unpack(blobs["manifest"], Manifest, "manifest")
    if "stock library" in blobs:
        return stock.load(graph, manifest, _memory_file(blobs["stock library"])[1])
    name = digest(blobs["library"])
    library = _libraries.get(name) or _libraries.setdefault(name, _Library(blobs["library"]))
    sites = [_site(site) for site in manifest.sites]
    arrange = arranger(manifest)
    rows = list(_rows(graph))

    def run_site(number: int, values: list[Any]) -> list[torch.Tensor]:
        return sites[number](values)

    def for_symbols(symbols: tuple[int, ...]) -> Run:
        cells = [cell if type(cell) is int else evaluate(cell, symbols) for cell in rows]
        outputs = (len(manifest.fresh), *manifest.fresh)
        table = array("q", (len(symbols), *symbols, len(graph.inputs), *cells, *outputs)).tobytes()

        def run(args: list[Any]) -> Sequence[Any] | None:
            results = library.run(args, table, run_site)
            if type(results) is list:
                return results if arrange is None else arrange(args, results)
            if results is None:
                return None
            raise NativeError(results)

        return run

    return for_symbols


class _Library:
    """A loaded artifact, which is unloaded with the last graph that uses it."""

    def __init__(self, data: bytes) -> None:
        descriptor, path = _memory_file(data)
        try:
            library = ctypes.PyDLL(path)
        finally:
            os.close(descriptor)
        entry = library["stoker_entry"]
        entry.argtypes, entry.restype = (ctypes.py_object, ctypes.c_ssize_t), ctypes.py_object
        # Nothing else may keep this function, which cannot even be freed without the library.
        self.run = entry(torch.Tensor, object.__basicsize__)
        self._handle = library._handle

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit a daemon thread may still be inside.
        if not exiting() and hasattr(self, "_handle"):
            del self.run
            _ctypes.dlclose(self._handle)


def _memory_file(data: bytes) -> tuple[int, str]:
    """A descriptor of these bytes that needs no disk, and a path to it. The dynamic loader would
    answer a path used twice with the old code, so each is spelled in a way of its own."""
    descriptor = os.memfd_create("stoker")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)
    spelling = f"{next(_files):b}".replace("0", "/").replace("1", "./")
    return descriptor, f"/proc/self/fd/{spelling}{descriptor}"


def _rows(graph: Graph) -> Iterator[Any]:
    """What runtime.cpp checks each input against."""
    written = model.mutated_inputs(graph)
    for place, spec in enumerate(graph.inputs):
        if isinstance(spec, Tensor):
            offset = -1 if spec.offset is None else spec.offset
            yield from (_TENSOR, _dtype_number(spec.dtype), int(place in written), offset)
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
