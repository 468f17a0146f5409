"""Putting the table of faults into effect for a build."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from stoker._fx import names
from stoker._graph.model import Node
from stoker._targets.inductor.faults.remedy import ANY, Call
from stoker._targets.inductor.faults.table import FAULTS
from stoker._torch import operators

T = TypeVar("T")
GENERATED_FLAGS = tuple(flag for fault in FAULTS for flag in fault.flags)
OPTIONS = {name: value for fault in FAULTS for name, value in fault.config.items()}
PATCHES = tuple(patch for fault in FAULTS for patch in fault.patches)


def corrected(
    op: str, used: Collection[int], on_eager_kernel: Callable[..., Any]
) -> Callable[..., Any]:
    """What to trace in place of an ATen operator. `on_eager_kernel` takes a node for it first."""
    target: Any = names.resolve(op)
    spellings, conditions = _remedies(op)
    # What eager's kernel returns is a copy, so it cannot stand for a view or a size.
    if ".sym_" in op or operators.returns_views(target):
        conditions = []

    def other(name: str) -> Callable[..., Any]:
        return corrected(f"aten.{name}", (), on_eager_kernel)

    def run(*args: Any, **kwargs: Any) -> Any:
        call = Call(target, args, kwargs, used, other)
        if any(condition(call) for condition in conditions):
            return on_eager_kernel(Node(op, ()), *args, **kwargs)
        return spellings[0](call) if spellings else target(*args, **kwargs)

    return run


@functools.cache
def _remedies(op: str) -> tuple[list[Any], list[Any]]:
    overload = op.removeprefix("aten.")
    known_as = {ANY, overload, overload.rpartition(".")[0]}

    def listed(columns: Iterable[Mapping[str, T]]) -> list[T]:
        entries = (entry for column in columns for entry in column.items())
        return [remedy for operators, remedy in entries if known_as & set(operators.split())]

    return listed(f.spelled for f in FAULTS), listed(f.eager for f in FAULTS)
