"""Dynamo's backend in a tracing child. It runs AOTAutograd, and keeps as data the graphs and what
AOTAutograd's wrapper would do around them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from stoker._capture import plans
from stoker._errors import CallerOnlyError
from stoker._fx.encode import addresses_storage, encode
from stoker._graph import caches, codec, constants, model, ops
from stoker._graph.model import Graph
from stoker._native import overlap, sparse
from stoker._native.dispatch import symbol_reader
from stoker._supply.checks import examples
from stoker._torch import aot, modes, symbols
from stoker._torch.dynamo import appends, decoders, frames
from stoker._torch.guards import assumptions
from stoker._torch.guards.reads import Reads
from stoker._tracing.record import Backward, Forward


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
        casts = frames.enters_autocast(module) or any(map(torch.is_autocast_enabled, ops.DEVICES))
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
        if self.forward and (gpu := self.forward.gpu) is not None:
            self.reads.assume(f"gpu_settings({gpu})", what="the GPU and torch's settings for it")
        self.backward = _backward(module, halves[0], halves[1], facts) if halves[1:] else None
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
        plans.check(module, inputs, facts)
        if len(halves) == 1 and aot.gradients().input_views:
            raise CallerOnlyError("its only results with gradients are views of its inputs")
        graph, literals = encode(module, frozenset(facts.weights))
        graph = constants.on_gpu(graph)
        if len(halves) == 1 and not frames.may_read_strides():
            graph = caches.growing(graph)
        self.graph, specs = graph, zip(graph.inputs, paths, inputs)
        self.growing = {path: value for spec, path, value in specs if getattr(spec, "grows", False)}
        written = set(model.mutated_inputs(graph))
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
            weights={place: paths[place] for place in facts.weights},
            foreign=[at for at in facts.weights if not self.owns(paths[at], inputs[at])],
            returned_inputs=facts.returned,
            overlap=(*assumed, signature and signature(inputs)),
            role=caches.role(graph) if len(halves) == 1 else "",
            gpu=next((inputs[at].device.index for at in tensors if inputs[at].is_cuda), None),
        )


def _backward(
    module: fx.GraphModule, forward: fx.GraphModule, backward: fx.GraphModule, facts: aot.Facts
) -> Backward:
    if modes.in_transform():
        raise CallerOnlyError("it computes gradients within a transform of torch.func")
    plan = plans.of_gradients(module, forward, backward, facts)
    plan.sparse = sparse.cut(backward)
    graph, literals = encode(backward)
    given = plans.values(backward)
    sizes = None if symbols.symbols_from_data(given) else symbol_reader(graph)(given)
    return Backward(
        codec.pack(constants.on_gpu(graph)),
        literals,
        sizes and tuple(map(symbols.hint, sizes)),
        plan,
    )
