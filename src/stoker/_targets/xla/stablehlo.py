"""Primitives as StableHLO text. Every size is an int."""

from collections.abc import Iterable, Sequence
from typing import Any

from stoker._targets.mlir import primitives
from stoker._targets.mlir.primitives import FLOATS, INTS, Function, Value, commas

_FUNCTIONS = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "fmod": "remainder", "pow": "power"},
    **{"max": "maximum", "min": "minimum", "neg": "negate", "round": "round_nearest_even"},
    **{"exp": "exponential", "expm1": "exponential_minus_one", "log1p": "log_plus_one"},
    **{"sin": "sine", "cos": "cosine", "where": "select"},
}
# A name and its type.
Typed = tuple[str, str]


def text(function: Function) -> str:
    printer = _Printer(function)
    parameters = commas("{}: {}".format(*printer.typed(value)) for value in function.parameters)
    printer.block(function.body)
    types = commas(map(printer.type, function.results))
    done = f'  "func.return"({commas(map(printer.name, function.results))}) : ({types}) -> ()'
    return "\n".join(
        (f"func.func @main({parameters}) -> ({types}) {{", *printer.lines, done, "}\n")
    )


def _tensor(sizes: Iterable[Any], dtype: str) -> str:
    element = FLOATS.get(dtype) or f"{'ui' if dtype == 'uint8' else 'i'}{INTS[dtype]}"
    return f"tensor<{''.join(f'{size}x' for size in sizes)}{element}>"


def _array(items: Iterable[Any]) -> str:
    listed = commas(items)
    return f"array<i64: {listed}>" if listed else "array<i64>"


