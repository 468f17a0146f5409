"""A tracer without a GPU takes `torch.tensor(1, device="cuda")` for a copy from the CPU, which
would make each call wait for the GPU."""

from collections import defaultdict

from msgspec.structs import replace

from stoker._graph import model
from stoker._graph.model import Enum, Graph, Node, Ref, Tensor


def on_gpu(graph: Graph) -> Graph:
    """With each constant on the GPU that is only copied there. A dispatcher moves those once."""
    body = graph.body
    users: dict[int, dict[int, Node]] = defaultdict(dict)
    for place, node in enumerate(body.nodes, body.inputs):
        for arg in model.arguments(node):
            if isinstance(arg, Ref):
                users[arg.i][place] = node

    def only_goes_there(value: int) -> bool:
        if not users[value] or Ref(value) in body.outputs:
            return False
        return all(
            only_goes_there(place)
            if node.op == "aten.lift_fresh_copy.default"
            else node.op == "aten._to_copy.default" and node.kwargs.get("device") == Enum("cuda")
            for place, node in users[value].items()
        )

    inputs = (
        replace(spec, device="cuda")
        if isinstance(spec, Tensor) and spec.role == "constant" and only_goes_there(place)
        else spec
        for place, spec in enumerate(graph.inputs)
    )
    return replace(graph, inputs=tuple(inputs))
