"""A graph's inputs as fake tensors with fresh symbols, and the guards a compiler put on them."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.numbers import int_oo

from stoker._fx.sizes import from_sympy
from stoker._graph.expr import Apply, Expr, Sym, evaluate
from stoker._graph.model import Graph, Int, Tensor

# Python's own would settle a symbol's value by looking at it.
_SYMBOLIC = {
    "max": lambda *terms: functools.reduce(torch.sym_max, terms),
    "min": lambda *terms: functools.reduce(torch.sym_min, terms),
    "float": torch.sym_float,
    "sqrt": torch.sym_sqrt,
    "where": torch.sym_ite,
}
SCALARS = {"float": torch.float64, "bool": torch.bool, "int": torch.int64}


def size_at(expr: Expr | None, symbols: Sequence[Any]) -> Any:
    return None if expr is None else evaluate(expr, symbols, _SYMBOLIC)


def empty(spec: Tensor, symbols: Sequence[Any]) -> torch.Tensor:
    sizes = [size_at(size, symbols) for size in spec.sizes]
    strides = [size_at(stride, symbols) for stride in spec.strides]
    dtype = getattr(torch, spec.dtype)
    if not spec.offset:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=spec.device)
    offset = size_at(spec.offset, symbols)
    span = offset + 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))
    storage = torch.empty(span, dtype=dtype, device=spec.device)
    return storage.as_strided(sizes, strides, offset).detach()


class Examples:
    """The compiled function's arguments: the symbols, then each input that they do not give."""

    def __init__(self, graph: Graph, hints: Sequence[int]) -> None:
        self.graph = graph
        self.env = ShapeEnv(duck_shape=False, prefer_deferred_runtime_asserts_over_guards=False)
        self.mode = FakeTensorMode(shape_env=self.env)
        self.symbols = [self._symbol(place, hint) for place, hint in enumerate(hints)]
        self._numbers = {symbol.node._expr: place for place, symbol in enumerate(self.symbols)}
        self.args: list[Any] = list(self.symbols)
        with self.mode:
            for spec in graph.inputs:
                if isinstance(spec, Tensor):
                    self.args.append(empty(spec, self.symbols))
                elif not isinstance(spec, Int) and spec.kind != "none":
                    self.args.append(torch.empty((), dtype=SCALARS[spec.kind]))

    def _symbol(self, place: int, hint: int) -> Any:
        source, lower = ConstantSource(f"symbol{place}"), self.graph.symbols[place]
        if lower == 2:
            symbol = self.env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        else:
            symbol = self.env.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
            if lower == 0:
                self.env.constrain_symbol_range(symbol, 0, int_oo)
        return self.env.create_symintnode(symbol, hint=hint, source=source)

    def graph_inputs(self, args: Sequence[Any]) -> list[Any]:
        """The graph's own inputs, from the compiled function's arguments."""
        symbols, rest = args[: len(self.symbols)], iter(args[len(self.symbols) :])
        inputs: list[Any] = []
        for spec in self.graph.inputs:
            if isinstance(spec, Tensor):
                inputs.append(next(rest))
            elif isinstance(spec, Int):
                inputs.append(size_at(spec.value, symbols))
            else:
                inputs.append(None if spec.kind == "none" else next(rest).item())
        return inputs

    def guards(self) -> tuple[Expr, ...]:
        """All that was assumed of the symbols. Native code checks none of it."""
        facts = [guard.expr for guard in self.env.guards]
        for symbol in self._numbers:
            if symbol in self.env.replacements:
                facts.append(sympy.Eq(symbol, self.env.replacements[symbol], evaluate=False))
        guards = [from_sympy(fact, self._numbers) for fact in facts]
        for symbol, place in self._numbers.items():
            bounds = self.env.var_to_range[symbol]
            for op, bound in (("ge", bounds.lower), ("le", bounds.upper)):
                if isinstance(bound, sympy.Integer):
                    guards.append(Apply(op, (Sym(place), int(bound))))
        return tuple(dict.fromkeys(guard for guard in guards if guard is not True))
