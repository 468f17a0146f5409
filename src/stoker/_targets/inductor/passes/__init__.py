"""Small named passes that put stoker's own kernels into a CPU graph before Inductor sees it."""

from collections.abc import Mapping, Sequence

from stoker._graph.model import Graph, Tensor
from stoker._protocol.options import Value
from stoker._targets.draft import Draft
from stoker._targets.hoist import hoist_weights
from stoker._targets.inductor import kernels
from stoker._targets.inductor.passes import epilogues, lowering, packing


def optimise(
    graph: Graph, hints: Sequence[int], platform: str, options: Mapping[str, Value]
) -> tuple[Graph, Graph | None]:
    """The graph to compile and, under `freeze`, the graph that prepares its further inputs."""
    has_weights = any(isinstance(i, Tensor) and i.role != "argument" for i in graph.inputs)
    if not has_weights and all(node.op != lowering.ATTENTION for node in graph.body.nodes):
        return graph, None
    draft, freeze = Draft(graph, hints), bool(options.get("freeze"))
    if platform in kernels.PANELS:
        any_layout = options.get("layout_optimization", True) and not draft.layout_matters()
        # Where the user lets torch round products to bfloat16, only its own kernels do.
        if graph.switches.get("matmul") != "bf16":
            lowering.lower_matmuls(draft, None if freeze else platform)
        if any_layout and graph.switches.get("conv") != "bf16":
            lowering.lower_convolutions(draft)
        if any_layout:
            lowering.lower_attention(draft)
        if options.get("epilogue_fusion", True):
            epilogues.fuse_epilogues(draft)
        if freeze and not draft.addresses_memory():
            if any_layout:
                packing.merge_projections(draft)
            packing.prepack(draft, kernels.PANELS[platform])
    prepare = hoist_weights(draft) if freeze else None
    return draft.finished(), prepare
