"""Sizes and guards as expression trees over numbered symbols."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from stoker._errors import FormatError

MAX_DEPTH = 32
_MAX_BITS = 512


class Sym(Struct, frozen=True, tag="s", array_like=True, forbid_unknown_fields=True):
    index: int


class Apply(Struct, frozen=True, tag="a", array_like=True, forbid_unknown_fields=True):
    op: str
    args: tuple[Expr, ...]


Expr = bool | int | float | Sym | Apply


def _power(base: Any, exponent: Any) -> Any:
    if abs(exponent) > 64:
        raise OverflowError("the exponent is too large")
    return base**exponent


# Each function with its number of arguments; None is any number from two.
FUNCTIONS: dict[str, tuple[int | None, Callable[..., Any]]] = {
    "add": (None, lambda *terms: sum(terms)),
    "mul": (None, lambda *factors: math.prod(factors)),
    "max": (None, max),
    "min": (None, min),
    "and": (None, lambda *terms: all(terms)),
    "or": (None, lambda *terms: any(terms)),
    "not": (1, operator.not_),
    "abs": (1, abs),
    "float": (1, float),
    "trunc": (1, math.trunc),
    "floor": (1, math.floor),
    "ceil": (1, math.ceil),
    "round": (1, round),
    "sqrt": (1, math.sqrt),
    "pow": (2, _power),
    "floordiv": (2, operator.floordiv),
    "truediv": (2, operator.truediv),
    "mod": (2, operator.mod),
    "eq": (2, operator.eq),
    "ne": (2, operator.ne),
    "lt": (2, operator.lt),
    "le": (2, operator.le),
    "gt": (2, operator.gt),
    "ge": (2, operator.ge),
    "where": (3, lambda condition, yes, no: yes if condition else no),
}


_SIGNS = {
    **{"add": "+", "mul": "*", "pow": "**", "floordiv": "//", "truediv": "/", "mod": "%"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"and": "and", "or": "or"},
}


def evaluate(
    expr: Expr, values: Sequence[Any], instead: Mapping[str, Callable[..., Any]] = {}
) -> Any:
    """`instead` replaces functions, for values that are not plain ints."""
    if isinstance(expr, Sym):
        return values[expr.index]
    if not isinstance(expr, Apply):
        return expr
    function = instead.get(expr.op) or FUNCTIONS[expr.op][1]
    result = function(*[evaluate(arg, values, instead) for arg in expr.args])
    if isinstance(result, int) and result.bit_length() > _MAX_BITS:
        raise OverflowError("a size is too large")
    return result


def evaluate_all(exprs: Sequence[Any], values: Sequence[int]) -> tuple[Any, ...]:
    return tuple([evaluate(each, values) for each in exprs])


def hold(guards: Sequence[Expr], values: Sequence[int]) -> bool:
    """Whether every guard is true. One that cannot be evaluated is not."""
    try:
        return all(evaluate(guard, values) for guard in guards)
    except (ArithmeticError, ValueError, TypeError, IndexError):
        return False


def spell(expr: Expr, names: Sequence[str], nested: bool = False) -> str:
    """The expression as a person would write it."""
    if not isinstance(expr, Apply):
        return names[expr.index] if isinstance(expr, Sym) else str(expr)
    if expr.op not in _SIGNS:
        return f"{expr.op}({', '.join(spell(arg, names) for arg in expr.args)})"
    text = f" {_SIGNS[expr.op]} ".join(spell(arg, names, True) for arg in expr.args)
    return f"({text})" if nested else text


def validate(
    expr: Expr, symbols: int, spend: Callable[[int], object] = int, depth: int = 0
) -> None:
    """`spend` is told the number of each function's arguments before they are looked at."""
    if depth > MAX_DEPTH:
        raise FormatError(f"a size expression is nested more than {MAX_DEPTH} deep")
    if isinstance(expr, Sym) and not 0 <= expr.index < symbols:
        raise FormatError(f"symbol {expr.index} is not declared")
    if isinstance(expr, Apply):
        if expr.op not in FUNCTIONS:
            raise FormatError(f"{expr.op[:80]!r} is not a size function")
        arity, count = FUNCTIONS[expr.op][0], len(expr.args)
        if not (2 <= count <= 256 if arity is None else count == arity):
            raise FormatError(f"size function {expr.op} cannot take {count} arguments")
        spend(count)
        for arg in expr.args:
            validate(arg, symbols, spend, depth + 1)
