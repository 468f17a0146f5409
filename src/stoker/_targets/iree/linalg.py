"""Primitives as MLIR's linalg on tensors. Each size that varies is an argument of the function."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stoker._graph.expr import Expr
from stoker._targets.mlir import primitives
from stoker._targets.mlir.primitives import FLOATS, INTS, Function, Value, commas

# For floats, signed ints, and unsigned ones.
_ARITHMETIC = {
    **{name: (f"{name}f", f"{name}i", f"{name}i") for name in ("add", "sub", "mul")},
    **{name: ("", f"{name}i", f"{name}i") for name in ("and", "or", "xor")},
    **{name: (f"{name}imumf", f"{name}si", f"{name}ui") for name in ("max", "min")},
    **{"div": ("divf", "divsi", "divui"), "fmod": ("remf", "remsi", "remui")},
}
_MATH = {"pow": "powf", "abs": "absf", "round": "roundeven"}
# IREE's float32 forms of these go wrong for large or negative arguments.
_IN_FLOAT64 = ("sin", "cos", "tan", "atan2", "pow", "fmod")
_WITHOUT_LIBM = ("abs", "sqrt", "rsqrt", "floor", "ceil", "round")


class Printer(primitives.Printer):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.sizes: dict[Expr, str] = {}
        self.needs_libm = False

    def text(self) -> str:
        function = self.function
        tensors = [f"{self.name(value)}: {self.type(value)}" for value in function.parameters]
        self.block(function.body)
        types, names = (commas(map(of, function.results)) for of in (self.type, self.name))
        parameters = commas([*(f"{size}_given: i64" for size in self.sizes.values()), *tensors])
        return "\n".join(
            (
                f"func.func @main({parameters}) -> ({types}) {{",
                *(
                    f"  {s} = arith.index_cast {s}_given : i64 to index"
                    for s in self.sizes.values()
                ),
                *self.lines,
                f'  "func.return"({names}) : ({types}) -> ()\n}}\n',
            )
        )

    def definition(self, value: Value) -> str:
        """IREE's compiler fails on most operations with a size that is known to be 0."""

        def is_empty(each: Value) -> bool:
            return "0" in map(self.size, each.sizes)

        if is_empty(value):
            return self.empty(value)
        if value.op == "matmul" and is_empty(value.operands[0]):
            return self.filled(value, 0)
        return super().definition(value)

    def size(self, size: Any) -> str:
        """An int, or the name of an index."""
        expr = self.function.resolve(size)
        return (
            str(expr)
            if type(expr) is int
            else self.sizes.setdefault(expr, f"%size{len(self.sizes)}")
        )

    def index(self, size: Any) -> str:
        text = self.size(size)
        return text if text[0] == "%" else self.define(f"arith.constant {text} : index")

    def type(self, value: Value) -> str:
        sizes = ["?" if text[0] == "%" else text for text in map(self.size, value.sizes)]
        return f"tensor<{'x'.join([*sizes, _element(value.dtype)])}>"

    def varying(self, value: Value) -> str:
        return commas(text for text in map(self.size, value.sizes) if text[0] == "%")

    def empty(self, out: Value) -> str:
        return self.define(f"tensor.empty({self.varying(out)}) : {self.type(out)}")

    def filled(self, out: Value, value: Any) -> str:
        kind, scalar = self.type(out), self.scalar(value, out.dtype)
        given = f"ins({scalar} : {_element(out.dtype)}) outs({self.empty(out)} : {kind})"
        return self.define(f"linalg.fill {given} -> {kind}")

    def scalar(self, value: Any, dtype: str) -> str:
        text = primitives.literal(value, "int8" if dtype == "uint8" else dtype)
        return self.define(f"arith.constant {text}" + f" : {_element(dtype)}" * (dtype != "bool"))

    def generic(
        self,
        out: Value,
        operands: Sequence[tuple[Value, Iterable[int]]],
        body: Callable[..., str],
        reduced: Sequence[int] = (),
        first: str | None = None,
    ) -> str:
        """A loop nest. Each operand comes with the loops that its dimensions follow, and `body`
        takes their elements and then the result's."""
        rank = len(out.sizes) + len(reduced)
        kept, loops = (
            [at for at in range(rank) if at not in reduced],
            commas(f"d{at}" for at in range(rank)),
        )
        maps = [
            f"affine_map<({loops}) -> ({commas(f'd{at}' for at in dims)})>"
            for dims in (*(d for _, d in operands), kept)
        ]
        kinds = commas('"reduction"' if at in reduced else '"parallel"' for at in range(rank))
        values, first, name = (
            [value for value, _ in operands],
            first or self.empty(out),
            self.fresh(),
        )
        given = f" ins({commas(map(self.name, values))} : {commas(map(self.type, values))})"
        elements = [self.fresh() for _ in maps]
        typed = commas(f"{e}: {_element(v.dtype)}" for e, v in zip(elements, [*values, out]))
        loops = f"{{indexing_maps = [{commas(maps)}], iterator_types = [{kinds}]}}"
        given = f"{given if values else ''} outs({first} : {self.type(out)})"
        self.lines += [f"  {name} = linalg.generic {loops}{given} {{", f"  ^bb0({typed}):"]
        result = body(*elements)
        self.lines.append(
            f"  linalg.yield {result} : {_element(out.dtype)}\n  }} -> {self.type(out)}"
        )
        return name

    def apply(self, function: str, dtype: str, *operands: str) -> str:
        """`dtype` is the last operand's."""
        kind, given = _element(dtype), commas(operands)
        family = 0 if dtype in FLOATS else 2 if dtype in ("bool", "uint8") else 1
        if function in _IN_FLOAT64 and dtype == "float32":
            wide = [self.convert(each, dtype, "float64") for each in operands]
            return self.convert(self.apply(function, "float64", *wide), "float64", dtype)
        if function == "where":
            return self.define(f"arith.select {given} : {kind}")
        if function in primitives.COMPARISONS:
            order = "osu"[family] if function not in ("eq", "ne") else ""
            test = "une" if function == "ne" else f"o{function}"
            return self.define(
                f"arith.cmp{f'i {order}{function}' if family else f'f {test}'}, {given} : {kind}"
            )
        if function in _ARITHMETIC:
            self.needs_libm |= function == "fmod" and not family
            return self.define(f"arith.{_ARITHMETIC[function][family]} {given} : {kind}")
        if function == "not":
            return self.apply("xor", dtype, *operands, self.scalar(-1, dtype))
        if function == "neg":
            if family:
                return self.apply("sub", dtype, self.scalar(0, dtype), *operands)
            return self.define(f"arith.negf {given} : {kind}")
        if family:
            # Of an int, only the magnitude is not the int itself.
            return (
                self.define(f"math.absi {given} : {kind}")
                if (function, family) == ("abs", 1)
                else given
            )
        self.needs_libm |= dtype == "float64" and function not in _WITHOUT_LIBM
        return self.define(f"math.{_MATH.get(function, function)} {given} : {kind}")

    def convert(self, value: str, source: str, goal: str) -> str:
        sign = "u" if source in ("bool", "uint8") else "s"
        if source in FLOATS and goal in FLOATS:
            if _bits(source) == _bits(goal):
                return self.convert(self.convert(value, source, "float32"), "float32", goal)
            op = "extf" if _bits(source) < _bits(goal) else "truncf"
        elif source in FLOATS or goal in FLOATS:
            op = "fptosi" if source in FLOATS else f"{sign}itofp"
        elif _bits(source) == _bits(goal):
            return value
        else:
            op = f"ext{sign}i" if _bits(source) < _bits(goal) else "trunci"
        return self.define(f"arith.{op} {value} : {_element(source)} to {_element(goal)}")

    def _constant(self, out: Value, value: Any) -> str:
        return self.filled(out, value)

    def _iota(self, out: Value) -> str:
        def body(_: str) -> str:
            return self.define(
                f"arith.index_cast {self.define('linalg.index 0 : index')} : index to i64"
            )

        # IREE copies work that has no operand to each of its users, and can lose track of it.
        return self._opaque(self.generic(out, [], body), out)

    def _opaque(self, name: str, value: Value) -> str:
        hidden = self.define(f"util.optimization_barrier {name} : {self.type(value)}")
        return self._tied(hidden, value)

    def _map(self, out: Value, *operands: Value, function: str) -> str:
        def body(*elements: str) -> str:
            if function == "convert":
                return self.convert(elements[0], operands[0].dtype, out.dtype)
            return self.apply(function, operands[-1].dtype, *elements[:-1])

        return self.generic(out, [(each, range(len(out.sizes))) for each in operands], body)

    def _broadcast(self, out: Value, x: Value, dims: Sequence[int]) -> str:
        return self.generic(out, [(x, dims)], lambda element, _: element)

    def _transpose(self, out: Value, x: Value, order: list[int]) -> str:
        given = f"ins({self.name(x)} : {self.type(x)}) outs({self.empty(out)} : {self.type(out)})"
        return self.define(f"linalg.transpose {given} permutation = {order}")

    def _reshape(self, out: Value, x: Value) -> str:
        source, goal = (
            self.type(each) + f"{{{self.varying(each)}}}" * bool(self.varying(each))
            for each in (x, out)
        )
        return self.define(f"flow.tensor.reshape {self.name(x)} : {source} -> {goal}")

    def _slice(self, out: Value, x: Value, starts: Sequence[Any], steps: Sequence[int]) -> str:
        if self.varying(out):
            # IREE cannot size the work of a slice that varies, once it has fused two of them.
            return self._gathered(
                out, x, [(n, [(at, by)]) for at, (n, by) in enumerate(zip(starts, steps))]
            )
        where = " ".join(f"[{commas(map(self.size, part))}]" for part in (starts, out.sizes, steps))
        return self.define(
            f"tensor.extract_slice {self.name(x)}{where} : {self.type(x)} to {self.type(out)}"
        )

    def _windows(self, out: Value, x: Value, steps: Sequence[int], dilation: Sequence[int]) -> str:
        lead, rank = len(x.sizes) - len(steps), len(steps)
        terms = [[(at, 1)] for at in range(lead)]
        terms += [[(lead + at, dilation[at]), (lead + rank + at, steps[at])] for at in range(rank)]
        return self._gathered(out, x, [(0, each) for each in terms])

    def _gathered(self, out: Value, x: Value, indices: Sequence[tuple[Any, Any]]) -> str:
        """Each of x's indices is a start, plus multiples of some of the result's."""

        def index(start: Any, terms: Iterable[tuple[int, int]]) -> str:
            total = self.index(start)
            for dim, factor in terms:
                loop = self.define(f"linalg.index {dim} : index")
                term = self.define(f"arith.muli {loop}, {self.index(factor)} : index")
                total = self.define(f"arith.addi {total}, {term} : index")
            return total

        return self.generic(out, [], lambda _: self._extract(x, [index(*each) for each in indices]))

    def _own_copy(self, x: Value) -> str:
        """IREE scatters into an input, or a value that others still need, without a copy. This
        makes one that it cannot see through."""
        yes, other = (
            self.define(f"util.optimization_barrier {self.scalar(1, dtype)} : {_element(dtype)}")
            for dtype in ("bool", x.dtype)
        )
        operands = [(x, range(len(x.sizes)))]
        return self.generic(
            x, operands, lambda each, _: self.apply("where", x.dtype, yes, each, other)
        )

    def _extract(self, x: Value, places: Sequence[str]) -> str:
        return self.define(f"tensor.extract {self.name(x)}[{commas(places)}] : {self.type(x)}")

    def _pad(self, out: Value, x: Value, fill: Value, starts: Any, steps: Sequence[int]) -> str:
        return self.generic(out, [(fill, ())], lambda other, _: self._over(other, x, starts, steps))

    def _concat(self, out: Value, *parts: Value, dim: int) -> str:
        def body(_: str) -> str:
            element, starts = self.scalar(0, out.dtype), [0] * len(out.sizes)
            for part in parts:
                element = self._over(element, part, starts, [1] * len(starts), only=dim)
                starts[dim] += part.sizes[dim]
            return element

        return self.generic(out, [], body)

    def _over(self, other: str, x: Value, starts: Any, steps: Any, only: int | None = None) -> str:
        """The element of x, laid out at these starts and steps, or `other` where it has none.
        Writing slices in place would be quicker, but IREE loses some of those writes."""
        if "0" in map(self.size, x.sizes):
            return other
        zero, inside, places = self.index(0), self.scalar(True, "bool"), []
        for dim, (start, step, size) in enumerate(zip(starts, steps, x.sizes)):
            place = self.define(f"linalg.index {dim} : index")
            if only in (None, dim):
                # Unsigned, so a place before the start is far past the end.
                place = self.define(f"arith.subi {place}, {self.index(start)} : index")
                tests = [f"ult, {place}, {self.index(size * step)}"]
                if step > 1:
                    rest = self.define(f"arith.remui {place}, {self.index(step)} : index")
                    place = self.define(f"arith.divui {place}, {self.index(step)} : index")
                    tests.append(f"eq, {rest}, {zero}")
                for test in tests:
                    inside = self.apply(
                        "and", "bool", inside, self.define(f"arith.cmpi {test} : index")
                    )
            places.append(place)
        safe = [self.define(f"arith.select {inside}, {place}, {zero} : index") for place in places]
        return self.apply("where", x.dtype, inside, self._extract(x, safe), other)

    def _reduce(self, out: Value, x: Value, function: str, dims: Sequence[int]) -> str:
        first = self.filled(out, primitives.identity(function, x.dtype))
        operands = [(x, range(len(x.sizes)))]
        return self.generic(
            out, operands, lambda *pair: self.apply(function, x.dtype, *pair), dims, first
        )

    def _matmul(self, out: Value, a: Value, b: Value) -> str:
        given = f"ins({self.name(a)}, {self.name(b)} : {self.type(a)}, {self.type(b)})"
        op, kind = "matmul" if len(a.sizes) == 2 else "batch_matmul", self.type(out)
        return self.define(f"linalg.{op} {given} outs({self.filled(out, 0)} : {kind}) -> {kind}")

    def _take(self, out: Value, x: Value, index: Value, dim: int) -> str:
        own = range(dim, dim + len(index.sizes))

        def body(element: str, _: str) -> str:
            places = [
                self.define(f"linalg.index {at} : index")
                for at in range(len(out.sizes))
                if at not in own
            ]
            places.insert(dim, self.define(f"arith.index_cast {element} : i64 to index"))
            return self._extract(x, places)

        return self.generic(out, [(index, own)], body)

    def _put(self, out: Value, x: Value, index: Value, rows: Value, adds: bool) -> str:
        name, new, old, kind = self.fresh(), self.fresh(), self.fresh(), _element(x.dtype)
        own = self._own_copy(x)
        self.lines += [
            f"  {name} = iree_linalg_ext.scatter dimension_map = [0] unique_indices(false)"
            f" ins({self.name(rows)}, {self.name(index)} : {self.type(rows)}, {self.type(index)})"
            f" outs({own} : {self.type(x)}) {{",
            f"  ^bb0({new}: {kind}, {old}: {kind}):",
        ]
        result = self.apply("add", x.dtype, new, old) if adds else new
        self.lines.append(f"  iree_linalg_ext.yield {result} : {kind}\n  }} -> {self.type(x)}")
        return name

    def _loop(self, _: Value, *first: Value, count: Any, backwards: bool, **parts: Any) -> str:
        zero, one, end = self.index(0), self.index(1), self.index(count)
        name, turn, types = self.fresh(), self.fresh(), commas(map(self.type, first))
        # IREE mixes up carried values that it has placed in one buffer, so each is hidden from it.
        pairs = commas(
            f"{self.name(a)} = {self._opaque(self._own_copy(b), b)}"
            for a, b in zip(parts["carried"], first)
        )
        self.lines.append(
            f"  {name}:{len(first)} = scf.for {turn} = {zero} to {end} step {one}"
            f" iter_args({pairs}) -> ({types}) {{"
        )
        if backwards:
            last = self.define(f"arith.subi {end}, {one} : index")
            turn = self.define(f"arith.subi {last}, {turn} : index")
        self._names[parts["index"]] = turn
        for value in parts["carried"]:
            self._names[value] = self._tied(self.name(value), value)
        self.block(parts["body"])
        yielded = commas(self._opaque(self.name(value), value) for value in parts["last"])
        self.lines.append(f"  scf.yield {yielded} : {types}\n  }}")
        return name

    def _result(self, out: Value, loop: Value, place: int) -> str:
        return self._tied(f"{self.name(loop)}#{place}", out)

    def _tied(self, name: str, value: Value) -> str:
        """IREE does not follow sizes that vary through a loop or a barrier."""
        if not (sizes := self.varying(value)):
            return name
        return self.define(f"flow.tensor.tie_shape {name} : {self.type(value)}{{{sizes}}}")

    def _one_row(self, row: Value, index: Value) -> str:
        zeros, sizes = [0] * len(row.sizes), map(self.size, row.sizes)
        parts = ([self.name(index), *zeros], [1, *sizes], [1] * (len(zeros) + 1))
        return " ".join(f"[{commas(part)}]" for part in parts)

    def _row(self, out: Value, x: Value, index: Value) -> str:
        where = self._one_row(out, index)
        return self.define(
            f"tensor.extract_slice {self.name(x)}{where} : {self.type(x)} to {self.type(out)}"
        )

    def _update(self, out: Value, x: Value, row: Value, index: Value) -> str:
        where, kinds = self._one_row(row, index), f"{self.type(row)} into {self.type(out)}"
        # Or IREE computes the row inside x, though the loop may carry it by itself too.
        apart = self._opaque(self.name(row), row)
        return self.define(f"tensor.insert_slice {apart} into {self.name(x)}{where} : {kinds}")


def _element(dtype: str) -> str:
    return FLOATS.get(dtype) or f"i{INTS[dtype]}"


def _bits(dtype: str) -> int:
    return INTS.get(dtype) or int(dtype[-2:])
