"""`associative_scan` of a linear recurrence, as a state-space model has it, for any length.

torch's own version recurses in Python, and so is traced anew for each.
"""

import operator
from typing import Any

import torch
from torch import fx

_MULTIPLIES, _ADDS = (operator.mul, torch.mul, "mul"), (operator.add, torch.add, "add")


def probe(combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "") -> Any:
    """The operands and the results of one combination, if `linear` could take these arguments."""
    is_pair = type(xs) is tuple and len(xs) == 2 and all(map(torch.is_tensor, xs))
    if not is_pair or reverse is not False or combine_mode != "generic":
        return ()
    a, b = xs
    is_plain = a.is_floating_point() and not (a.requires_grad or b.requires_grad)
    if not (is_plain and (a.shape, a.dtype) == (b.shape, b.dtype) and a.shape[dim] > 0):
        return ()
    left, right = (a.select(dim, 0), b.select(dim, 0)), (a.select(dim, -1), b.select(dim, -1))
    return *left, *right, *combine_fn(left, right)


def is_linear(nodes: list[fx.Node]) -> bool:
    """Whether a probe gave (a1 * a2, a2 * b1 + b2), and did nothing else."""
    if len(nodes) != 6:
        return False
    a1, b1, a2, b2, factor, state = nodes

    def takes(node: Any, kinds: tuple[Any, ...], *operands: fx.Node) -> bool:
        is_kind = isinstance(node, fx.Node) and node.target in kinds and not node.kwargs
        return is_kind and node.args in (operands, operands[::-1])

    carried = next((each for each in state.all_input_nodes if each is not b2), state)
    return (
        takes(factor, _MULTIPLIES, a1, a2)
        and takes(carried, _MULTIPLIES, a2, b1)
        and takes(state, _ADDS, carried, b2)
        and sum(node > b2 for node in state.graph.nodes) == 3
    )


def linear(
    combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = ""
) -> Any:
    a, b = xs
    return a.cumprod(dim), torch.ops.stoker.scan(a.movedim(dim, 0), b.movedim(dim, 0)).movedim(
        0, dim
    )
