"""Finding the keys and values that a decoder carries from one call to the next."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from stoker._graph import model
from stoker._graph.expr import Apply, Expr
from stoker._graph.model import Graph, Node, Ref, Tensor

_CAT, _SLICE = "aten.cat.default", "aten.slice.Tensor"
_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
_ATTENDS = ("aten.bmm.default", *(f"aten._scaled_dot_product_{each}.default" for each in _KERNELS))
# What lies between a cache and attention: views, and the copies that repeat a head.
_CARRIES = frozenset(
    f"aten.{name}"
    for name in (
        *("slice.Tensor", "transpose.int", "permute.default", "unsqueeze.default"),
        *("expand.default", "clone.default", "view.default", "_unsafe_view.default"),
        *("_to_copy.default", "alias.default"),
    )
)


class _Flow:
    def __init__(self, graph: Graph) -> None:
        self.first, self.nodes = graph.body.inputs, graph.body.nodes
        self.returned = {arg.i for arg in graph.body.outputs if isinstance(arg, Ref)}
        self.users: dict[int, list[int]] = defaultdict(list)
        for place, node in enumerate(self.nodes, self.first):
            for arg in model.arguments(node):
                if isinstance(arg, Ref):
                    self.users[arg.i].append(place)

    def node(self, value: int) -> Node:
        return self.nodes[value - self.first]

    def reached(self, value: int, through: Any) -> Iterator[int]:
        yield value
        for user in self.users[value]:
            if self.node(user).op in through:
                yield from self.reached(user, through)

    def is_attended(self, value: int) -> bool:
        """Whether it becomes attention's keys or values, or the right side of a batched product."""
        return any(
            (node := self.node(user)).op in _ATTENDS and Ref(each) in node.args[1:3]
            for each in self.reached(value, _CARRIES)
            for user in self.users[each]
        )


def kept_keys(graph: Graph) -> list[Node]:
    """The calls whose results it attends to, and then gives back or writes to an input."""
    flow = _Flow(graph)
    written = (node.args[1] for node in flow.nodes if node.op == "aten.copy_.default")
    found = set[int]()
    for value in (*flow.returned, *(arg.i for arg in written if isinstance(arg, Ref))):
        while value >= flow.first and (node := flow.node(value)).op == _SLICE:
            value = getattr(node.args[0], "i", 0)
        if value >= flow.first and flow.is_attended(value):
            found.add(value)
    return [flow.node(value) for value in sorted(found)]


def role(graph: Graph) -> str:
    """Whether it is a decoder's "prompt" or its "step", which adds to a cache. Otherwise ""."""
    keys = kept_keys(graph)
    return "" if len(keys) < 2 else "step" if axis(graph, keys) else "prompt"


def started(graph: Graph) -> list[int]:
    """The places of the outputs that are a prompt's new caches."""
    flow, outputs = _Flow(graph), enumerate(zip(graph.body.outputs, graph.outputs))
    # A graph with gradients also returns keys, and its inputs with them.
    if min(flow.returned, default=0) < flow.first or role(graph) != "prompt":
        return []
    tensors = ((at, arg.i) for at, (arg, spec) in outputs if spec and isinstance(arg, Ref))
    return [at for at, value in tensors if flow.is_attended(value)]


def axis(graph: Graph, keys: list[Node]) -> tuple[int, int] | None:
    """The rank of the inputs that these calls add to, and their dimension of positions."""
    for node in keys:
        if node.op in (_CAT, "aten.index_copy.default") and len(node.args) > 1:
            start, dim = next(model.arguments(node)), node.args[1]
            if isinstance(start, Ref) and start.i < len(graph.inputs) and type(dim) is int:
                rank = len(getattr(graph.inputs[start.i], "sizes", ()))
                return (rank, dim % rank) if rank > 2 else None
    return None


def growing(graph: Graph) -> Graph:
    """The graph with `grows` on each input that it only extends, attends to and gives back.

    The longer tensor's layout is then the compiler's to choose.
    """
    flow, inputs, free = _Flow(graph), list(graph.inputs), set[int]()
    for place, spec in enumerate(graph.inputs):
        users = [user for user in flow.users[place] if ".sym_size." not in flow.node(user).op]
        if not _may_grow(spec) or place in flow.returned or len(users) != 1:
            continue
        assert isinstance(spec, Tensor)
        dim = _extended_dim(flow.node(users[0]), place, len(spec.sizes))
        kept = flow.returned.intersection(flow.reached(users[0], [_SLICE]))
        views = flow.returned.intersection(flow.reached(users[0], _CARRIES))
        if dim is None or type(spec.sizes[dim]) is int or len(views) != 1 or not kept:
            continue
        [result] = (out for arg, out in zip(graph.body.outputs, graph.outputs) if arg == Ref(*kept))
        if result and result.dtype == spec.dtype and flow.is_attended(users[0]):
            inputs[place] = replace(spec, strides=_contiguous(spec), grows=True)
            free |= kept
    pairs = zip(graph.body.outputs, graph.outputs)
    outputs = (None if isinstance(arg, Ref) and arg.i in free else out for arg, out in pairs)
    return replace(graph, inputs=tuple(inputs), outputs=tuple(outputs))


def _may_grow(spec: object) -> bool:
    return (
        isinstance(spec, Tensor)
        and (spec.role, spec.device, spec.offset) == ("argument", "cpu", None)
        and spec.dtype in ("float32", "bfloat16")
        and len(spec.sizes) > 2
    )


def _extended_dim(node: Node, place: int, rank: int) -> int | None:
    parts, dim = (*node.args, 0)[:2]
    if node.op != _CAT or node.kwargs or type(dim) is not int or not isinstance(parts, tuple):
        return None
    extends = len(parts) == 2 and parts[0] == Ref(place) and dim % rank != rank - 1
    return dim % rank if extends else None


def _contiguous(spec: Tensor) -> tuple[Expr, ...]:
    strides: list[Any] = [1]
    for size in reversed(spec.sizes[1:]):
        known = type(size) is type(strides[0]) is int
        strides.insert(0, size * strides[0] if known else Apply("mul", (size, strides[0])))  # type: ignore[arg-type]
    return tuple(strides)
