"""Running a call's forward pass again under eager's autograd, for what the backward graph cannot
give: gradients of gradients, and those of one result with respect to another."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stoker._errors import UnsupportedError
from stoker._report import ledger
from stoker._torch import as_python, autograd

_REASON = "its gradients are differentiated again, or are taken at a result that it also uses"


@dataclass
class Recipe:
    # Dynamo's graph, from `as_python.source_of`.
    source: bytes | None
    # The inputs that it writes to, and whether it draws random numbers.
    written: list[int]
    draws: bool
    # The device that it runs on, and autocast's dtype there if that was on.
    device: str
    autocast: torch.dtype | None
    # For each hidden result, an output that is a view of it.
    views: dict[int, int]

    @functools.cached_property
    def function(self) -> Any:
        assert self.source is not None
        return as_python.function_of(self.source)


class Rerun:
    """Made before the forward graph runs."""

    def __init__(self, name: str, recipe: Recipe, args: Sequence[Any]) -> None:
        self.name, self.recipe, self._args = name, recipe, list(args)
        for place in recipe.written:
            self._args[place] = args[place].clone()
        self._counts = [*map(autograd.write_count, self._args)]
        self._streams = _streams(recipe.device) if recipe.draws else None
        self._ran: tuple[list[Any], Sequence[Any]] | None = None

    def forget(self) -> None:
        self._args, self._ran = [], None

    def gradients(
        self,
        given: Mapping[int, torch.Tensor],
        inputs: Sequence[int] = (),
        results: Sequence[int] = (),
    ) -> Sequence[torch.Tensor | None]:
        """From those of some results, the gradients of these inputs and results."""
        if self.recipe.source is None:
            raise UnsupportedError(
                "a compiled call with a higher-order operator, such as `cond`, has no double"
                " backward. Make that call under torch.compiler.set_stance('force_eager')"
            )
        args, outputs = self._ran = self._ran or self._run()

        def result(place: int) -> torch.Tensor:
            view = self.recipe.views.get(place)
            return outputs[place] if view is None else autograd.base_of(outputs[view])

        return torch.autograd.grad(
            [*map(result, given)],
            [*(args[place] for place in inputs), *map(result, results)],
            [*given.values()],
            retain_graph=True,
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )

    def _run(self) -> tuple[list[Any], Sequence[Any]]:
        recipe, function = self.recipe, self.recipe.function
        if [*map(autograd.write_count, self._args)] != self._counts:
            raise RuntimeError(
                f"an input of {self.name} that is needed for gradient computation has been modified"
                " by an inplace operation or freed by an earlier backward pass"
            )
        ledger.excused(f"{self.name} (backward)", _REASON).eager_calls += 1
        now = self._streams and _streams(recipe.device, self._streams)
        try:
            with (
                torch.enable_grad(),
                torch.autocast(recipe.device, recipe.autocast, bool(recipe.autocast)),
            ):
                # Gradients are taken at views, so that they stop there.
                args = [
                    a.view_as(a) if getattr(a, "requires_grad", False) else a for a in self._args
                ]
                return args, function(*args)
        finally:
            if now:
                _streams(recipe.device, now)


def _streams(device: str, new: list[torch.Tensor] | None = None) -> list[torch.Tensor]:
    """The generators' states, which are then set to the `new` ones."""
    owners: list[Any] = [torch.random, *[torch.cuda] * (device == "cuda")]
    states = [owner.get_rng_state() for owner in owners]
    for owner, state in zip(owners, new or ()):
        owner.set_rng_state(state)
    return states
