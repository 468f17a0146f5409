"""Where Triton's spelling of an index or a size gives another number than Python's.

Each has a counterpart for C++ in loops.py.
"""

from typing import Any

from torch._inductor.codegen.triton import TritonPrinter
from torch.utils._sympy.functions import FloorDiv

from stoker._errors import UnsupportedError
from stoker._torch.patches import patching


@patching(TritonPrinter, "_print_ModularIndexing", "_print_Mod")
def _floored_modulus(print_stock: Any) -> Any:
    def print_modulus(printer: Any, expr: Any) -> Any:
        base, *divisor, modulus = expr.args
        if base.is_nonnegative:
            return print_stock(printer, expr)
        terms = (FloorDiv(base, *divisor) if divisor else base, modulus)
        return "triton_helpers.remainder_integer({}, {})".format(*map(printer.doprint, terms))

    return print_modulus


@patching(TritonPrinter, "_print_RoundDecimal")
def _without_decimals(_: Any) -> Any:
    """Rounding only once takes a wider float than a GPU has."""

    def refuse(*_: Any) -> str:
        raise UnsupportedError("a GPU cannot round a symbolic number to decimals as Python does")

    return refuse


PATCHES = (_floored_modulus, _without_decimals)
