"""A Graph as the function that Inductor compiles: decomposed, and with only tensors to return."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from stoker._fx import interpret, names
from stoker._graph import ops
from stoker._graph.model import Arg, Block, Node, Op, Ref, Tensor
from stoker._kernels import ops as kernels
from stoker._kernels.ops.declare import DTYPES
from stoker._targets import sequences, symbolic
from stoker._targets.inductor import sites
from stoker._targets.inductor.faults.apply import corrected
from stoker._targets.inductor.manifest import Manifest, Output
from stoker._torch.symbols import hint, surely


class _Lowering(interpret.Lowering):
    def __init__(self, block: Block, symbols: Sequence[Any]) -> None:
        self.used = _used_results(block)
        self.chain = sites.Chain(symbols)

    def function(self, node: Node) -> Callable[..., Any]:
        if node.op in kernels.FUNCTIONS:
            return kernels.FUNCTIONS[node.op]
        site = functools.partial(self.chain.call, node)
        if ops.is_opaque(node.op) or names.draws(node):
            return site
        if node.op in sequences.REWRITES:
            return sequences.REWRITES[node.op]
        # stoker's kernel for a recurrent layer goes only forwards.
        if node.op == kernels.recurrent.RNN:
            ours = kernels.recurrent.recur
            return lambda x, *rest: (ours if x.dtype in DTYPES else site)(x, *rest)
        if node.op in ops.OWN:
            return site
        if node.op in ops.tensor_ops():
            return corrected(node.op, self.used[id(node)], self.chain.call)
        return super().function(node)

    def literal(self, arg: Arg) -> Any:
        # An operator given as an argument stays a name: the server may not have it.
        return arg if isinstance(arg, Op) else super().literal(arg)

    def subgraph(self, block: Block) -> Callable[..., Any]:
        # A branch is traced apart, and many times, so no token may cross its border.
        def run(*inputs: Any) -> tuple[Any, ...]:
            lowering = _Lowering(block, self.chain.symbols)
            return tuple(interpret.Program(block, lowering)(inputs))

        return run


def _used_results(block: Block) -> dict[int, set[Any]]:
    """The items that are taken from each node's result, by the node's identity."""
    used: dict[int, set[Any]] = {id(node): set() for node in block.nodes}
    for node in (node for node in block.nodes if node.op == "operator.getitem"):
        whole, item = node.args
        if isinstance(whole, Ref) and whole.i >= block.inputs:
            used[id(block.nodes[whole.i - block.inputs])].add(item)
    return used


class Function(torch.nn.Module):
    """Takes `examples.args`. Tracing it fills in what the manifest says of the outputs."""

    def __init__(self, examples: symbolic.Examples, first_site: int = 0) -> None:
        super().__init__()
        self.examples, self.first_site = examples, first_site
        self.outputs: list[Output] = []
        self.fresh: list[bool] = []
        # The native outputs, and for each the first of the inputs and outputs that has its memory.
        self.results: list[Any] = []
        self.owners: list[int | None] = []

    def manifest(self) -> Manifest:
        return Manifest(
            tuple(site for site, _ in sites.table), tuple(self.outputs), tuple(self.fresh)
        )

    def forward(self, *args: Any) -> tuple[Any, ...]:
        graph, symbols = self.examples.graph, args[: len(self.examples.symbols)]
        del sites.table[self.first_site :]
        lowering = _Lowering(graph.body, symbols)
        inputs = self.examples.graph_inputs(args)
        values = interpret.Program(graph.body, lowering)(inputs)

        given = {id(value): place for place, value in enumerate(inputs)}
        native: dict[int, tuple[int, Any, Tensor | None]] = {}
        self.outputs = []
        for arg, value, spec in zip(graph.body.outputs, values, graph.outputs):
            if not isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
                literal = names.to_literal(value) if isinstance(arg, Ref) else arg
                self.outputs.append(Output("literal", literal=literal))
            elif id(value) in given:
                self.outputs.append(Output("input", given[id(value)]))
            else:
                index = native.setdefault(id(value), (len(native), value, spec))[0]
                self.outputs.append(Output("tensor" if torch.is_tensor(value) else "item", index))

        everything = [*inputs, *(value for _, value, _ in native.values())]
        storages = [_storage(value) if torch.is_tensor(value) else None for value in everything]
        sharers, first = Counter(storages), {s: at for at, s in reversed([*enumerate(storages)])}
        self.owners = [None if s is None else first[s] for s in storages[len(inputs) :]]
        self.fresh, results = [], []
        for _, value, spec in native.values():
            fresh = torch.is_tensor(value) and sharers[_storage(value)] == 1
            self.fresh.append(fresh)
            results.append(_as_traced(value, spec, symbols) if fresh and spec else value)
        self.results = results
        self.fresh += [False] * len(lowering.chain.tokens)
        return (*results, *lowering.chain.tokens)


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _as_traced(tensor: torch.Tensor, spec: Tensor, symbols: Sequence[Any]) -> torch.Tensor:
    """A decomposition may change a result's strides, and callers rely on the traced ones."""
    if None in (*spec.sizes, *spec.strides) or 0 in spec.strides:
        return tensor
    strides = [symbolic.size_at(stride, symbols) for stride in spec.strides]
    if all(
        surely(wanted == actual) or surely(size == 1)
        for wanted, actual, size in zip(strides, tensor.stride(), tensor.shape)
    ):
        return tensor
    order = sorted(range(len(strides)), key=lambda dim: -hint(strides[dim]))
    back = [order.index(dim) for dim in range(len(order))]
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(back)
