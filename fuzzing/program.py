"""A random program, as lines of Python, and running it eagerly."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch

from fuzzing.inputs import Input

FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
NAMESPACE = {"torch": torch, "F": torch.nn.functional, "nan": torch.nan, "inf": torch.inf, **FLOATS}
Nudge = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Step:
    """`name = text`, or a write in place if there is no name."""

    name: str
    text: str
    # "exact": any correct code gives the same bits. "rounds": the last bits of the result may
    # differ. "adds": terms are added in any order, so the error is relative to the operands.
    accuracy: str = "exact"

    def __str__(self) -> str:
        return f"{self.name} = {self.text}" if self.name else self.text

    def operands(self) -> list[str]:
        return list(dict.fromkeys(re.findall(r"\b[xv]\d+\b", self.text)))

    def run(self, scope: dict[str, Any], nudge: Nudge | None = None) -> None:
        if nudge is None or self.accuracy == "exact":
            exec(_compiled(str(self)), scope)
            return
        operands = self.operands()[0 if self.name else 1 :] if self.accuracy == "adds" else []
        inner = scope | {name: nudge(scope[name]) for name in operands}
        exec(_compiled(str(self)), inner)
        if self.name:
            scope[self.name] = nudge(inner[self.name])


@dataclass(frozen=True)
class Program:
    seed: int
    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    # The sizes that are symbols, each with a second value to try.
    symbolic: tuple[tuple[int, int], ...] = ()
    freeze: bool = False

    def arguments(
        self, sizes: Mapping[int, int] = {}, special: Sequence[str] = ()
    ) -> list[torch.Tensor]:
        return [each.make(self.seed, sizes, each.name in special) for each in self.inputs]

    def __call__(
        self, *args: torch.Tensor, nudge: Nudge | None = None, names: Mapping[str, Any] = NAMESPACE
    ) -> list[torch.Tensor]:
        """The outputs, and then the gradients."""
        scope, leaves = dict(names), []
        if any(each.needs_gradient for each in self.inputs):
            # A write would otherwise make the caller's tensor a part of autograd's graph.
            args = tuple(arg.detach() for arg in args)
        with torch.enable_grad():
            for each, arg in zip(self.inputs, args):
                scope[each.name] = arg.requires_grad_() if each.needs_gradient else arg
                leaves += [scope[each.name]] if each.needs_gradient else []
            for step in self.steps:
                step.run(scope, nudge)
            outputs = [scope[name] for name in self.outputs]
            gradients = gradients_of([out for out in outputs if out.requires_grad], leaves)
        return [out.detach() if out.requires_grad else out for out in (*outputs, *gradients)]

    def in_float64(self, *args: torch.Tensor) -> list[torch.Tensor]:
        """The results, and then the inputs as they are left, with every float a float64."""
        wide = [arg.double() if arg.is_floating_point() else arg for arg in args]
        with _default_dtype(torch.float64):
            return self(*wide, names=NAMESPACE | dict.fromkeys(FLOATS, torch.float64)) + wide

    def as_test(self) -> str:
        """Source that fails for as long as the fault is there."""
        lines = ["def test_program():", "    program = Program(", f"        {self.seed},"]
        for group in (self.inputs, self.steps):
            lines += ["        (", *(f"            {_spelled(x)}," for x in group), "        ),"]
        lines += [f"        {self.outputs}, {self.symbolic}, freeze={self.freeze},", "    )"]
        return "\n".join([*lines, "    assert not check([program]).findings"])


def _spelled(item: Any) -> str:
    values = [(field, getattr(item, field.name)) for field in fields(item)]
    given = [
        repr(value) if place < 3 else f"{field.name}={value!r}"
        for place, (field, value) in enumerate(values)
        if value != field.default
    ]
    return f"{type(item).__name__}({', '.join(given)})"


def gradients_of(outputs: list[torch.Tensor], leaves: list[torch.Tensor]) -> list[torch.Tensor]:
    if not outputs:
        return []
    # Unequal weights, so that a gradient which lands in the wrong place shows.
    weights = [(torch.arange(out.numel()) % 4 + 1).view(out.shape).to(out.dtype) for out in outputs]
    found = torch.autograd.grad(outputs, leaves, weights, allow_unused=True)
    return [gradient for gradient in found if gradient is not None]


@functools.lru_cache(4096)
def _compiled(line: str) -> Any:
    return compile(line, "<program>", "exec")


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
