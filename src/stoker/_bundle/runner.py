"""Calling a bundle with torch tensors. Imports no Dynamo."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from stoker import _places
from stoker._background.tasks import runner
from stoker._bundle import file, storages, trees
from stoker._bundle.manifest import Manifest
from stoker._bundle.rules import Rules
from stoker._errors import BundleError, InputError, UnsupportedError
from stoker._fx import interpret, names
from stoker._graph import model, ops
from stoker._graph.expr import evaluate, evaluate_all
from stoker._graph.model import Graph, Op, Tensor
from stoker._log import warn_once
from stoker._native import overlap
from stoker._native.dispatch import Dispatcher
from stoker._protocol import platform
from stoker._report import ledger
from stoker._settings import Settings


class Runner:
    def __init__(
        self,
        manifest: Manifest,
        graph: Graph,
        code: Mapping[str, memoryview],
        weights: Mapping[str, torch.Tensor],
        settings: Settings,
    ) -> None:
        """`code` holds the file's entries for the graph and the artifacts."""
        self.manifest, self.graph, self.code, self.weights = manifest, graph, code, weights
        self.rules = Rules(manifest, graph)
        _check_operators(manifest.name, graph)
        self._inputs = [name and weights[name] for name in manifest.weights]
        # A copy of one of these in another layout would lose a write or a view.
        self._pinned = {*manifest.mutated, *(alias.input for alias in manifest.aliases)}
        self._uncompiled = interpret.Uncompiled(graph.body)
        self._run = self._dispatch(settings)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        inputs: list[Any] = list(self._inputs)
        trees.bind(self.manifest, args, kwargs, inputs)
        symbols = self.rules.symbols(inputs, torch.Tensor)
        for place in self.rules.paths:
            if isinstance(spec := self.graph.inputs[place], Tensor):
                inputs[place] = self._as_traced(inputs[place], spec, symbols, place)
        self.rules.check_separate(inputs, overlap.may_overlap)
        results = list(self._run(list(inputs)))
        if self.manifest.mutated:
            torch.autograd.graph.increment_version([inputs[at] for at in self.manifest.mutated])
        for alias in self.manifest.aliases:
            base, layout = inputs[alias.input], alias.layout
            if layout is not None:
                offset = base.storage_offset() + evaluate(layout.offset or 0, symbols)
                sizes, strides = (evaluate_all(n, symbols) for n in (layout.sizes, layout.strides))
                base = base.detach().as_strided(sizes, strides, offset)
            results[alias.output] = base
        return trees.build(self.manifest.results, results, PackedSequence._make)

    def sizes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[int, ...]:
        """The values of the symbols for these arguments, which may be on any device."""
        inputs: list[Any] = list(self._inputs)
        trees.bind(self.manifest, args, kwargs, inputs)
        for place in self.rules.paths:
            if torch.is_tensor(given := inputs[place]):
                inputs[place] = torch.empty((), dtype=given.dtype, device="cpu").expand(given.shape)
        return self.rules.symbols(inputs, torch.Tensor)

    @property
    def contents(self) -> file.Contents:
        views, entries = storages.to_views(self.weights.items())
        return file.Contents(self.manifest, views, {**entries, **self.code})

    def _dispatch(self, settings: Settings) -> Any:
        name, off = self.manifest.name, settings.policy == "off"
        if reason := "the policy is off" if off else platform.why_not_here():
            row = ledger.uncompiled(name, reason, settings.strict and not off, failure=not off)

            def counted(inputs: list[Any]) -> Sequence[Any]:
                row.count_eager()
                return self._uncompiled(inputs)

            return counted
        dispatcher = Dispatcher(
            ledger.Label(name, _places.here()),
            self.graph,
            [],
            settings,
            self._uncompiled,
            prepares=True,
        )
        variants, resolver = dispatcher.bind(), dispatcher.resolver
        if settings.freezes:
            variants.offer({place: self._inputs[place] for place in dispatcher.weight_places})
        blob = functools.partial(file.blob, self.code)
        if resolver.take_bundle(self.manifest.variants, blob):
            runner.start()
            return dispatcher
        message = (
            f"the bundle {name} has no native code for this platform, torch and these options;"
            " it runs uncompiled until the local store or a server has some"
        )
        warn_once(message, message)
        return dispatcher

    def _as_traced(self, tensor: Any, spec: Tensor, symbols: tuple[int, ...], place: int) -> Any:
        strides, offset = evaluate_all(spec.strides, symbols), evaluate(spec.offset or 0, symbols)
        pairs = zip(tensor.shape, tensor.stride(), strides)
        fits = not tensor.numel() or all(size == 1 or a == b for size, a, b in pairs)
        if fits and (spec.offset is None or tensor.storage_offset() == offset):
            return tensor
        if place in self._pinned:
            raise InputError(
                f"{self.rules.paths[place]} is written to or returned, so it must have the strides"
                f" {tuple(strides)}{' and no offset' * fits}, not {tensor.stride()}"
            )
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())


def _check_operators(bundle: str, graph: Graph) -> None:
    for node in model.walk(graph.body):
        wrapped = [arg.name for arg in model.arguments(node) if isinstance(arg, Op)]
        for name in (node.op, *wrapped):
            if ops.is_opaque(name) and name not in ops.WRAPPERS:
                try:
                    names.resolve(name)
                except UnsupportedError:
                    raise BundleError(
                        f"{bundle} needs the custom operator {name.replace('.', '::', 1)};"
                        " import the module that registers it first"
                    ) from None
