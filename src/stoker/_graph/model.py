"""A functional ATen graph as plain data, with no name, path, address or tensor contents."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from stoker._graph.expr import Expr, Sym


class _Data(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, tag_field="t"):
    pass


class Ref(_Data, tag="ref", frozen=True):
    """A value of the enclosing block: its inputs count first, then its nodes."""

    i: int


class Complex(_Data, tag="complex", frozen=True):
    real: float
    imag: float


class Enum(_Data, tag="enum", frozen=True):
    """A dtype, layout, memory format or device type, by name."""

    name: str


class Op(_Data, tag="op", frozen=True):
    """An operator that is passed to another as an argument."""

    name: str


class Tensor(_Data, tag="tensor", frozen=True):
    """A tensor's metadata. In results, a size or stride that depends on data is None."""

    dtype: str
    sizes: tuple[Expr | None, ...]
    strides: tuple[Expr | None, ...]
    device: str = "cpu"
    role: Literal["argument", "weight", "constant"] = "argument"
    # Recorded only for graphs that address storage directly, as as_strided does.
    offset: Expr | None = None
    # Whether the graph only extends this input, which may then come with any strides.
    grows: bool = False


class Int(_Data, tag="int", frozen=True):
    """An int input, whose value is known from the symbols."""

    value: Expr


class Scalar(_Data, tag="scalar", frozen=True):
    """A Python scalar whose value the symbols do not give, or None in an unused place."""

    kind: Literal["float", "bool", "int", "none"]


class Node(_Data, tag="node", frozen=True):
    op: str
    args: tuple[Arg, ...]
    kwargs: dict[str, Arg] = {}
    # What an opaque operator returns, since the server cannot ask it.
    returns: Result = None


class Block(_Data, tag="block", frozen=True):
    inputs: int
    nodes: tuple[Node, ...]
    outputs: tuple[Arg, ...]


_Atom = None | bool | int | float | str | Ref | Complex | Enum | Op | Block
_Leaf = None | Tensor | Int | Scalar
if TYPE_CHECKING:
    Arg = _Atom | tuple["Arg", ...]
    Result = _Leaf | tuple["Result", ...]
else:
    # msgspec takes no recursive alias, and no operator's lists go deeper than this.
    Arg = _Atom | tuple[_Atom | tuple[_Atom | tuple[_Atom, ...], ...], ...]
    Result = _Leaf | tuple[_Leaf | tuple[_Leaf | tuple[_Leaf, ...], ...], ...]
Input = Tensor | Int | Scalar
# The least value of a symbol: 2 for a usual size, 0 if 0 and 1 are not special, None for any int.
Lower = Literal[0, 2] | None


class Graph(_Data, tag="graph", frozen=True):
    version: int
    default_dtype: str
    symbols: tuple[Lower, ...]
    inputs: tuple[Input, ...]
    body: Block
    # The traced layout of each tensor output, which a backward graph relies on.
    outputs: tuple[Tensor | None, ...]
    # Those of torch's global switches that were not at their defaults. See ops.SWITCHES.
    switches: dict[str, str] = {}


def leaves(args: Iterable[Arg]) -> Iterator[Arg]:
    for arg in args:
        if isinstance(arg, tuple):
            yield from leaves(arg)
        else:
            yield arg


def arguments(node: Node) -> Iterator[Arg]:
    return leaves((*node.args, *node.kwargs.values()))


def walk(block: Block) -> Iterator[Node]:
    """Every node, those of branches and loop bodies included."""
    for node in block.nodes:
        yield node
        for arg in arguments(node):
            if isinstance(arg, Block):
                yield from walk(arg)


def cone(block: Block, output: Arg) -> tuple[list[int], Block]:
    """The part of a block that gives one output, and which of the block's inputs it takes."""
    used: set[int] = set()
    unvisited = list(leaves([output]))
    while unvisited:
        arg = unvisited.pop()
        if isinstance(arg, Ref) and arg.i not in used:
            used.add(arg.i)
            if arg.i >= block.inputs:
                unvisited += arguments(block.nodes[arg.i - block.inputs])
    places = {old: new for new, old in enumerate(sorted(used))}

    def moved(arg: Any) -> Any:
        if isinstance(arg, tuple):
            return tuple(map(moved, arg))
        return Ref(places[arg.i]) if isinstance(arg, Ref) else arg

    inputs = [place for place in places if place < block.inputs]
    nodes = [
        Node(node.op, moved(node.args), {k: moved(v) for k, v in node.kwargs.items()}, node.returns)
        for node in (block.nodes[place - block.inputs] for place in list(places)[len(inputs) :])
    ]
    return inputs, Block(len(inputs), tuple(nodes), (moved(output),))


def lasting_places(graph: Graph) -> list[int]:
    """The weights that the graph only reads."""
    written = mutated_inputs(graph)
    specs = ((at, spec) for at, spec in enumerate(graph.inputs) if isinstance(spec, Tensor))
    return [at for at, spec in specs if spec.role != "argument" and at not in written]


def mutated_inputs(graph: Graph) -> frozenset[int]:
    """The graph is functional, so `copy_` onto an input is its only kind of write."""
    return frozenset(
        node.args[0].i
        for node in graph.body.nodes
        if node.op == "aten.copy_.default" and node.args and isinstance(node.args[0], Ref)
    )


def device_of(graph: Graph) -> str:
    """Where the graph runs: "cuda" if it touches a GPU at all."""
    on_gpu = any(isinstance(spec, Tensor) and spec.device == "cuda" for spec in graph.inputs)
    gpu = Enum("cuda")
    return "cuda" if on_gpu or any(gpu in arguments(node) for node in walk(graph.body)) else "cpu"


Source = tuple[int, Literal["value", "size", "stride", "offset"], int]


def symbol_sources(graph: Graph) -> dict[int, Source]:
    """Where each symbol is read from at a call: the input, the property and the dimension."""
    found: dict[int, Source] = {}

    def note(expr: Expr | None, source: Source) -> None:
        if isinstance(expr, Sym):
            found.setdefault(expr.index, source)

    # Ints are the cheapest to read. A stride is the last resort: at size 1 it can be anything.
    for place, spec in enumerate(graph.inputs):
        if isinstance(spec, Int):
            note(spec.value, (place, "value", 0))
    tensors = [(place, spec) for place, spec in enumerate(graph.inputs) if isinstance(spec, Tensor)]
    for place, spec in tensors:
        for dim, size in enumerate(spec.sizes):
            note(size, (place, "size", dim))
    for place, spec in tensors:
        note(spec.offset, (place, "offset", 0))
        for dim, stride in enumerate(spec.strides):
            note(stride, (place, "stride", dim))
    return found
