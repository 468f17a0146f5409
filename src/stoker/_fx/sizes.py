"""Torch's sympy expressions as stoker's expression trees."""

from collections.abc import Mapping
from typing import Any

import sympy

from stoker._errors import UnsupportedError
from stoker._graph import codec
from stoker._graph.expr import Apply, Expr, Sym

_FUNCTIONS = {
    "add": "Add",
    "mul": "Mul",
    "max": "Max",
    "min": "Min",
    "and": "And",
    "or": "Or",
    "not": "Not",
    "abs": "Abs",
    "float": "ToFloat",
    "trunc": "TruncToInt TruncToFloat",
    "floor": "FloorToInt floor",
    "ceil": "CeilToInt ceiling",
    "round": "RoundToInt",
    "sqrt": "OpaqueUnaryFn_sqrt",
    "pow": "Pow PowByNatural FloatPow",
    "floordiv": "FloorDiv CleanDiv",
    "truediv": "IntTrueDiv FloatTrueDiv",
    "mod": "Mod PythonMod",
    "eq": "Equality",
    "ne": "Unequality",
    "lt": "StrictLessThan",
    "le": "LessThan",
    "gt": "StrictGreaterThan",
    "ge": "GreaterThan",
    "where": "Where",
}
_BY_CLASS = {name: op for op, names in _FUNCTIONS.items() for name in names.split()}
_COMMUTATIVE = {"add", "mul", "max", "min", "and", "or", "eq", "ne"}


def from_sympy(expr: Any, symbols: Mapping[Any, int]) -> Expr:
    """`symbols` numbers the symbols, and any larger expression that stands for one."""
    if expr in symbols:
        return Sym(symbols[expr])
    if expr is sympy.true or expr is sympy.false:
        return bool(expr)
    if isinstance(expr, sympy.Integer):
        return int(expr)
    if isinstance(expr, sympy.Float):
        return float(expr)
    if isinstance(expr, sympy.Rational):
        return Apply("truediv", (expr.p, expr.q))
    name = type(expr).__name__
    if name == "Piecewise":
        result = from_sympy(expr.args[-1][0], symbols)
        for value, when in reversed(expr.args[:-1]):
            result = Apply("where", (from_sympy(when, symbols), from_sympy(value, symbols), result))
        return result
    args = tuple(from_sympy(arg, symbols) for arg in expr.args)
    if name == "Identity":
        return args[0]
    if name == "ModularIndexing":
        return Apply("mod", (Apply("floordiv", args[:2]), args[2]))
    if name not in _BY_CLASS:
        raise UnsupportedError(f"the size expression {expr} cannot be encoded")
    op = _BY_CLASS[name]
    # sympy orders terms by the symbols' names, which come from the user's argument names.
    return Apply(op, tuple(sorted(args, key=codec.pack)) if op in _COMMUTATIVE else args)
