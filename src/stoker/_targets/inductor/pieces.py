"""Building a deep graph in pieces, each distinct one once, with C++ that runs them in order.

A piece is a graph of its own, with its own symbols. The layouts of what it takes are known from the
pieces before it, so the whole graph is never traced.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from msgspec.structs import replace

from stoker._errors import UnsupportedError
from stoker._fx.sizes import from_sympy
from stoker._graph import codec, expr, model
from stoker._graph.expr import Apply, Expr, Sym
from stoker._graph.model import Block, Graph, Input, Int, Ref, Scalar, Tensor
from stoker._targets import repeats, symbolic
from stoker._targets.inductor import sites
from stoker._targets.inductor.manifest import Manifest, Output
from stoker._targets.inductor.retrace import Function
from stoker._torch import symbols
from stoker._torch.inductor import source


@dataclass(frozen=True)
class _Piece:
    name: str
    guards: tuple[Expr, ...]
    outputs: list[Output]
    # For each native output: its layout or value, and the first input or output with its memory.
    specs: list[Input]
    owners: list[int | None]
    # With the tokens of its sites.
    count: int


@dataclass(frozen=True)
class _Value:
    spec: Input
    # Where the graph's output would come from. The index of a native one is its slot.
    output: Output
    slot: int | None = None
    memory: int | None = None


class Pieces:
    def __init__(
        self, graph: Graph, hints: Sequence[int], lower: Callable[[Function, str], source.Part]
    ) -> None:
        self.graph, self.hints, self._lower = graph, hints, lower
        self._built: dict[bytes, _Piece] = {}
        self._code: list[str] = []
        self._guards: dict[Expr, None] = {}
        # Each step's piece, and the slots that it reads and fills. The symbols have the first.
        self._steps: list[tuple[str, list[int], list[int]]] = []
        self._slots = itertools.count(len(graph.symbols))
        self._values: dict[int, _Value] = {}
        for place, spec in enumerate(graph.inputs):
            slot = next(self._slots) if _is_passed(spec) else None
            self._values[place] = _Value(spec, Output("input", place), slot, slot)
        self._given = len(graph.symbols) + sum(map(_is_passed, graph.inputs))

    def guards(self) -> tuple[Expr, ...]:
        return tuple(self._guards)

    def build(self, cuts: list[range]) -> tuple[str, Manifest]:
        """Raises UnsupportedError where the graph has to be built whole after all."""
        body = self.graph.body
        last = repeats.last_uses(body)
        pairs = zip(body.outputs, self.graph.outputs)
        wanted = {arg.i: spec for arg, spec in pairs if isinstance(arg, Ref)}
        sites.table.clear()
        for cut in cuts:
            made = (body.inputs + at for at in cut)
            needed = [i for i in made if i in wanted or last.get(i, 0) >= cut.stop]
            self._step(cut, {i: wanted.get(i) for i in needed})
        if not expr.hold(self.guards(), self.hints):
            raise UnsupportedError("a piece's guards do not hold at each of its places")
        print(f"Built {len(cuts)} pieces, of which {len(self._built)} are distinct")
        results, manifest = self._results()
        return source.joined(self._code, self._given, self._steps, results), manifest

    def _step(self, cut: range, outputs: dict[int, Tensor | None]) -> None:
        body = self.graph.body
        nodes, own = body.nodes[cut.start : cut.stop], [body.inputs + at for at in cut]
        refs = (arg.i for node in nodes for arg in model.arguments(node) if isinstance(arg, Ref))
        taken = list(dict.fromkeys(i for i in refs if i < own[0]))
        places = {old: Ref(new) for new, old in enumerate([*taken, *own])}
        inputs = [self._values[i] for i in taken]
        used: dict[int, int] = {}

        def local(index: int) -> int:
            return used.setdefault(index, len(used))

        graph = replace(
            self.graph,
            inputs=tuple(_renamed(value.spec, local) for value in inputs),
            outputs=tuple(_renamed(spec, local) for spec in outputs.values()),
            symbols=tuple(self.graph.symbols[index] for index in used),
            body=Block(
                len(taken),
                tuple(repeats.with_refs(node, lambda ref: places[ref.i]) for node in nodes),
                tuple(places[i] for i in outputs),
            ),
        )
        if (key := codec.pack(graph)) not in self._built:
            self._built[key] = self._compile(graph, [self.hints[index] for index in used])
        piece, outer = self._built[key], list(used).__getitem__
        self._guards |= dict.fromkeys(_renamed(guard, outer) for guard in piece.guards)
        filled = list(itertools.islice(self._slots, piece.count))
        read = [
            *used,
            *(value.slot for value in inputs if value.slot is not None and _is_passed(value.spec)),
        ]
        self._steps.append((piece.name, read, filled))
        memories = [*(value.memory for value in inputs), *filled]
        for i, (kind, index, literal) in zip(outputs, map(_fields, piece.outputs)):
            if kind == "input":
                self._values[i] = inputs[index]
            elif kind != "literal":
                owner, spec = piece.owners[index], _renamed(piece.specs[index], outer)
                memory = None if owner is None else memories[owner]
                self._values[i] = _Value(spec, Output(kind, filled[index]), filled[index], memory)
            elif type(literal) is int:
                self._values[i] = _Value(Int(literal), Output("literal", literal=literal))
            else:
                raise UnsupportedError("a value that is no tensor or size crosses a cut")

    def _compile(self, graph: Graph, hints: list[int]) -> _Piece:
        examples, name = symbolic.Examples(graph, hints), f"piece{len(self._built)}"
        function = Function(examples, first_site=len(sites.table))
        with examples.oblivious():
            part = self._lower(function, name)
        specs = [_spec(result, examples) for result in function.results]
        for spec, strides in zip(specs, part.strides):
            if isinstance(spec, Tensor) and not _lies(spec, [_expr(s, examples) for s in strides]):
                raise UnsupportedError("a result would cross a cut in another layout than traced")
        self._code.append(part.code)
        count = len(function.fresh)
        return _Piece(name, examples.guards(), function.outputs, specs, function.owners, count)

    def _results(self) -> tuple[list[int], Manifest]:
        """The slots that the library returns."""
        native: dict[int, tuple[int, _Value, Tensor | None]] = {}
        outputs = []
        for arg, spec in zip(self.graph.body.outputs, self.graph.outputs):
            if not isinstance(arg, Ref):
                outputs.append(Output("literal", literal=arg))
            elif (output := (value := self._values[arg.i]).output).kind in ("input", "literal"):
                outputs.append(output)
            else:
                index = native.setdefault(output.index, (len(native), value, spec))[0]
                outputs.append(Output(output.kind, index))
        sharers = Counter([*range(self._given), *(value.memory for _, value, _ in native.values())])
        fresh = [v.memory is not None and sharers[v.memory] == 1 for _, v, _ in native.values()]
        for alone, (_, value, spec) in zip(fresh, native.values()):
            if alone and spec and not _lies_at(value.spec, spec, self.hints):
                raise UnsupportedError("an output would have another layout than traced")
        table = tuple(site for site, _ in sites.table)
        return list(native), Manifest(table, tuple(outputs), tuple(fresh))


def _fields(output: Output) -> tuple[Any, int, Any]:
    return output.kind, output.index, output.literal


def _is_passed(spec: Input) -> bool:
    """An int is worked out from the symbols instead."""
    return not isinstance(spec, Int) and spec != Scalar("none")


def _spec(value: Any, examples: symbolic.Examples) -> Input:
    if isinstance(value, torch.SymInt):
        return Int(_expr(value, examples))
    if not isinstance(value, torch.Tensor) or value.is_conj() or value.is_neg():
        raise UnsupportedError("a value that is no plain tensor or size crosses a cut")
    sizes, strides = (tuple(_expr(n, examples) for n in ns) for ns in (value.shape, value.stride()))
    return Tensor(str(value.dtype).removeprefix("torch."), sizes, strides, value.device.type)


def _expr(size: Any, examples: symbolic.Examples) -> Expr:
    """Raises UnsupportedError for a size that depends on data."""
    found = symbols.expression(size) if isinstance(size, torch.SymInt) else size
    return from_sympy(sympy.expand(examples.shapes.without_idle_maxima(found)), examples.numbers)


def _lies(spec: Tensor, strides: Sequence[Expr | None]) -> bool:
    layout = zip(spec.sizes, spec.strides, strides, strict=True)
    return all(size == 1 or ours == theirs for size, ours, theirs in layout)


def _lies_at(actual: Any, traced: Tensor, hints: Sequence[int]) -> bool:
    """The client spells sizes in its own way, so they are compared by their values."""
    if None in traced.strides or 0 in traced.strides:
        return True
    sizes, strides = (expr.evaluate_all(each, hints) for each in (actual.sizes, actual.strides))
    return _lies(Tensor("", sizes, strides), expr.evaluate_all(traced.strides, hints))


def _renamed(item: Any, new: Callable[[int], int]) -> Any:
    """A spec or an expression with other numbers for its symbols."""
    if isinstance(item, Sym):
        return Sym(new(item.index))
    if isinstance(item, tuple):
        return tuple(_renamed(each, new) for each in item)
    if isinstance(item, Apply):
        return Apply(item.op, _renamed(item.args, new))
    if isinstance(item, Int):
        return Int(_renamed(item.value, new))
    if isinstance(item, Tensor):
        sizes, strides = _renamed((item.sizes, item.strides), new)
        return Tensor(item.dtype, sizes, strides, item.device)
    return item
