"""A random program, as lines of Python, and running it eagerly."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch

from fuzzing.inputs import Input
from fuzzing.state import State, attempt

FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
NAMESPACE = {"torch": torch, "F": torch.nn.functional, "nan": torch.nan, "inf": torch.inf, **FLOATS}
NAMESPACE |= {"math": math, "attempt": attempt}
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
    # Outputs that the loss leaves out, and outputs whose own gradients are asked for.
    unused: tuple[str, ...] = ()
    watched: tuple[str, ...] = ()
    # Whether the gradients are differentiated in turn.
    twice: bool = False

    @property
    def has_gradients(self) -> bool:
        return any(each.needs_gradient for each in self.inputs)

    @property
    def has_state(self) -> bool:
        return any(re.search(r"\bs\.", step.text) for step in self.steps)

    @property
    def may_break(self) -> bool:
        """Whether running it uncompiled is a right answer."""
        catches = any(step.text.startswith(("attempt(", "assert ")) for step in self.steps)
        return bool(catches or self.has_state or self.watched or self.twice)

    def arguments(
        self, sizes: Mapping[int, int] = {}, special: Sequence[str] = (), extreme: bool = False
    ) -> list[torch.Tensor]:
        return [each.make(self.seed, sizes, each.name in special, extreme) for each in self.inputs]

    def leaves(self, args: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Detached, or a write would make the caller's tensor a part of autograd's graph."""
        if not self.has_gradients:
            return list(args)
        return [arg.detach().requires_grad_(x.needs_gradient) for x, arg in zip(self.inputs, args)]

    def __call__(
        self, *args: torch.Tensor, nudge: Nudge | None = None, names: Mapping[str, Any] = NAMESPACE
    ) -> list[torch.Tensor]:
        """The outputs, what the state holds, and then the gradients."""
        leaves, state = self.leaves(args), State()
        scope = {**names, "s": state} | {each.name: arg for each, arg in zip(self.inputs, leaves)}
        with torch.enable_grad():
            for step in self.steps:
                step.run(scope, nudge)
            return results([Run(self, leaves, [scope[name] for name in self.outputs], state)])[0]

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
        rest = (self.outputs, self.symbolic, self.freeze, self.unused, self.watched, self.twice)
        lines += [f"        {', '.join(map(str, rest))},", "    )"]
        return "\n".join([*lines, "    assert not check([program]).findings"])


def _spelled(item: Any) -> str:
    values = [(field, getattr(item, field.name)) for field in fields(item)]
    given = [
        repr(value) if place < 3 else f"{field.name}={value!r}"
        for place, (field, value) in enumerate(values)
        if value != field.default
    ]
    return f"{type(item).__name__}({', '.join(given)})"


class Run(NamedTuple):
    """A program after its forward pass."""

    program: Program
    args: list[torch.Tensor]
    outputs: list[torch.Tensor]
    state: State

    def loss_terms(self) -> list[torch.Tensor]:
        named = zip(self.program.outputs, self.outputs)
        return [out for name, out in named if out.requires_grad and name not in self.program.unused]

    def sources(self) -> list[torch.Tensor]:
        program = self.program
        watched = (
            out for name, out in zip(program.outputs, self.outputs) if name in program.watched
        )
        leaves = (arg for each, arg in zip(program.inputs, self.args) if each.needs_gradient)
        return [*leaves, *(out for out in watched if out.requires_grad)]


def results(runs: Sequence[Run]) -> list[list[torch.Tensor]]:
    """Programs that ran as one graph share one backward pass."""
    sources = [run.sources() for run in runs]
    terms, twice = [t for run in runs for t in run.loss_terms()], any(r.program.twice for r in runs)
    first = _gradients(terms, sources, twice)
    slopes = (g for run, found in zip(runs, first) if run.program.twice for g in found)
    second = _gradients([g for g in slopes if g.requires_grad], sources) if twice else first
    return [
        [
            out.detach() if out.requires_grad else out
            for out in (
                *run.outputs,
                *(run.state.tensors() if run.program.has_state else ()),
                *once,
                *again * run.program.twice,
            )
        ]
        for run, once, again in zip(runs, first, second)
    ]


def _gradients(
    outputs: list[torch.Tensor], sources: list[list[torch.Tensor]], again: bool = False
) -> list[list[torch.Tensor]]:
    """A source that no output depends on has zeros."""
    flat = [source for group in sources for source in group]
    options = {"create_graph": again, "materialize_grads": True}
    found = iter(
        torch.autograd.grad(outputs, flat, _weights(outputs), **options)
        if outputs
        else map(torch.zeros_like, flat)
    )
    return [[next(found) for _ in group] for group in sources]


def _weights(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Unequal, so that a gradient which lands in the wrong place shows."""
    return [(torch.arange(out.numel()) % 4 + 1).view(out.shape).to(out.dtype) for out in outputs]


def gradients_of(outputs: list[torch.Tensor], leaves: list[torch.Tensor]) -> list[torch.Tensor]:
    if not outputs:
        return []
    found = torch.autograd.grad(outputs, leaves, _weights(outputs), allow_unused=True)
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
