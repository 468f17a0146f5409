"""Checks and kernels of eager's that torch loses while it traces."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
from torch._higher_order_ops import effects

from stoker._torch import resizing, versions

aten = torch.ops.aten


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
            operator, key = aten.one_hot.default, torch._C.DispatchKey.CompositeImplicitAutograd
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(operator.py_kernels, {key: _one_hot}))
            operator._dispatch_cache.clear()
        yield


def _one_hot(labels: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    count = labels.max().item() + 1 if num_classes == -1 else num_classes
    aten._assert_async.msg(((labels >= 0) & (labels < count)).all(), "a class is out of range")
    return (labels[..., None] == torch.arange(count, device=labels.device)).long()