class _Printer(primitives.Printer):
    def sizes(self, sizes: Iterable[Any]) -> list[Any]:
        return list(map(self.function.resolve, sizes))

    def type(self, value: Value) -> str:
        return _tensor(self.sizes(value.sizes), value.dtype)

    def typed(self, value: Value | Typed) -> Typed:
        return (self.name(value), self.type(value)) if isinstance(value, Value) else value

    def op(
        self,
        name: str,
        out: Value | str,
        *operands: Value | Typed,
        region: str = "",
        **attributes: Any,
    ) -> str:
        given = [self.typed(operand) for operand in operands]
        listed = commas(f"{key} = {value}" for key, value in attributes.items())
        name = name if "." in name else f"stablehlo.{name}"
        return self.define(
            f'"{name}"({commas(n for n, _ in given)}){region}'
            f" {{{listed}}} : ({commas(t for _, t in given)})"
            f" -> {out if isinstance(out, str) else self.type(out)}"
        )

    def scalar(self, value: Any, dtype: str) -> Typed:
        kind = _tensor((), dtype)
        return self.op(
            "constant", kind, value=f"dense<{primitives.literal(value, dtype)}> : {kind}"
        ), kind

    def combiner(self, function: str | None, dtype: str) -> str:
        """A region that combines two scalars, or else keeps the second."""
        kind, (a, b, c) = _tensor((), dtype), (self.fresh() for _ in range(3))
        step = f"{c} = stablehlo.{_FUNCTIONS.get(function or '', function)} {a}, {b} : {kind}\n    "
        body = f"{step}stablehlo.return {c}" if function else f"stablehlo.return {b}"
        return f" ({{\n  ^bb0({a}: {kind}, {b}: {kind}):\n    {body} : {kind}\n  }})"

    def _constant(self, out: Value, value: Any) -> str:
        return self.scalar(value, out.dtype)[0]

    def _iota(self, out: Value) -> str:
        return self.op("iota", out, iota_dimension="0 : i64")

    def _map(self, out: Value, *operands: Value, function: str) -> str:
        if function in primitives.COMPARISONS:
            direction = f"#stablehlo<comparison_direction {function.upper()}>"
            return self.op("compare", out, *operands, comparison_direction=direction)
        if function == "abs" and out.dtype == "uint8":
            return self.name(operands[0])
        return self.op(
            "chlo.erf" if function == "erf" else _FUNCTIONS.get(function, function), out, *operands
        )

    def _broadcast(self, out: Value, x: Value, dims: Sequence[int]) -> str:
        return self.op("broadcast_in_dim", out, x, broadcast_dimensions=_array(dims))

    def _reshape(self, out: Value, x: Value) -> str:
        return self.op("reshape", out, x)

    def _transpose(self, out: Value, x: Value, order: Sequence[int]) -> str:
        return self.op("transpose", out, x, permutation=_array(order))

    def _ends(self, part: Value, starts: Sequence[Any], steps: Sequence[int]) -> list[int]:
        spans = zip(self.sizes(starts), self.sizes(part.sizes), steps)
        return [start + max((size - 1) * step + 1, 0) for start, size, step in spans]

    def _slice(self, out: Value, x: Value, starts: Sequence[Any], steps: Sequence[int]) -> str:
        begins, ends = _array(self.sizes(starts)), _array(self._ends(out, starts, steps))
        return self.op(
            "slice", out, x, start_indices=begins, limit_indices=ends, strides=_array(steps)
        )

    def _pad(self, out: Value, x: Value, fill: Value, starts: Any, steps: Sequence[int]) -> str:
        highs = [
            size - end for size, end in zip(self.sizes(out.sizes), self._ends(x, starts, steps))
        ]
        return self.op(
            *("pad", out, x, fill),
            edge_padding_low=_array(self.sizes(starts)),
            edge_padding_high=_array(highs),
            interior_padding=_array(step - 1 for step in steps),
        )

    def _concat(self, out: Value, *parts: Value, dim: int) -> str:
        return self.op("concatenate", out, *parts, dimension=f"{dim} : i64")

    def _reduce(self, out: Value, x: Value, function: str, dims: Sequence[int]) -> str:
        first = self.scalar(primitives.identity(function, x.dtype), x.dtype)
        region = self.combiner(function, x.dtype)
        return self.op("reduce", out, x, first, region=region, dimensions=_array(dims))

    def _matmul(self, out: Value, a: Value, b: Value) -> str:
        lead = len(a.sizes) - 2
        numbers = "lhs_batching_dimensions = [0], rhs_batching_dimensions = [0], " * lead
        numbers += (
            f"lhs_contracting_dimensions = [{lead + 1}], rhs_contracting_dimensions = [{lead}]"
        )
        return self.op("dot_general", out, a, b, dot_dimension_numbers=f"#stablehlo.dot<{numbers}>")

    def _convolve(
        self, out: Value, x: Value, filters: Value, steps: Any, dilation: Any, groups: int
    ) -> str:
        space = commas(range(len(steps)))
        return self.op(
            *("convolution", out, x, filters),
            dimension_numbers=f"#stablehlo.conv<[b, f, {space}]x[o, i, {space}]->[b, f, {space}]>",
            window_strides=_array(steps),
            rhs_dilation=_array(dilation),
            feature_group_count=f"{groups} : i64",
            batch_group_count="1 : i64",
        )

    def _take(self, out: Value, x: Value, index: Value, dim: int) -> str:
        rank, sizes = len(index.sizes), self.sizes(x.sizes)
        kept = [at for at in range(len(out.sizes)) if not dim <= at < dim + rank]
        numbers = (
            f"offset_dims = {kept}, collapsed_slice_dims = [{dim}], start_index_map = [{dim}],"
            f" index_vector_dim = {rank}"
        )
        slices = _array([*sizes[:dim], 1, *sizes[dim + 1 :]])
        return self.op(
            "gather",
            out,
            x,
            index,
            dimension_numbers=f"#stablehlo.gather<{numbers}>",
            slice_sizes=slices,
        )

    def _put(self, out: Value, x: Value, index: Value, rows: Value, adds: bool) -> str:
        numbers = (
            f"update_window_dims = {list(range(1, len(x.sizes)))}, inserted_window_dims = [0],"
            " scatter_dims_to_operand_dims = [0], index_vector_dim = 1"
        )
        return self.op(
            *("scatter", out, x, index, rows),
            region=self.combiner("add" if adds else None, x.dtype),
            scatter_dimension_numbers=f"#stablehlo.scatter<{numbers}>",
        )

    def _loop(self, _: Value, *first: Value, count: Any, backwards: bool, **parts: Any) -> str:
        count, kind = self.function.resolve(count), _tensor((), "int64")
        start, end, step = (count - 1, -1, -1) if backwards else (0, count, 1)
        begin, name = self.scalar(start, "int64"), self.fresh()
        carried, index = [parts["index"], *parts["carried"]], parts["index"]
        given = [begin[0], *map(self.name, first)]
        pairs = commas(f"{self.name(value)} = {each}" for value, each in zip(carried, given))
        types = commas(map(self.type, carried))
        self.lines.append(f"  {name}:{len(carried)} = stablehlo.while({pairs}) : {types} cond {{")
        direction = f"#stablehlo<comparison_direction {'GT' if backwards else 'LT'}>"
        going = self.op(
            "compare",
            "tensor<i1>",
            index,
            self.scalar(end, "int64"),
            comparison_direction=direction,
        )
        self.lines.append(f"  stablehlo.return {going} : tensor<i1>\n  }} do {{")
        self.block(parts["body"])
        last = [
            self.op("add", kind, index, self.scalar(step, "int64")),
            *map(self.name, parts["last"]),
        ]
        self.lines.append(f"  stablehlo.return {commas(last)} : {types}\n  }}")
        return name

    def _result(self, _: Value, loop: Value, place: int) -> str:
        return f"{self.name(loop)}#{place + 1}"

    def _one_row(self, x: Value, index: Value) -> tuple[list[Any], list[Any]]:
        sizes = [1, *self.sizes(x.sizes[1:])]
        return sizes, [index, *[self.scalar(0, "int64")] * (len(sizes) - 1)]

    def _row(self, out: Value, x: Value, index: Value) -> str:
        sizes, starts = self._one_row(x, index)
        kind = _tensor(sizes, x.dtype)
        row = self.op("dynamic_slice", kind, x, *starts, slice_sizes=_array(sizes))
        return self.op("reshape", out, (row, kind))

    def _update(self, out: Value, x: Value, row: Value, index: Value) -> str:
        sizes, starts = self._one_row(x, index)
        kind = _tensor(sizes, x.dtype)
        return self.op(
            "dynamic_update_slice", out, x, (self.op("reshape", kind, row), kind), *starts
        )
