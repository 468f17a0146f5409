"""Sparse gradients. Native code has no sparse tensors, so a backward graph gives the operands of
the call that makes each one, and torch makes it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from stoker._fx import names
from stoker._graph.model import Ref


class Gradient(NamedTuple):
    op: str
    # The call's arguments and keywords. A ref is the place of one of the graph's outputs.
    arguments: Any
    operands: range

    def made(self, outputs: Sequence[Any]) -> Any:
        """None if it comes only of gradients that did not arrive."""
        if any(outputs[place] is None for place in self.operands):
            return None
        args, kwargs = fx.node.map_aggregate(
            self.arguments, lambda arg: outputs[arg.i] if isinstance(arg, Ref) else arg
        )
        return names.resolve(self.op)(*args, **kwargs)


def cut(backward: fx.GraphModule) -> dict[int, Gradient]:
    """Changes the graph, and gives what has left it, by the places of the outputs."""
    output: Any = backward.graph.output_node()
    results, found = list(output.args[0]), {}

    def returned(operand: fx.Node) -> Any:
        results.append(operand)
        return Ref(len(results) - 1)

    for place, node in enumerate(output.args[0]):
        value = getattr(node, "meta", {}).get("val")
        if isinstance(value, torch.Tensor) and value.is_sparse and len(node.users) == 1:
            first, results[place] = len(results), None
            arguments = fx.map_arg((node.args, node.kwargs), returned)
            found[place] = Gradient(
                names.op_name(node.target), arguments, range(first, len(results))
            )
    gone, output.args = {output.args[0][place] for place in found}, (tuple(results),)
    for node in gone:
        backward.graph.erase_node(node)
    return found
