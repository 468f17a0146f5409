"""Watching what becomes of the gradients of a call that ran eagerly."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from stoker._log import warn_once
from stoker._report.ledger import Row
from stoker._tracing.cases import describe


def on_double_backward(result: Any, report: Callable[[], object]) -> None:
    for node in _nodes(result):
        node.register_prehook(lambda _: report() and None if torch.is_grad_enabled() else None)


def _nodes(result: Any) -> list[Any]:
    return [each.grad_fn for each in describe((result,), {})[1] if each.grad_fn is not None]


def no_grad(row: Row, function: Any, given: tuple[Any, Any], result: Any) -> None:
    """Only once the result has gone without a backward pass: people train in eval mode too."""

    def on_backward(_: object) -> None:
        hint.detach()

    model = getattr(function, "__self__", function)
    if not isinstance(model, torch.nn.Module) or model.training:
        return
    if (nodes := _nodes(result)) and not any(
        tensor.requires_grad for tensor in describe(*given)[1]
    ):
        cause = f"{row.name} is in eval mode, yet it computes gradients that nothing uses"
        message = f"{cause}; inference is faster under torch.no_grad()"
        hint = weakref.finalize(on_backward, warn_once, cause, message, row.where)
        hint.atexit = False
        for node in nodes:
            node.register_prehook(on_backward)
