"""Operators and literals, between their names in a graph and torch's objects."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stoker._errors import UnsupportedError
from stoker._graph import ops
from stoker._graph.model import Arg, Complex, Enum, Node, Op, Ref
from stoker._torch.operators import (
    HigherOrderOperator,
    OpOverload,
    arguments,
    register_higher_order,
)


def resolve(name: str) -> Callable[..., Any]:
    """The operator of this name, which the caller has checked against the allow-list."""
    first, *rest = name.split(".")
    found: Any = torch.ops
    if name in ops.PYTHON_OPS:
        return getattr(importlib.import_module(first), rest[0])  # type: ignore[no-any-return]
    if first == "higher_order":
        register_higher_order(rest[0])
    elif first == "stoker":
        importlib.import_module("stoker._torch.recurrent.operators")
    try:
        found = functools.reduce(getattr, (first, *rest), found)
    except AttributeError:
        found = None
    if not isinstance(found, OpOverload | HigherOrderOperator):
        raise UnsupportedError(f"the operator {name} is not registered in this process")
    return found


def is_random(op: str) -> bool:
    # These carry the tag for their dropout, which they refuse on a CPU.
    if op not in ops.tensor_ops() or "attention_for_cpu" in op or "mkldnn_rnn" in op:
        return False
    return torch.Tag.nondeterministic_seeded in resolve(op).tags  # type: ignore[attr-defined]


def draws(node: Node) -> bool:
    """A GPU's attention carries the tag of a random operator whatever its dropout."""
    return is_random(node.op) and ("attention" not in node.op or argument(node, "dropout_p") != 0)


def argument(node: Node, name: str) -> Any:
    """By its name in the operator's schema, however it was passed. None if there is none."""
    for place, each in enumerate(arguments(resolve(node.op))):
        if each.name == name:
            return (node.args[place:] or [node.kwargs.get(name, each.default_value)])[0]
    return None


@functools.cache
def _python_names() -> dict[Any, str]:
    return {resolve(name): name for name in sorted(ops.PYTHON_OPS)}


def op_name(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target)
    if isinstance(target, HigherOrderOperator):
        return f"higher_order.{target.name()}"
    if target in _python_names():
        return _python_names()[target]
    raise UnsupportedError(f"the operator {getattr(target, '__name__', target)} is not supported")


def enum_name(value: object) -> str:
    name = value.type if isinstance(value, torch.device) else str(value).removeprefix("torch.")
    if name not in ops.ENUMS:
        raise UnsupportedError(f"{type(value).__name__} {name} is not supported")
    return name


def to_literal(value: object) -> Arg:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise UnsupportedError("an int argument does not fit in 64 bits")
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, complex):
        return Complex(float(value.real), float(value.imag))
    if isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format):
        return Enum(enum_name(value))
    if isinstance(value, OpOverload):
        return Op(op_name(value))
    raise UnsupportedError(f"an argument of type {type(value).__name__} is not supported")


def templated(
    op: str, args: Sequence[Any], kwargs: dict[str, Any], place_of: Callable[[Any], int | None]
) -> Node:
    """A call as a node. `place_of` numbers the values that are known only at run time."""

    def arg(value: Any) -> Arg:
        if isinstance(value, list | tuple):
            return tuple(map(arg, value))
        if isinstance(value, Op):
            return value
        place = place_of(value)
        return to_literal(value) if place is None else Ref(place)

    return Node(op, tuple(map(arg, args)), {name: arg(value) for name, value in kwargs.items()})


def from_literal(arg: Arg) -> Any:
    if isinstance(arg, Complex):
        return complex(arg.real, arg.imag)
    if isinstance(arg, Enum):
        return torch.device(arg.name) if arg.name in ops.DEVICES else getattr(torch, arg.name)
    if isinstance(arg, Op):
        return resolve(arg.name)
    return arg
