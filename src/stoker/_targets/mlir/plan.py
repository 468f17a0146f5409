"""How a graph's inputs and outputs relate to its compiled function's, as data. Imports no torch.

The function takes `sizes` as ints, and then dense tensors: the feeds, draws and numbers. It writes
to nothing and returns no view, so the client does both.
"""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from stoker._graph.expr import Expr
from stoker._graph.model import Arg, Node, Tensor

# Takes the sizes and objects with `__dlpack__`, aligned to ALIGNMENT, and gives DLPack capsules.
Executable = Callable[[Sequence[int], Sequence[Any], int], list[Any]]
ALIGNMENT = 64


class Feed(Struct, frozen=True, array_like=True):
    """One of the graph's inputs, with its dimensions in the order in which they lie in memory."""

    place: int
    order: tuple[int, ...] | None = None


class Draw(Struct, frozen=True):
    """A random operator. The client runs it, so that torch's generator gives eager's stream."""

    node: Node
    # What the node's refs stand for: a number, or a tensor of which only the layout matters.
    operands: tuple[Tensor | tuple[Expr], ...]


class Output(Struct, frozen=True, omit_defaults=True):
    """A place among the graph's inputs and then the function's results, or else a value."""

    base: int | None = None
    # A view of the base, with its offset from the base's start. Without one, the base itself.
    layout: Tensor | None = None
    # Dimensions that are padded, each with the place of its true size.
    trims: tuple[tuple[int, int], ...] = ()
    item: bool = False
    value: Expr | None = None
    literal: Arg = None


class Plan(Struct, frozen=True):
    sizes: tuple[Expr, ...]
    feeds: tuple[Feed, ...]
    draws: tuple[Draw, ...]
    # Each a 0-d tensor of this dtype.
    numbers: tuple[tuple[Expr, str], ...]
    # The dtype of each result. With `checked`, the last says whether every check held.
    results: tuple[str, ...]
    checked: bool
    outputs: tuple[Output, ...]
    # Inputs that get new values, each with the place of those.
    writes: tuple[tuple[int, int], ...]
