"""Checks and kernels of eager's that torch loses while it traces."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._higher_order_ops import effects

from stoker._torch import resizing, symbols, versions
from stoker._torch.patches import patching

aten = torch.ops.aten
# Operators that refuse some values of an index or a label, and those that refuse a zero integer.
_CHECKING = (
    *("index", "gather", "scatter", "take", "put", "embedding.", "_embedding_bag", "max_unpool"),
    *("nll_loss_forward", "nll_loss2d_forward", "masked_scatter", "binary_cross_entropy."),
    *("multi_margin_loss.", "multilabel_margin_loss_forward"),
)
_DIVIDING = ("div.", "floor_divide", "remainder", "fmod")


@contextlib.contextmanager
def kept() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(resizing.kept_whole())
        if not versions.since(13):
            # It has no result, so only an effect keeps it in a graph.
            handle = effects._register_effectful_op(
                "aten::_linalg_check_errors", effects._EffectType.ORDERED
            )
            stack.callback(handle.destroy)
        if not versions.since(12):
            one_hot, key = aten.one_hot.default, torch._C.DispatchKey.CompositeImplicitAutograd
            stack.callback(one_hot._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(one_hot.py_kernels, {key: _one_hot}))
            one_hot._dispatch_cache.clear()
        yield


@patching(fx.Node, "is_impure")
def of_unused_results(is_impure: Any) -> Any:
    """An operator whose result nothing uses still has its error to raise. So it is kept wherever
    one that draws random numbers would be."""

    def is_kept(node: fx.Node, impure_random: bool = True) -> bool:
        return is_impure(node, impure_random) or (impure_random and _may_refuse(node))

    return is_kept


def _may_refuse(node: fx.Node) -> bool:
    """Whether it is an operator of the forward pass that raises for some values."""
    result, is_backward = node.meta.get("val"), node.meta.get("partitioner_tag") == "is_backward"
    if node.op != "call_function" or is_backward or not isinstance(result, torch.Tensor):
        return False
    # One with several results is kept through its first.
    call: Any = node.args[0] if node.target is operator.getitem and node.args[1] == 0 else node
    name = str(call.target).removeprefix("aten.")
    if name.startswith(_DIVIDING):
        by_number = not isinstance(node.args[1], fx.Node) and node.args[1] != 0
        return not (by_number or result.is_floating_point() or result.is_complex())
    return name.startswith(_CHECKING) and not symbols.symbols_from_data(result)


def _one_hot(labels: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    count = labels.max().item() + 1 if num_classes == -1 else num_classes
    aten._assert_async.msg(((labels >= 0) & (labels < count)).all(), "a class is out of range")
    return (labels[..., None] == torch.arange(count, device=labels.device)).long()
