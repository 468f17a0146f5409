"""Symbolic sizes: what is known of them, and what has been assumed."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import sympy
import torch
from torch._prims_common import is_contiguous_or_false as is_surely_contiguous
from torch._subclasses import fake_impls
from torch.fx.experimental import _config
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols as symbols_from_data
from torch.fx.experimental.symbolic_shapes import guard_or_false as holds_unless_from_data
from torch.fx.experimental.symbolic_shapes import statically_known_true as surely
from torch.fx.experimental.symbolic_shapes import sym_eq as all_equal
from torch.utils._sympy.functions import Max
from torch.utils._sympy.numbers import int_oo

from stoker._torch import versions
from stoker._torch.patches import applied, patching

__all__ = [
    "all_equal",
    "holds_unless_from_data",
    "is_surely_contiguous",
    "surely",
    "symbols_from_data",
]


def expression(size: Any) -> Any:
    """The sympy expression of a SymInt, SymFloat or SymBool."""
    return size.node.expr


def hint(size: Any) -> int:
    """A size as it was in its example, without putting a guard on it."""
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def guess(size: Any) -> int:
    """Its hint, with 64 for whatever depends on data."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    known = size.node.expr.xreplace(size.node.shape_env.backed_var_to_val)
    return int(known.xreplace(dict.fromkeys(known.free_symbols, 64)))


def least(size: Any) -> Any:
    return size.node.shape_env.bound_sympy(size.node.expr).lower


def assume(fact: Any) -> None:
    """Later operators may rely on the fact, and it is checked when they run."""
    torch._check(fact)


@contextlib.contextmanager
def size_oblivious(on: bool) -> Iterator[None]:
    """Whether a symbolic size may be 0 or 1."""
    settings: Any = _config
    patches = [_without_hints_for_cpp, _guarding_slices] * on
    with settings.patch(backed_size_oblivious=on), applied(patches):
        yield


@patching(SymNode, "has_hint")
def _without_hints_for_cpp(has_hint: Any) -> Any:
    """torch's C++ does not know that setting. Where sizes have hints it settles whether a tensor is
    contiguous by them, and so guards on whether a batch is 1."""

    def for_python(node: Any) -> bool:
        return "has_hint" in sys._getframe(1).f_code.co_names and bool(has_hint(node))

    return for_python


@patching(fake_impls, "_compute_slice_index", when=not versions.since(12))
def _guarding_slices(exactly: Any) -> Any:
    """An end that may lie outside the tensor would be taken for a size that depends on data."""

    def slice_index(size: Any, index: Any) -> Any:
        if (found := exactly(size, index)) is not None or type(index) is not int:
            return found
        # Each comparison becomes a guard. This version could not go on from a symbolic maximum.
        return max(index + size, 0) if index < 0 else min(index, size)

    return slice_index


class Shapes:
    """The symbols of one trace."""

    def __init__(self, env: Any = None) -> None:
        fresh = {"duck_shape": False, "prefer_deferred_runtime_asserts_over_guards": False}
        self.env: Any = env or ShapeEnv(**fresh)  # type: ignore[arg-type]

    def new(self, name: str, hint: int, lower: int | None) -> tuple[Any, sympy.Symbol]:
        """A SymInt that is at least `lower`, which is 2, 0 or None, and its symbol."""
        from torch._dynamo.source import ConstantSource

        source = ConstantSource(name)
        if lower == 2:
            symbol = self.env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        else:
            symbol = self.env.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
            if lower == 0:
                self.env.constrain_symbol_range(symbol, 0, int_oo)
        return self.env.create_symintnode(symbol, hint=hint, source=source), symbol

    def from_data(self, floating: bool) -> Any:
        """A new number, of which nothing is known until the graph runs."""
        return (
            self.env.create_unbacked_symfloat if floating else self.env.create_unbacked_symint
        )()

    def assumed(self, symbols: Iterable[sympy.Symbol]) -> list[Any]:
        """The guards so far, and what these symbols were found to equal."""
        known = self.env.replacements
        equal = [sympy.Eq(each, known[each], evaluate=False) for each in symbols if each in known]
        return [*(guard.expr for guard in self.env.guards), *equal]

    def still_assumed(self) -> list[Any]:
        """The guards that say more than the symbols' ranges and equalities do."""
        facts = (self.simplified(guard.expr) for guard in self.env.guards)
        evaluate = self.env._maybe_evaluate_static
        return [fact for fact in facts if fact.free_symbols and evaluate(fact) is not sympy.true]

    def without_idle_maxima(self, size: Any) -> Any:
        """A stride has `max(1, n)` for a size that might be 0, even where it cannot be."""

        def largest(*terms: Any) -> Any:
            for term in terms:
                if all(self.env._maybe_evaluate_static(term >= t) is sympy.true for t in terms):
                    return term
            return Max(*terms)

        return sympy.sympify(size).replace(Max, largest)

    def bounds(self, expr: Any) -> tuple[int | None, int | None]:
        found = self.env.var_to_range.get(expr) or self.env.bound_sympy(expr)
        low, high = (
            int(end) if isinstance(end, sympy.Integer) else None
            for end in (found.lower, found.upper)
        )
        return low, high

    def simplified(self, expr: Any) -> Any:
        return self.env.replace(expr)

    def at_hints(self, expr: Any) -> int:
        return int(expr.xreplace(self.env.backed_var_to_val))
