"""A backward graph for only those gradients that really arrive."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from stoker._graph import model
from stoker._graph.model import Block, Graph, Node, Ref

_OF_SIZES = ("aten.sym_", "aten.new_", "aten.zeros_like.", "aten.ones_like.", "aten.empty_like.")


def without(graph: Graph, gradients: Collection[int], missing: Collection[int]) -> Graph:
    """Both are places of inputs. The values of the `missing` gradients no longer matter.

    Eager never runs the steps that only those reach. Running them on zeros can give NaN, so what
    they give is taken for its layout alone.
    """
    body, nodes = graph.body, list[Node]()
    places = {place: place for place in range(body.inputs)}
    dead = set(missing)
    live = set(gradients) - dead

    def add(node: Node) -> int:
        nodes.append(node)
        return body.inputs + len(nodes) - 1

    def moved(arg: Any, zeroing: bool) -> Any:
        if isinstance(arg, tuple):
            return tuple(moved(item, zeroing) for item in arg)
        if not isinstance(arg, Ref):
            return arg
        new = Ref(places[arg.i])
        return (
            Ref(add(Node("aten.zeros_like.default", (new,)))) if zeroing and arg.i in dead else new
        )

    for place, node in enumerate(body.nodes, body.inputs):
        used = {arg.i for arg in model.arguments(node) if isinstance(arg, Ref)}
        if not node.op.startswith(_OF_SIZES) and (used & live or used & dead):
            (live if used & live else dead).add(place)
        kwargs = {name: moved(arg, place in live) for name, arg in node.kwargs.items()}
        places[place] = add(replace(node, args=moved(node.args, place in live), kwargs=kwargs))
    gone = [isinstance(out, Ref) and out.i in dead for out in body.outputs]
    outputs = [None if is_gone else moved(out, False) for out, is_gone in zip(body.outputs, gone)]
    layouts = tuple(None if is_gone else out for out, is_gone in zip(graph.outputs, gone))
    return replace(graph, body=Block(body.inputs, tuple(nodes), tuple(outputs)), outputs=layouts)
