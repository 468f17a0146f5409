"""Where to cut a deep graph so that most of its pieces are the same. Any cut would be right."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from stoker._graph import codec, model, ops
from stoker._graph.model import Block, Graph, Node, Ref

# Below these, the loops that cannot be fused across a cut are worth more than the time to build.
MIN_NODES, MIN_REPEATS = 32, 8
_CANDIDATES = 4


def cuts(graph: Graph) -> list[range]:
    """The nodes of each piece, in order. Empty if the graph is to be built whole."""
    block = graph.body
    if len(block.nodes) < MIN_NODES * MIN_REPEATS or not _can_be_cut(graph):
        return []
    numbers: dict[bytes, int] = {}
    shapes = (codec.pack(with_refs(node, lambda _: Ref(0))) for node in block.nodes)
    kinds = [numbers.setdefault(shape, len(numbers)) for shape in shapes]
    inner = list(_cuts(kinds, _costs(block), 0, len(kinds)))
    places = sorted({0, *inner, len(kinds)})
    return [range(*ends) for ends in itertools.pairwise(places)] if inner else []


def with_refs(node: Node, new: Any) -> Node:
    """The node with `new(ref)` for each of its refs."""

    def moved(arg: Any) -> Any:
        if isinstance(arg, tuple):
            return tuple(map(moved, arg))
        return new(arg) if isinstance(arg, Ref) else arg

    return Node(node.op, moved(node.args), {name: moved(arg) for name, arg in node.kwargs.items()})


def last_uses(block: Block) -> dict[int, int]:
    """For each value that a node uses, the last such node."""
    uses = ((arg, at) for at, node in enumerate(block.nodes) for arg in model.arguments(node))
    return {arg.i: at for arg, at in uses if isinstance(arg, Ref)}


def _can_be_cut(graph: Graph) -> bool:
    """A write could not be undone if a later piece failed, and a piece knows no storage offsets."""
    return not (
        model.mutated_inputs(graph)
        or any("as_strided" in node.op or "storage_offset" in node.op for node in graph.body.nodes)
        or any(node.returns is not None for node in graph.body.nodes)
        or any(node.op in ops.OWN and node.op != ops.SCAN for node in graph.body.nodes)
        or any(isinstance(a, Block) for node in graph.body.nodes for a in model.arguments(node))
    )


def _costs(block: Block) -> list[int]:
    """How many results would cross a cut before each node. A tuple must not."""
    tuples = {node.args[0] for node in block.nodes if node.op == "operator.getitem"}
    changes = [0] * (len(block.nodes) + 1)
    for value, last in last_uses(block).items():
        if value >= block.inputs:
            cost = len(block.nodes) if Ref(value) in tuples else 1
            changes[value - block.inputs + 1] += cost
            changes[last + 1] -= cost
    return list(itertools.accumulate(changes))


def _cuts(kinds: Sequence[int], costs: Sequence[int], start: int, stop: int) -> Iterator[int]:
    runs = [_longest_run(kinds, start, stop, period) for period in _periods(kinds, start, stop)]
    worthwhile = [run for run in runs if len(run) >= MIN_REPEATS]
    if run := max(worthwhile, key=lambda run: run.stop - run.start - run.step, default=None):
        second = range(run.start + run.step, run.start + 2 * run.step)
        first = min(second, key=costs.__getitem__) - run.step
        yield from _cuts(kinds, costs, start, first)
        yield from (places := range(first, run.stop + 1, run.step))
        yield from _cuts(kinds, costs, places[-1], stop)


def _periods(kinds: Sequence[int], start: int, stop: int) -> list[int]:
    """The commonest distances between equal stretches, each multiplied up to a piece's size."""
    seen: dict[tuple[int, ...], int] = {}
    distances: Counter[int] = Counter()
    for at in range(start, stop - MIN_NODES):
        if (stretch := tuple(kinds[at : at + MIN_NODES])) in seen:
            distances[at - seen[stretch]] += 1
        seen[stretch] = at
    return [-(-MIN_NODES // period) * period for period, _ in distances.most_common(_CANDIDATES)]


def _longest_run(kinds: Sequence[int], start: int, stop: int, period: int) -> range:
    best, begins = range(0), start
    for at in range(start, stop - period):
        if kinds[at] != kinds[at + period]:
            begins = at + 1
        elif at + 1 + period - begins > best.stop - best.start:
            best = range(begins, at + 1 + period, period)
    return best
