"""Joining the results of a forward graph to autograd, with its backward graph as their node."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from stoker._graph import unused
from stoker._graph.model import Graph
from stoker._native import overlap
from stoker._native.dispatch import Dispatcher
from stoker._native.rerun import Recipe, Rerun
from stoker._native.sparse import Gradient
from stoker._targets import Run
from stoker._torch import autograd

_MAX_GRAPHS = 16


@dataclass
class Plan:
    """The forward graph's results are its outputs, hidden bases of those, the tensors that it
    saves and the numbers that it saves. The backward graph takes the numbers, the tensors and then
    the gradients."""

    outputs: int
    first_saved: int
    # How many of the saved tensors, at their end, a hand-written function kept as attributes.
    unchecked: int
    numbers: int
    # The results that have gradients, each with its gradient's dimensions in the order of memory.
    results: dict[int, list[int]]
    # Those of them that are computed from others, with the others. Each comes after its own.
    ancestors: dict[int, list[int]]
    # The inputs that have gradients.
    inputs: list[int]
    # The outputs that are views of another result, and those that are views of an input.
    result_views: dict[int, int]
    input_views: dict[int, int]
    # The outputs that are inputs, and those that have no gradient.
    returned: dict[int, int]
    detached: set[int]
    # Those whose gradients most likely come: the scalars, such as a loss, or else all.
    likely: frozenset[int]
    recipe: Recipe
    # The sparse gradients, by the places of their inputs.
    sparse: dict[int, Gradient] = field(default_factory=dict)


class Gradients:
    """A plan, with a backward graph for each set of results whose gradients have come."""

    def __init__(
        self, plan: Plan, graph: Callable[[], Graph], make: Callable[[Graph], Dispatcher]
    ) -> None:
        self.plan, self._graph, self._make = plan, graph, make
        self._dispatchers: dict[frozenset[int], Dispatcher] = {}

    def dispatcher(self, used: frozenset[int]) -> Dispatcher:
        if (found := self._dispatchers.get(used)) is None:
            graph, results = self._graph(), self.plan.results
            if len(self._dispatchers) >= _MAX_GRAPHS:
                self._dispatchers.clear()
            ends = [
                at
                for at, spec in enumerate(graph.inputs)
                if getattr(spec, "role", "") != "constant"
            ]
            given = ends[len(ends) - len(results) :]
            missing = [at for at, place in zip(given, results) if place not in used]
            graph = unused.without(graph, given, missing) if missing else graph
            found = self._dispatchers.setdefault(used, self._make(graph))
        return found

    def call(self, name: str, forward: Run, args: Sequence[Any]) -> list[Any] | None:
        """The outputs, as eager would have given them. None if `forward` gives that."""
        rerun = Rerun(name, self.plan.recipe, args)
        with torch.no_grad():
            if (results := forward(list(args))) is None:
                return None
        torch.autograd.graph.increment_version([args[at] for at in self.plan.recipe.written])
        plan, joined = self.plan, list(results[: self.plan.first_saved])
        call = _Call(self, rerun)
        inputs = [args[place] for place in plan.inputs]
        for place, result in zip(plan.results, _Graph.apply((call, results), *inputs)):  # type: ignore[no-untyped-call]
            joined[place] = result
        for place, others in plan.ancestors.items():
            earlier = [joined[other] for other in others]
            joined[place] = _Later.apply(call, place, joined[place], call.bystander, *earlier)  # type: ignore[no-untyped-call]
        for place in {other for others in plan.ancestors.values() for other in others}:
            call.watched[place] = weakref.ref(joined[place]), autograd.hooks_of(joined[place])
        # Made here, so that autograd knows of a later write to a view or to its base.
        for place, base in sorted(plan.result_views.items(), key=lambda v: v[0] in plan.detached):
            source = joined[base].detach() if place in plan.detached else joined[base]
            joined[place] = _view(source, results[place])
        for place, base in plan.input_views.items():
            source = args[base]
            if place in plan.detached and source.requires_grad:
                source = source.detach()
            joined[place] = _view(source, results[place])
        for place, source in plan.returned.items():
            joined[place] = args[source]
        return joined[: plan.outputs]


def _view(base: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return base.as_strided(like.shape, like.stride(), like.storage_offset())


class _Call:
    """What the nodes of one call share.

    The backward graph carries a gradient from one result through another by itself. Where someone
    may be looking at the other, `_Later` sends it that gradient too, and it is taken off again
    before the graph runs.
    """

    def __init__(self, gradients: Gradients, rerun: Rerun) -> None:
        self.gradients, self.rerun = gradients, rerun
        # The results that others are computed from, each with its hooks.
        self.watched: dict[int, tuple[weakref.ref[torch.Tensor], dict[int, Any]]] = {}
        # What has been sent to each of those, in each backward pass.
        self.sent: dict[tuple[int, int], torch.Tensor] = {}
        if gradients.plan.ancestors:
            # Only a pass that asks for no particular gradients goes on to this tensor.
            self.bystander = torch.empty(0, device="cpu", requires_grad=True).view(0)

    def is_looked_at(self, places: list[int]) -> bool:
        watched = (self.watched[place] for place in places)
        is_usual = autograd.will_run(self.bystander.grad_fn) or autograd.wants_only_leaves()
        return not is_usual or any(
            hooks or getattr(result(), "retains_grad", False) for result, hooks in watched
        )

    def own(self, place: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
        """What has come for a result from outside the call."""
        sent = self.sent.pop((autograd.this_pass(), place), None) if self.sent else None
        if sent is None or gradient is None:
            return gradient if sent is None else -sent
        rest = gradient - sent
        return rest if rest.requires_grad or bool(rest.any()) else None


class _Later(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, place: int, result: torch.Tensor, *_: Any) -> torch.Tensor:
        ctx.call, ctx.place = call, place
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[Any, ...]:
        call: _Call = ctx.call
        others, own = call.gradients.plan.ancestors[ctx.place], call.own(ctx.place, gradient)
        found: Sequence[Any] = [None] * len(others)
        if own is not None and call.is_looked_at(others):
            found = call.rerun.gradients({ctx.place: own}, results=others)
            for other, sent in zip(others, found):
                if sent is not None:
                    earlier = call.sent.get(key := (autograd.this_pass(), other))
                    # A copy, since autograd may add to its own in place.
                    call.sent[key] = sent.clone() if earlier is None else earlier + sent
        return None, None, own, None, *found


class _Graph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Any, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The forward graph has run already."""
        ctx.call, results = given
        plan: Plan = ctx.call.gradients.plan
        end = len(results) - plan.numbers
        outputs = [results[place].detach() for place in plan.results]
        ctx.numbers, ctx.layouts = results[end:], [(o.shape, o.dtype, o.device) for o in outputs]
        # Autograd distrusts views that were made without gradients, as an uncompiled graph's are.
        checked = results[plan.first_saved : end - plan.unchecked]
        ctx.save_for_backward(
            *(each if each is None else each.detach() for each in checked),
            # As in eager, a later write to one of these is no error.
            *(each.data for each in results[end - plan.unchecked : end]),
        )
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        call: _Call = ctx.call
        plan, saved = call.gradients.plan, ctx.saved_tensors
        own = [g if at in plan.ancestors else call.own(at, g) for at, g in zip(plan.results, given)]
        used = {place: found for place, found in zip(plan.results, own) if found is not None}
        if not used:
            gradients: Sequence[Any] = [None] * len(plan.inputs)
        elif torch.is_grad_enabled():
            # The backward graph has no gradient of its own.
            gradients = call.rerun.gradients(used, inputs=plan.inputs)
        else:
            dispatcher = call.gradients.dispatcher(frozenset(used))
            args = [*ctx.numbers, *saved, *map(_dense, own, plan.results.values(), ctx.layouts)]
            is_plain = all(map(overlap.is_plain, used.values()))
            found = dispatcher(args) if is_plain else dispatcher.eagerly(args)
            made = {place: each.made(found) for place, each in plan.sparse.items()}
            gradients = [made.get(place, found[place]) for place in plan.inputs]
        if not autograd.keeps_graph():
            call.rerun.forget()
        return None, *gradients


def _dense(gradient: torch.Tensor | None, order: list[int], layout: Any) -> torch.Tensor:
    """A gradient in the layout that the backward graph was traced with."""
    sizes, dtype, device = layout
    if gradient is not None:
        lazy = gradient.is_conj() or gradient.is_neg()
        if not overlap.is_plain(gradient) or (
            gradient.permute(order).is_contiguous() and not gradient.storage_offset() and not lazy
        ):
            return gradient
    dense = torch.empty_permuted(sizes, order, dtype=dtype, device=device)
    # The values of one that is missing are never read.
    return dense if gradient is None else dense.copy_(gradient)
