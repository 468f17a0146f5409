"""Calling an IREE bundle with numpy arrays, where torch is not installed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy
from numpy.lib.stride_tricks import as_strided

from stoker import _cgroups, _targets
from stoker._bundle import file, trees
from stoker._bundle.rules import Rules
from stoker._errors import BundleError, InputError
from stoker._graph import codec
from stoker._graph.expr import evaluate
from stoker._graph.model import Graph, Tensor
from stoker._protocol import key, messages, platform, signing
from stoker._targets.mlir.plan import ALIGNMENT, Output, Plan


class ArrayRunner:
    def __init__(self, contents: file.Contents, graph: Graph, public_keys: Sequence[str]) -> None:
        self.contents, self.manifest = contents, contents.manifest
        self.rules = Rules(self.manifest, graph)
        name = self.manifest.name
        if self.manifest.target != "iree":
            raise BundleError(f"{name} needs torch; only a bundle for the target iree does not")
        if reason := _targets.missing("iree"):
            raise BundleError(reason)
        from stoker._targets.iree import load

        self.weights = {name: self._weight(name) for name in contents.views}
        self._threads = _cgroups.cores()
        self._programs, own = {}, key.digest(codec.pack(graph))
        for variant in self.manifest.variants:
            if (
                variant.platform in platform.host_platforms()
                and variant.parts.codegen in key.LOADS_WITHOUT_TORCH
                and variant.parts.graph == own
            ):
                blobs = variant.read(lambda digest: file.blob(contents.entries, digest))
                signing.check(variant, blobs, public_keys)
                plan = codec.unpack(blobs["plan"], Plan, "plan")
                if plan.draws:
                    raise BundleError(f"{name} draws random numbers, for which it needs torch")
                self._programs[id(variant)] = (plan, load.executable(blobs, self._threads))
        self._variants = [each for each in self.manifest.variants if id(each) in self._programs]
        if not self._variants:
            raise BundleError(
                f"{name} has no native code for this host, and needs torch to get some"
            )

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        inputs: list[Any] = [name and self.weights[name] for name in self.manifest.weights]
        trees.bind(self.manifest, args, kwargs, inputs)
        symbols = self.rules.symbols(inputs, numpy.ndarray)
        self.rules.check_separate(inputs, numpy.may_share_memory)
        found = messages.matching(self._variants, platform.host_platforms(), symbols)
        if not found:
            raise InputError(f"{self.manifest.name} has no native code for these sizes")
        plan, execute = self._programs[id(found[0])]
        given = [
            _dense(
                numpy.transpose(
                    inputs[feed.place], feed.order or range(numpy.ndim(inputs[feed.place]))
                )
            )
            for feed in plan.feeds
        ]
        given += [
            _dense(numpy.array(evaluate(expr, symbols), dtype)) for expr, dtype in plan.numbers
        ]
        capsules = execute([evaluate(size, symbols) for size in plan.sizes], given, self._threads)
        # Copies, since numpy takes what comes this way as read-only.
        results = [
            numpy.from_dlpack(_Capsule(c)).view(t).copy() for c, t in zip(capsules, plan.results)
        ]
        if plan.checked and not results[-1]:
            raise InputError("an index or a length among the inputs is out of range")
        values = inputs + results
        for place, source in plan.writes:
            inputs[place][...] = values[source]
        outputs = [self._output(output, values, symbols) for output in plan.outputs]
        for alias in self.manifest.aliases:
            outputs[alias.output] = self._output(Output(alias.input, alias.layout), values, symbols)
        return trees.build(self.manifest.results, outputs, tuple)

    def _weight(self, name: str) -> Any:
        view = self.contents.views[name]
        try:
            size, data = numpy.dtype(view.dtype).itemsize, self.contents.entries[view.entry]
        except TypeError:
            raise BundleError(f"numpy has no {view.dtype}, so {name} needs torch") from None
        strides = [stride * size for stride in view.strides]
        return numpy.ndarray(
            view.sizes, view.dtype, data, view.offset * size * (0 not in view.sizes), strides
        )

    def _output(self, output: Output, values: list[Any], symbols: tuple[int, ...]) -> Any:
        if output.base is None:
            return output.literal if output.value is None else evaluate(output.value, symbols)
        array, layout = values[output.base], output.layout
        if layout is None:
            return array.item() if output.item else array
        if output.base in self.rules.paths:
            self._check_as_traced(array, output.base, symbols)
        # Every element of the base's memory, from its first on.
        span = (
            1 + sum((n - 1) * step for n, step in zip(array.shape, array.strides)) // array.itemsize
        )
        flat = as_strided(array, [span * bool(array.size)], [array.itemsize])
        sizes, strides = _at(layout, symbols, array.itemsize)
        for dim, count in output.trims:
            sizes[dim] = int(values[count])
        return as_strided(flat[evaluate(layout.offset or 0, symbols) :], sizes, strides)

    def _check_as_traced(self, array: Any, place: int, symbols: tuple[int, ...]) -> None:
        spec: Any = self.rules.graph.inputs[place]
        sizes, strides = _at(spec, symbols, array.itemsize)
        if any(size > 1 and a != b for size, a, b in zip(sizes, strides, array.strides)):
            raise InputError(
                f"{self.rules.paths[place]} is returned, so it must have the strides {strides}"
            )


def _at(layout: Tensor, symbols: tuple[int, ...], itemsize: int) -> tuple[list[int], list[int]]:
    sizes, strides = (
        [evaluate(n or 0, symbols) for n in part] for part in (layout.sizes, layout.strides)
    )
    return sizes, [stride * itemsize for stride in strides]


def _dense(array: Any) -> Any:
    if array.flags.c_contiguous and array.flags.writeable and not array.ctypes.data % ALIGNMENT:
        return array
    room = numpy.empty(array.nbytes + ALIGNMENT, numpy.uint8)
    copy: Any = numpy.ndarray(array.shape, array.dtype, room, -room.ctypes.data % ALIGNMENT)
    copy[...] = array
    return copy


class _Capsule:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule
