"""Small named passes that put stoker's own kernels into a CPU graph before Inductor sees it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from stoker._graph.model import Graph, Tensor
from stoker._protocol.options import Value
from stoker._targets.draft import Draft
from stoker._targets.hoist import hoist_weights
from stoker._targets.inductor import kernels
from stoker._targets.inductor.passes import attention, epilogues, lowering, packing


class Optimised(NamedTuple):
    graph: Graph
    # Under `freeze`, the graph that prepares the further inputs of the first.
    prepare: Graph | None = None
    # The least that the `precision` option has rounded any layer to.
    precision: str = "full"
    # Whether any kernel gets a weight that is not float32.
    has_fewer_bits: bool = False


def optimise(
    graph: Graph, hints: Sequence[int], platform: str, options: Mapping[str, Value]
) -> Optimised:
    has_weights = any(isinstance(i, Tensor) and i.role != "argument" for i in graph.inputs)
    grows = any(isinstance(spec, Tensor) and spec.grows for spec in graph.inputs)
    attends = any(node.op in (attention.ATTENTION, "aten.bmm.default") for node in graph.body.nodes)
    if not (has_weights or grows or attends):
        return Optimised(graph)
    draft, freeze = Draft(graph, hints), bool(options.get("freeze"))
    hoists = freeze and not draft.addresses_memory()
    allowed, reached = str(options.get("precision", "full")), "full"
    any_layout = bool(options.get("layout_optimization", True)) and not draft.layout_matters()
    if grows:
        attention.grow_caches(draft, any_layout)
    if platform in kernels.PANELS:
        # Where the user lets torch round products to bfloat16, only its own kernels do.
        if graph.switches.get("matmul") != "bf16" or allowed != "full":
            lowering.lower_matmuls(draft, platform, measures=not freeze)
        if any_layout and allowed != "full":
            lowering.lift_convolutions(draft)
        if any_layout and (graph.switches.get("conv") != "bf16" or allowed != "full"):
            lowering.lower_convolutions(draft, platform)
        if any_layout:
            attention.lower_attention(draft, platform, has_weights)
        if options.get("epilogue_fusion", True):
            epilogues.fuse_epilogues(draft)
        if hoists:
            if any_layout:
                packing.merge_projections(draft)
            reached = packing.prepack(draft, kernels.PANELS[platform], allowed)
    prepare = hoist_weights(draft) if hoists else None
    weights = (w for call in draft.calls if ":" in call.op for w in call.operands() if w.fixed)
    narrow = any(torch.is_tensor(w.example) and w.example.itemsize < 4 for w in weights)
    return Optimised(draft.finished(), prepare, reached, narrow)
