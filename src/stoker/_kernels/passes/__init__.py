"""Small named passes that put stoker's own kernels into a CPU graph before Inductor sees it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stoker._graph import caches
from stoker._graph.model import Graph, Tensor
from stoker._kernels.draft import Draft
from stoker._kernels.formats.table import Packing
from stoker._kernels.library import PANELS
from stoker._kernels.passes import (
    attention,
    convolutions,
    epilogues,
    layouts,
    neighbours,
    norms,
    packing,
    padding,
    products,
    resizing,
)
from stoker._kernels.passes.hoist import hoist_weights
from stoker._kernels.passes.products import Timings
from stoker._protocol.options import Value


class Optimised(NamedTuple):
    graph: Graph
    # Under `freeze`, the graph that prepares the further inputs of the first.
    prepare: Graph | None = None
    packings: tuple[Packing, ...] = ()
    # The least that the `precision` option has rounded any layer to.
    precision: str = "full"


def optimise(
    graph: Graph,
    hints: Sequence[int],
    platform: str,
    options: Mapping[str, Value],
    timings: Timings,
) -> Optimised:
    has_weights = any(isinstance(i, Tensor) and i.role != "argument" for i in graph.inputs)
    grows = any(isinstance(spec, Tensor) and spec.grows for spec in graph.inputs)
    attends = any(node.op in (attention.ATTENTION, "aten.bmm.default") for node in graph.body.nodes)
    # The kernels add terms up in another order than torch's, which only a model may show.
    in_model = has_weights or any("_backward" in node.op for node in graph.body.nodes)
    if not (in_model or grows or attends):
        return Optimised(graph)
    draft, freeze = Draft(graph, hints), bool(options.get("freeze"))
    layouts.spell_out_pooled_strides(draft)
    hoists = freeze and not draft.addresses_memory()
    allowed, reached = str(options.get("precision", "full")), "full"
    moves = bool(options.get("layout_optimization", True))
    any_layout = moves and not draft.layout_matters()
    if grows:
        attention.grow_caches(draft, any_layout)
    if platform in PANELS:
        target = products.Target(platform, timings, any_layout)
        # Where the user lets torch round products to bfloat16, only its own kernels do.
        multiplies, convolves = (
            in_model and (graph.switches.get(name) != "bf16" or allowed != "full")
            for name in ("matmul", "conv")
        )
        if any_layout:
            attention.lower_attention(draft, target, has_weights)
        if multiplies:
            products.lower_products(draft, target, measures=not freeze)
            attention.lower_gradients(draft)
        if any_layout and convolves:
            resizing.convolve_before_enlarging(draft)
        if moves and convolves:
            convolutions.lower_convolutions(draft, target)
            layouts.pool_with_channels_last(draft)
        if any_layout:
            resizing.lower_enlargements(draft)
        norms.lower_norms(draft, any_layout)
        if hoists and any_layout:
            packing.merge_projections(draft)
        if options.get("epilogue_fusion", True):
            epilogues.fuse_epilogues(draft, any_layout)
            neighbours.activate_while_padding(draft)
        if any_layout:
            layouts.keep_channels_last(draft)
            padding.skip_padding(draft)
        if hoists:
            reached = packing.prepack(draft, PANELS[platform], allowed)
        if caches.role(graph) == "prompt":
            products.skip_repeated_sequences(draft)
        neighbours.join_around_depthwise(draft)
    prepare, packings = hoist_weights(draft) if hoists else (None, ())
    return Optimised(draft.finished(), prepare, packings, reached)
