"""The state of the generator, which a GPU's attention hands from its forward to its backward.

Without dropout it is memory that nobody wrote. Fake tensors put it on the GPU, and the kernels of
some versions on the CPU. It must stay where it is, since the backward reads it through a pointer of
that kind.
"""

from stoker._fx import names
from stoker._graph import model, ops
from stoker._graph.model import Graph, Node, Ref
from stoker._torch import operators

_STATE = ("philox_seed", "philox_offset", "rng_state", "unused")


def state_inputs(graph: Graph) -> set[int]:
    """The inputs that are used as nothing else."""
    state, others = set[int](), set[int]()
    for node in graph.body.nodes:
        given = [names.argument(node, name) for name in _STATE] if _attends(node) else []
        for arg in model.arguments(node):
            if isinstance(arg, Ref) and arg.i < graph.body.inputs:
                (state if arg in given else others).add(arg.i)
    return state - others


def state_outputs(graph: Graph) -> set[int]:
    def source(arg: object) -> Node | None:
        is_made = isinstance(arg, Ref) and arg.i >= graph.body.inputs
        return graph.body.nodes[arg.i - graph.body.inputs] if is_made else None  # type: ignore[attr-defined]

    found = set()
    for place, item in enumerate(map(source, graph.body.outputs)):
        if item and item.op == "operator.getitem" and (call := source(item.args[0])):
            results = operators.results(names.resolve(call.op)) if _attends(call) else []
            if any(at == item.args[1] and name in _STATE for at, name in enumerate(results)):
                found.add(place)
    return found


def _attends(node: Node) -> bool:
    return "attention" in node.op and node.op in ops.tensor_ops()
