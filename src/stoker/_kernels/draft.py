"""A graph in a form that passes can edit. Each value has an example on the meta device."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch

from stoker._fx import interpret, names
from stoker._graph import model, ops
from stoker._graph.expr import Expr, evaluate
from stoker._graph.model import Block, Enum, Graph, Input, Int, Node, Ref, Result, Tensor
from stoker._torch.tensors import storage_number

# The example of a value that depends on data, or that only the client can compute.
UNKNOWN: Any = object()
RESHAPES = ("aten.view.default", "aten._unsafe_view.default")
PERMUTE = "aten.permute.default"
TURNS = (PERMUTE, "aten.transpose.int")
_READS_LAYOUT = ("as_strided", "stride", "storage_offset", "view.dtype", "view_as_")


@dataclass(eq=False)
class Value:
    """An input, whose `op` is empty, or a call. Arguments are values and a Graph's literals."""

    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # At the hinted sizes. Only those of a `fixed` value are the same at every call.
    example: Any
    # Whether it depends on nothing but weights.
    fixed: bool
    returns: Result = None
    # A call that nothing uses is there for its effect.
    kept: bool = field(default=False, kw_only=True)

    def operands(self) -> list["Value"]:
        return values_in((*self.args, *self.kwargs.values()))

    def substitute(self, new: Mapping["Value", "Value"]) -> None:
        self.args, self.kwargs = _substituted((self.args, self.kwargs), new)

    def is_float32(self, rank: int) -> bool:
        return self.is_one_of([torch.float32], rank)

    def is_one_of(self, dtypes: Sequence[torch.dtype], rank: int) -> bool:
        tensor = self.example
        return torch.is_tensor(tensor) and tensor.dtype in dtypes and tensor.dim() == rank

    def storages(self) -> set[int]:
        leaves = interpret.flatten(self.example)
        return {storage_number(leaf) for leaf in leaves if torch.is_tensor(leaf)}

    def is_view(self) -> bool:
        if self.op == "operator.getitem":
            return bool(self.args[0].is_view())
        return any(self.storages() & operand.storages() for operand in self.operands())


def values_in(args: Iterable[Any]) -> list[Value]:
    return [leaf for leaf in interpret.flatten(list(args)) if isinstance(leaf, Value)]


def _mapped(arg: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(arg, dict):
        return {name: _mapped(item, function) for name, item in arg.items()}
    return tuple(_mapped(a, function) for a in arg) if isinstance(arg, tuple) else function(arg)


def _substituted(arg: Any, new: Mapping[Value, Value]) -> Any:
    return _mapped(arg, lambda leaf: new.get(leaf, leaf) if isinstance(leaf, Value) else leaf)


class Draft:
    def __init__(self, graph: Graph, hints: Sequence[int]) -> None:
        self.graph = graph
        self.specs = list(graph.inputs)
        written = model.mutated_inputs(graph)
        self.inputs = [
            Value("", (), {}, _example(spec, hints), _is_weight(spec) and place not in written)
            for place, spec in enumerate(graph.inputs)
        ]
        self.calls: list[Value] = []
        values = list(self.inputs)

        def value_of(arg: Any) -> Any:
            return values[arg.i] if isinstance(arg, Ref) else arg

        for node in graph.body.nodes:
            args, kwargs = _mapped((node.args, node.kwargs), value_of)
            values.append(self._append(node.op, args, kwargs, _on_meta(node.op, args, kwargs)))
            values[-1].returns = node.returns
        self.outputs: tuple[Any, ...] = _mapped(graph.body.outputs, value_of)
        self.uses: Counter[Value] = self._count_uses()
        for call in self.calls:
            call.kept = not self.uses[call] or not _is_pure(call.op)

    def call(self, op: str, *args: Any, **kwargs: Any) -> Value:
        """Add an ATen call, such as "mul.Tensor", at the place that is being rewritten."""
        name = f"aten.{op}" if "." in op else f"aten.{op}.default"
        return self._append(name, args, kwargs, _on_meta(name, args, kwargs))

    def call_as(self, example: Any, op: str, *args: Any, **kwargs: Any) -> Value:
        """Add a call of a target's own operator, which only its compiler knows."""
        return self._append(op, args, kwargs, example)

    def dense(self, value: Value, memory_format: str = "contiguous_format") -> Value:
        return self.call("clone", value, memory_format=Enum(memory_format))

    def cast(self, value: Value, dtype: str) -> Value:
        if value.example.dtype == getattr(torch, dtype):
            return value
        return self.call("_to_copy", value, dtype=Enum(dtype))

    def reshaped(self, value: Value, *sizes: int) -> Value:
        whole = value if value.example.is_contiguous() else self.dense(value)
        return self.call("view", whole, sizes)

    def rewrite(self, rule: Callable[[Value], Value | None]) -> None:
        """Offer each call to the rule, in order, and use what it returns in the call's place."""
        calls, self.calls, replaced = self.calls, [], dict[Value, Value]()
        for call in calls:
            call.substitute(replaced)
            # A kernel cannot run in the prepare graph, and nor can what follows one.
            call.fixed &= all(operand.fixed for operand in call.operands())
            new = None if call.kept else rule(call)
            if new is None:
                self.calls.append(call)
            else:
                replaced[call] = new
                self.uses[new] += self.uses[call]
        self.outputs = _substituted(self.outputs, replaced)
        self.calls = needed(self.calls, [*values_in(self.outputs), *(c for c in calls if c.kept)])
        self.uses = self._count_uses()

    def escaping(self) -> set[int]:
        """The storages that the caller may get to see."""
        # What has no example may be a view of any operand, unless it is one of stoker's own.
        foreign = (call for call in self.calls if ":" not in call.op and call.op not in ops.OWN)
        unknown = (call for call in foreign if call.example is UNKNOWN)
        seen = [*values_in(self.outputs), *(value for c in unknown for value in c.operands())]
        return set().union(*(value.storages() for value in seen))

    def addresses_memory(self) -> bool:
        """Whether some result depends on where elements lie, not only on their values."""
        return any(word in call.op for call in self.calls for word in _READS_LAYOUT)

    def layout_matters(self) -> bool:
        """Whether other strides could show: in random draws, custom operators or shared outputs."""
        given = set().union(*(value.storages() for value in self.inputs))
        owners = Counter(s for value in set(values_in(self.outputs)) for s in value.storages())
        return (
            self.addresses_memory()
            or any(map(_picks_pixels_by_layout, self.calls))
            or any(count > 1 and storage not in given for storage, count in owners.items())
            or any(not _is_pure(call.op) for call in self.calls if ":" not in call.op)
        )

    def finished(self) -> Graph:
        body = block_of(self.inputs, self.calls, self.outputs)
        return msgspec.structs.replace(self.graph, inputs=tuple(self.specs), body=body)

    def _append(
        self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any], example: Any
    ) -> Value:
        call = Value(op, args, kwargs, example, fixed=False)
        known = example is not UNKNOWN and ":" not in op and _is_pure(op)
        call.fixed = known and all(operand.fixed for operand in call.operands())
        self.calls.append(call)
        return call

    def _count_uses(self) -> Counter[Value]:
        used = (operand for call in self.calls for operand in call.operands())
        return Counter([*used, *values_in(self.outputs)])


