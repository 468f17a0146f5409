"""The few operations that IREE's and XLA's printers know. Values have no strides.

op          operands          attributes
parameter
constant                      value
iota
map         of one shape      function
broadcast   x                 dims: where each of x's goes
reshape     x
transpose   x                 order
slice       x                 starts, steps
pad         x, 0-d fill       starts, steps: where x's elements go
concat      any               dim
reduce      x                 function, dims
matmul      a, b              (both 2-D or both 3-D)
convolve    x, filters        steps, dilation, groups (no padding; XLA only)
windows     x                 steps, dilation: the taps' dimensions, then the positions' (IREE only)
take        x, index          dim (indices are in range)
put         x, index, rows    adds (along dimension 0; indices are in range)
loop        first values      count, backwards, index, carried, body, last
result      loop              place
row         x, loop index
update      x, row, loop index
"""

import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy

from stoker._graph.expr import Expr

FLOATS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}
INTS = {"bool": 1, "uint8": 8, "int8": 8, "int16": 16, "int32": 32, "int64": 64}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclass(eq=False)
class Value:
    op: str
    operands: tuple["Value", ...]
    dtype: str
    # Ints and torch's symbolic ints. A later guard may still settle one, so printers ask last.
    sizes: tuple[Any, ...]
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass
class Function:
    parameters: list[Value]
    body: list[Value]
    results: list[Value]
    # A size as an int, or as an expression of the graph's symbols.
    resolve: Callable[[Any], Expr]


def identity(function: str, dtype: str) -> bool | int | float:
    """What a reduction starts from."""
    if function in ("add", "or", "mul", "and"):
        return int(function in ("mul", "and"))
    if dtype in FLOATS:
        return -math.inf if function == "max" else math.inf
    limits = numpy.iinfo(dtype)
    return int(limits.min if function == "max" else limits.max)


def literal(value: Any, dtype: str) -> str:
    """A scalar as MLIR spells it. Floats go by their bits, which keeps NaN and -0.0."""
    if dtype == "bool":
        return "true" if value else "false"
    if dtype in INTS:
        return str(numpy.array(int(value) % 2**64, numpy.uint64).astype(dtype))
    if dtype == "float64":
        return f"0x{struct.pack('>d', value).hex().upper()}"
    with numpy.errstate(over="ignore"):
        bits = numpy.array(value, numpy.float16 if dtype == "float16" else numpy.float32)
    digits = bits.byteswap().tobytes().hex().upper()
    # Only 0, 1 and the infinities come as bfloat16, and those lose nothing by being cut.
    return f"0x{digits[:4] if dtype == 'bfloat16' else digits}"


def commas(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


class Printer:
    """Names and lines. A subclass has a method for each op, which gives the value's definition."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.lines: list[str] = []
        self._names: dict[Value, str] = {}
        self._count = 0

    def name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = self.fresh()
        return self._names[value]

    def fresh(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def define(self, text: str) -> str:
        name = self.fresh()
        self.lines.append(f"  {name} = {text}")
        return name

    def block(self, values: Iterable[Value]) -> None:
        for value in values:
            self._names[value] = self.definition(value)

    def definition(self, value: Value) -> str:
        print_op: Callable[..., str] = getattr(self, f"_{value.op}")
        return print_op(value, *value.operands, **value.attributes)
