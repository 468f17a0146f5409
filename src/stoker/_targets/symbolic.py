"""A graph's inputs as fake tensors with fresh symbols, and the guards a compiler put on them."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import torch

from stoker._errors import BuildError
from stoker._fx.sizes import from_sympy
from stoker._graph.expr import Apply, Expr, Sym, evaluate, hold
from stoker._graph.model import Graph, Int, Tensor
from stoker._targets import SCALARS
from stoker._torch import fakes, switches
from stoker._torch.symbols import Shapes, size_oblivious

# Python's own would settle a symbol's value by looking at it.
_SYMBOLIC = {
    "max": lambda *terms: functools.reduce(torch.sym_max, terms),
    "min": lambda *terms: functools.reduce(torch.sym_min, terms),
    "float": torch.sym_float,
    "sqrt": torch.sym_sqrt,
    "where": torch.sym_ite,
}
_ROOMY_HINT = 8


class Guarded(Protocol):
    def guards(self) -> tuple[Expr, ...]:
        """All that a compiler assumed of the symbols."""


T = TypeVar("T")


def scalar_dtype(kind: str) -> Any:
    return getattr(torch, SCALARS[kind])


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

    def __init__(self, graph: Graph, hints: Sequence[int], concrete: bool = False) -> None:
        torch.set_default_dtype(getattr(torch, graph.default_dtype))
        switches.apply(graph.switches)
        self.graph = graph
        self.shapes = Shapes()
        self.mode = fakes.mode(self.shapes)
        self.symbols: list[Any] = list(hints)
        self.numbers: dict[Any, int] = {}
        for place, (hint, lower) in enumerate(() if concrete else zip(hints, graph.symbols)):
            self.symbols[place], symbol = self.shapes.new(f"symbol{place}", hint, lower)
            self.numbers[symbol] = place
        self.args: list[Any] = list(self.symbols)
        with self.mode:
            for spec in graph.inputs:
                if isinstance(spec, Tensor):
                    self.args.append(empty(spec, self.symbols))
                elif not isinstance(spec, Int) and spec.kind != "none":
                    self.args.append(torch.empty((), dtype=scalar_dtype(spec.kind)))

    def oblivious(self) -> AbstractContextManager[object]:
        """Has torch trace as the client did, with or without sizes that may be 0 or 1."""
        return size_oblivious(0 in self.graph.symbols)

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
        guards = [from_sympy(fact, self.numbers) for fact in self.shapes.assumed(self.numbers)]
        for symbol, place in self.numbers.items():
            for op, bound in zip(("ge", "le"), self.shapes.bounds(symbol)):
                if bound is not None:
                    guards.append(Apply(op, (Sym(place), bound)))
        return tuple(dict.fromkeys(guard for guard in guards if guard is not True))


def for_any_size(
    graph: Graph, hints: Sequence[int], generate: Callable[[Sequence[int]], tuple[Guarded, T]]
) -> tuple[Guarded, T]:
    """Code made for a size of 0 or 1 tends to serve only that size, so try a larger one first."""
    roomy = [
        _ROOMY_HINT + place if lower == 0 and hint < 2 else hint
        for place, (lower, hint) in enumerate(zip(graph.symbols, hints))
    ]
    if roomy != list(hints):
        try:
            examples, made = generate(roomy)
            if hold(examples.guards(), hints):
                return examples, made
        except Exception as error:
            print(f"The graph does not build at sizes {roomy}: {error}")
    examples, made = generate(hints)
    if not hold(examples.guards(), hints):
        raise BuildError("the compiler's guards do not hold at the sizes that it was given")
    return examples, made