def needed(calls: Sequence[Value], wanted: Iterable[Value]) -> list[Value]:
    """Those of the calls that the wanted values come from, in order."""
    live = set(wanted)
    for call in reversed(calls):
        if call in live:
            live.update(call.operands())
    return [call for call in calls if call in live]


def block_of(inputs: Sequence[Value], calls: Sequence[Value], outputs: tuple[Any, ...]) -> Block:
    places = {value: place for place, value in enumerate([*inputs, *calls])}

    def ref(arg: Any) -> Any:
        return Ref(places[arg]) if isinstance(arg, Value) else arg

    nodes = [Node(c.op, _mapped(c.args, ref), _mapped(c.kwargs, ref), c.returns) for c in calls]
    return Block(len(inputs), tuple(nodes), _mapped(outputs, ref))


def _picks_pixels_by_layout(call: Value) -> bool:
    """Eager has a kernel for each layout, and they differ in what they make of a fraction."""
    return "upsample_nearest" in call.op and any(type(a) is float and a % 1 for a in call.args)


def _is_pure(op: str) -> bool:
    return op in ops.PYTHON_OPS or (op in ops.tensor_ops() and not names.is_random(op))


def _is_weight(spec: Input) -> bool:
    return (
        isinstance(spec, Tensor)
        and spec.role != "argument"
        and all(type(size) is int for size in (*spec.sizes, *spec.strides))
    )


def _example(spec: Input, hints: Sequence[int]) -> Any:
    def at_hints(sizes: Iterable[Expr | None]) -> Iterator[int]:
        return (evaluate(size or 0, hints) for size in sizes)

    if isinstance(spec, Tensor):
        layout = list(at_hints(spec.sizes)), list(at_hints(spec.strides))
        return torch.empty_strided(*layout, dtype=getattr(torch, spec.dtype), device="meta")
    return evaluate(spec.value, hints) if isinstance(spec, Int) else UNKNOWN


def _on_meta(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def example(arg: Any) -> Any:
        if isinstance(arg, Value):
            return arg.example
        return torch.device("meta") if arg == Enum("cpu") else names.from_literal(arg)

    operands = values_in((*args, *kwargs.values()))
    computes = op in ops.PYTHON_OPS or op in ops.tensor_ops()
    if not computes or any(value.example is UNKNOWN for value in operands):
        return UNKNOWN
    try:
        with torch.device("meta"):
            return names.resolve(op)(*_mapped(args, example), **_mapped(kwargs, example))
    except Exception:
        # It needs data. If the call is simply wrong, the compiler says so.
        return UNKNOWN
