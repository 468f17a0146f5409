"""Python's arithmetic on symbolic numbers, where torch's gives another value."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from stoker._torch.patches import Patch, patching
from stoker._torch.symbols import holds_unless_from_data

Method = Callable[..., Any]
_FLOATS = (float, torch.SymFloat)


@patching(torch.SymInt, "__round__")
def _rounding_to_tens(stock: Method) -> Method:
    """torch ignores a negative number of digits. Python rounds a half to the even neighbour."""

    def rounded(number: Any, ndigits: Any = None) -> Any:
        if ndigits is None or ndigits >= 0:
            return stock(number, ndigits)
        unit = 10 ** -int(ndigits)
        return (number + unit // 2 - 1 + number // unit % 2) // unit * unit

    return rounded


@patching(torch.SymInt, "__floordiv__")
def _dividing_by_positives(stock: Method) -> Method:
    """sympy makes `a // b // c` into `a // (b * c)`, which holds only for a positive `c`."""

    def quotient(number: Any, divisor: Any) -> Any:
        flips = isinstance(divisor, int | torch.SymInt) and holds_unless_from_data(divisor < 0)
        return stock(-number, -divisor) if flips else stock(number, divisor)

    return quotient


def _by_value(kind: type, name: str, reflected: bool) -> Patch:
    """torch takes a remainder of floats in integers, and floors a quotient that it has rounded.
    The operands' values become guards instead."""

    def wrap(stock: Method) -> Method:
        def compute(own: Any, other: Any) -> Any:
            a, b = (other, own) if reflected else (own, other)
            are_numbers = isinstance(other, (int, torch.SymInt, *_FLOATS))
            if not are_numbers or not any(isinstance(each, _FLOATS) for each in (a, b)):
                return stock(own, other)
            if name == "floordiv" and isinstance(b, int | float) and b % 1 == 0:
                return stock(own, other)
            # Dynamo expects a symbolic result.
            return torch.sym_float(own) * 0.0 + getattr(operator, name)(float(a), float(b))

        return compute

    return Patch(kind, (f"__{'r' * reflected}{name}__",), wrap)


PATCHES = (
    _rounding_to_tens,
    _dividing_by_positives,
    *(
        _by_value(kind, name, reflected)
        for kind in (torch.SymInt, torch.SymFloat)
        for name in ("floordiv", "mod")
        for reflected in (False, True)
    ),
)
