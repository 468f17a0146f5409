"""Dynamo's backend in a tracing child. It runs AOTAutograd, and keeps as data the graphs and what
AOTAutograd's wrapper would do around them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from stoker._errors import CallerOnlyError, UnsupportedError
from stoker._fx.encode import addresses_storage, encode
from stoker._graph import caches, codec, model
from stoker._graph.model import Graph
from stoker._native import overlap
from stoker._native.dispatch import symbol_reader
from stoker._supply.checks import examples
from stoker._torch import aot, modes, symbols
from stoker._torch.dynamo import appends, decoders, frames
from stoker._torch.guards import assumptions
from stoker._torch.guards.reads import Reads
from stoker._tracing.record import Backward, Forward

_LAZY_VIEWS = ("aten._conj.default", "aten._neg_view.default")


class Backend:
    __name__ = "stoker"

    def __init__(self, reads: Reads, axis: decoders.Axis, owns: Callable[[str, Any], bool]) -> None:
        """`axis` is that of the caches, if the call is known to be a decoder's. `owns` takes an
        input's path and value, and says whether the user's options reach it."""
        self.reads, self.axis, self.owns = reads, axis, owns
        # The ids of the lists that the call changes.
        self.lists: set[int] = set()
        self.graph: Graph | None = None
        # The inputs that grow, by their paths.
        self.growing: dict[str, torch.Tensor] = {}
        self.example: list[Any] | None = None
        self.forward: Forward | None = None
        self.backward: Backward | None = None
        self.conditions: list[str] = []

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        casts = frames.enters_autocast(module) or torch.is_autocast_enabled("cpu")
        assumptions.refuse_unguarded_code(module, casts)
        assumptions.assume_unpatched(module, self.reads)
        self.reads.assume("precisions()", what="torch's global settings")
        self.reads.note_output("".join(getattr(part, "code", "") for part in module.modules()))
        if frames.enters_autocast(module):
            self.conditions = [
                f"torch.get_autocast_dtype({device!r}) == {torch.get_autocast_dtype(device)}"
                for device in ("cpu", "cuda")
            ]
        paths, self.lists = frames.input_paths(module), appends.changed_lists()
        decoders.share_lengths(frames.traced_inputs(module), self.axis)
        halves: list[fx.GraphModule] = []

        def keep(graph: fx.GraphModule, _: object) -> Any:
            halves.append(graph)
            return module.forward

        with aot.both_halves_at_once():
            aot.run(module, inputs, keep)
        facts = aot.facts()
        assert facts is not None
        self._keep_forward(halves, inputs, paths, facts)
        self.backward = _backward(halves[0], halves[1], facts) if len(halves) > 1 else None
        return module.forward

    def _keep_forward(
        self,
        halves: list[fx.GraphModule],
        inputs: Sequence[Any],
        paths: list[str],
        facts: aot.Facts,
    ) -> None:
        module = halves[0]
        tensors = [place for place, value in enumerate(inputs) if isinstance(value, torch.Tensor)]
        if not all(overlap.is_plain(inputs[place]) for place in tensors):
            raise CallerOnlyError("it takes tensor subclasses")
        weights = [
            at for at in facts.weights if at < len(inputs) and self.owns(paths[at], inputs[at])
        ]
        graph, literals = encode(module, frozenset(weights))
        if len(halves) == 1 and not frames.may_read_strides():
            graph = caches.growing(graph)
        self.graph, specs = graph, zip(graph.inputs, paths, inputs)
        self.growing = {path: value for spec, path, value in specs if getattr(spec, "grows", False)}
        written = set(model.mutated_inputs(graph))
        views = set(facts.views.values())
        lazy_bits = any(node.op in _LAZY_VIEWS for node in graph.body.nodes)
        _refuse(
            (aot.is_mistraced(module), aot.MISTRACED.removeprefix("it ")),
            (facts.has_effects, "has operators with side effects"),
            (len(graph.inputs) - len(literals) != len(inputs), "writes to inputs that overlap"),
            (facts.reshapes_inputs, "changes an input's shape or gradient"),
            (facts.changes_grad_mode, "changes the grad mode"),
            (
                views & written or (views and lazy_bits),
                "returns a view of an input that it changes",
            ),
            (facts.returns_subclasses, "returns tensor subclasses"),
        )
        assumed = (tensors, written, any(map(addresses_storage, halves)))
        signature = overlap.signature_reader(*assumed)
        values = [symbols.hint(v) if isinstance(v, torch.SymInt) else v for v in inputs]
        if examples.runs_unnoticed(graph):
            with modes.for_real():
                self.example = examples.detached(graph, [*values, *literals])
        self.forward = Forward(
            graph=codec.pack(graph),
            literals=literals,
            symbols=symbol_reader(graph)(values),
            weights={place: paths[place] for place in weights},
            returned_inputs=facts.returned,
            overlap=(*assumed, signature and signature(inputs)),
            role=caches.role(graph) if len(halves) == 1 else "",
        )


def _backward(forward: fx.GraphModule, module: fx.GraphModule, facts: aot.Facts) -> Backward:
    found = aot.gradients()
    graph, literals = encode(module)
    places = module.graph.find_nodes(op="placeholder")
    given = dict(zip(places[len(places) - len(found.results) :], found.results))
    results = [node and _value(node) for node in _outputs(forward)]
    values = [_value(node) for node in places]
    inputs = [_value(node) for node in forward.graph.find_nodes(op="placeholder")]
    viewed = [(results[view], results[base]) for view, base in found.views.items()]
    viewed += [(results[view], inputs[base]) for view, base in facts.views.items()]
    if modes.in_transform():
        raise CallerOnlyError("it computes gradients within a transform of torch.func")
    _refuse(
        (model.mutated_inputs(graph), "writes to a tensor in its backward pass"),
        (symbols.symbols_from_data(values), "has gradients whose sizes depend on data"),
        (
            found.unusual or len(places) != len(results) - found.first_saved + len(given),
            "returns a view of an input that has gradients, or saves more than tensors",
        ),
        (
            any(
                view.dtype != base.dtype or view.is_conj() or view.is_neg() for view, base in viewed
            ),
            "has gradients, and returns a view that reads its memory in another way",
        ),
    )
    sources: dict[fx.Node | None, set[int]] = {None: set()}
    for node in module.graph.nodes:
        own = {given[node]} if node in given else set()
        sources[node] = own.union(*(sources[other] for other in node.all_input_nodes))
    gradients = _outputs(module)
    return Backward(
        graph=codec.pack(graph),
        literals=literals,
        symbols=tuple(map(symbols.hint, symbol_reader(graph)(values))),
        outputs=facts.outputs,
        first_saved=found.first_saved,
        numbers=found.numbers,
        results={place: _memory_order(_value(node)) for node, place in given.items()},
        inputs={place: sources[gradients[place]] for place in found.inputs},
        result_views=found.views,
        input_views=facts.views,
        detached=found.detached,
    )


def _outputs(module: fx.GraphModule) -> list[Any]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def _memory_order(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: -symbols.hint(tensor.stride(dim)))


def _refuse(*refusals: tuple[object, str]) -> None:
    for refused, reason in refusals:
        if refused:
            raise UnsupportedError(f"it {reason}")
