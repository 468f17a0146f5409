"""What torch knows of an operator."""

import functools
import importlib
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload

__all__ = ["HigherOrderOperator", "OpOverload", "OperatorBase"]

_HIGHER_ORDER_MODULES = {
    "cond": "torch._higher_order_ops.cond",
    "while_loop": "torch._higher_order_ops.while_loop",
    "while_loop_stack_output": "torch._higher_order_ops.while_loop",
    "auto_functionalized": "torch._higher_order_ops.auto_functionalize",
    "auto_functionalized_v2": "torch._higher_order_ops.auto_functionalize",
    "with_effects": "torch._higher_order_ops.effects",
    "run_and_save_rng_state": "torch._prims.rng_prims",
    "run_with_rng_state": "torch._prims.rng_prims",
}


def register_higher_order(name: str) -> None:
    importlib.import_module(_HIGHER_ORDER_MODULES[name])


def short_name(op: Any) -> str:
    """Without its namespace and overload."""
    return str(op._opname)


def arguments(op: Any) -> list[Any]:
    """Each has a `name`, a `default_value` and `alias_info`."""
    return list(op._schema.arguments)


def results(op: Any) -> list[str]:
    """Their names, which are mostly empty."""
    return [result.name for result in op._schema.returns]


def writes(op: Any) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


def returns_views(op: Any) -> bool:
    return any(result.alias_info for result in op._schema.returns)


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether a CPU runs it as other operators."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    exists = torch._C._dispatch_has_kernel(op.name())
    return bool(exists and has("CompositeImplicitAutograd") and not has("CPU"))
