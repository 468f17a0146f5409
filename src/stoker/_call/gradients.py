"""Joining the results of a forward graph to autograd, with its backward graph as their node."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stoker._errors import UnsupportedError
from stoker._native import overlap
from stoker._native.dispatch import Dispatcher
from stoker._tracing.record import Backward


def attach(
    plan: Backward, backward: Callable[[], Dispatcher], args: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    """The outputs, as eager would have given them."""
    inputs = [args[place] for place in plan.inputs]
    joined = list(results[: plan.first_saved])
    attached = _Graph.apply((plan, backward, results), *inputs)  # type: ignore[no-untyped-call]
    for place, result in zip(plan.results, attached):
        joined[place] = result
    # Made here, so that autograd knows of a later write to a view or to its base.
    for place, base in sorted(plan.result_views.items(), key=lambda view: view[0] in plan.detached):
        source = joined[base].detach() if place in plan.detached else joined[base]
        joined[place] = _view(source, results[place])
    for place, base in plan.input_views.items():
        source = args[base].detach() if args[base].requires_grad else args[base]
        joined[place] = _view(source, results[place])
    return joined[: plan.outputs]


def _view(base: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return base.as_strided(like.shape, like.stride(), like.storage_offset())


class _Graph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The forward graph has run already."""
        ctx.plan, ctx.dispatcher, results = call
        end = len(results) - ctx.plan.numbers
        outputs = [results[place].detach() for place in ctx.plan.results]
        ctx.numbers, ctx.layouts = results[end:], [(out.shape, out.dtype) for out in outputs]
        # The last one leads back to the inputs, for a backward pass that is itself differentiated.
        anchor = torch.empty(0, dtype=torch.float32, device="cpu")
        ctx.save_for_backward(*results[ctx.plan.first_saved : end], anchor)
        ctx.set_materialize_grads(False)
        return *outputs, anchor

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        plan: Backward = ctx.plan
        *saved, anchor = ctx.saved_tensors
        used = {place for place, gradient in zip(plan.results, given) if gradient is not None}
        dispatcher: Dispatcher = ctx.dispatcher()
        with torch.no_grad():
            dense = [*map(_dense, given, plan.results.values(), ctx.layouts)]
            args = [*ctx.numbers, *saved, *dense]
            if all(map(overlap.is_plain, dense)):
                found = dispatcher(args)
            else:
                dispatcher.variants or dispatcher.bind()
                dispatcher.resolver.row.count_eager()
                found = dispatcher.uncompiled([*args, *dispatcher.constants])
        # As in eager, what only unused outputs depend on has no gradient, rather than one of zeros.
        gradients = [
            found[place] if sources & used or not sources else None
            for place, sources in plan.inputs.items()
        ]
        if torch.is_grad_enabled():
            return None, *_Once.apply(gradients, anchor, *given)  # type: ignore[no-untyped-call]
        return None, *gradients


def _dense(
    gradient: torch.Tensor | None, order: list[int], layout: tuple[torch.Size, torch.dtype]
) -> torch.Tensor:
    """A gradient in the layout that the backward graph was traced with."""
    sizes, dtype = layout
    if gradient is None:
        return torch.empty_permuted(sizes, order, dtype=dtype, device="cpu").zero_()
    if not overlap.is_plain(gradient):
        return gradient
    lazy = gradient.is_conj() or gradient.is_neg()
    if gradient.permute(order).is_contiguous() and not gradient.storage_offset() and not lazy:
        return gradient
    return torch.empty_permuted(sizes, order, dtype=dtype, device="cpu").copy_(gradient)


class _Once(torch.autograd.Function):
    """Gradients that raise if they are differentiated, since they would pass for constants."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Any], *_: Any) -> tuple[Any, ...]:
        return tuple(None if gradient is None else gradient.detach() for gradient in gradients)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise UnsupportedError(
            "compiled code has no double backward. Make the call whose gradients you differentiate"
            " under torch.compiler.set_stance('force_eager')"
        )
