"""Writes that AOTAutograd turns into a graph with other results than eager's."""

import operator
from typing import Any

import torch
from torch import fx

_aten = torch.ops.aten
REASON = (
    "it writes through a view from `unfold` or `expand`, or to the bytes of bools,"
    " which torch traces wrongly"
)


def found_in(forward: fx.GraphModule) -> bool:
    """AOTAutograd undoes `unfold` by its gradient, which zeroes what no window covers and adds up
    what several do. It undoes `expand` by adding the change to the old value, which rounds."""
    return _writes_bytes_of_bools(forward.graph) or any(
        node.target is _aten.unfold_backward.default or _undoes_expand(node)
        for node in forward.graph.nodes
    )


def _writes_bytes_of_bools(graph: fx.Graph) -> bool:
    """They reach the input by a copy of bools, which makes each true byte 1."""
    from_bytes: set[fx.Node] = set()
    for node in graph.nodes:
        is_bool = getattr(node.meta.get("val"), "dtype", None) == torch.bool
        if is_bool and (node.target is _aten.view.dtype or from_bytes & {*node.all_input_nodes}):
            from_bytes.add(node)
    return any(node.target is _aten.copy_.default for node in from_bytes)


def _undoes_expand(node: fx.Node) -> bool:
    if node.target is not _aten.add.Tensor or len(node.all_input_nodes) != 2:
        return False
    old, change = node.all_input_nodes
    while change.target in (_aten.view.default, _aten.sum.dim_IntList, _aten.sum.default):
        change = change.all_input_nodes[0]
    if change.target is not _aten.sub.Tensor or change.args[1] is not old:
        return False
    expansions = node.graph.find_nodes(op="call_function", target=_aten.expand.default)
    return any(_is_same_view(old, each.args[0]) for each in expansions)


def _is_same_view(one: Any, other: Any) -> bool:
    is_view = getattr(one.target, "is_view", False) or one.target is operator.getitem
    is_alike = is_view and (one.target, one.args[1:]) == (other.target, other.args[1:])
    return one is other or (is_alike and _is_same_view(one.args[0], other.args[0]))
