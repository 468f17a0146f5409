"""A program under construction. Each step is tried on real tensors before it is kept."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuzzing.inputs import Input
from fuzzing.program import FLOATS, NAMESPACE, Step
from fuzzing.state import State

INTEGERS = (
    torch.int64,
    torch.int64,
    torch.int32,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
)
DTYPES = (*[torch.float32] * 14, *FLOATS.values(), torch.bfloat16, *INTEGERS, torch.bool)
# Around the widths of vectors, and the lengths at which Inductor unrolls a loop.
SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17, 19, 32, 33, 40)
_MOST_ELEMENTS = 60_000
# What programs do only on request, since stoker may rightly answer it by running uncompiled.
FEATURES = ("state", "exceptions", "partial-losses", "intermediates", "double-backward")


class Unfit(Exception):
    """The step that was drawn does not suit the values that there are."""


class Value:
    """A variable of the program. It formats as its name."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.tensor = name, tensor
        self.shape, self.dtype, self.rank = tuple(tensor.shape), tensor.dtype, tensor.dim()

    def __str__(self) -> str:
        return self.name

    def shares_memory(self, other: "Value") -> bool:
        return self.tensor.untyped_storage()._cdata == other.tensor.untyped_storage()._cdata


class Builder(random.Random):
    def __init__(self, seed: int, gradients: bool, weights: bool) -> None:
        super().__init__(seed)
        self.number, self.gradients, self.weights = seed, gradients, weights
        self.inputs: list[Input] = []
        self.steps: list[Step] = []
        self.values: list[Value] = []
        self.scope: dict[str, Any] = {**NAMESPACE, "s": State()}

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def one_of(self, *choices: Any) -> Any:
        return self.choice(choices)

    def word(self, words: str) -> str:
        return self.choice(words.split())

    def dim(self, value: Value) -> int:
        return self.randrange(-value.rank, value.rank)

    def dims(self, value: Value) -> list[int]:
        return self.sample(range(value.rank), self.randint(1, value.rank))

    def dtype_name(self) -> str:
        dtype = self.choice((*FLOATS.values(), *DTYPES[12:]))
        return next((name for name, each in FLOATS.items() if each == dtype), str(dtype))

    def shape(self, rank: int) -> tuple[int, ...]:
        sizes = [self.choice(SIZES if rank < 4 else SIZES[:-3]) for _ in range(rank)]
        if rank and self.chance(0.1):
            sizes[self.randrange(rank)] = self.one_of(0, 64, 130, 1100 if rank < 3 else 1)
        return tuple(sizes)

    def new(self, shape: Sequence[int], dtype: torch.dtype | None = None, **facts: Any) -> Value:
        """A further input."""
        dtype, rank = dtype or self.choice(DTYPES), len(shape)
        if torch.Size(shape).numel() > _MOST_ELEMENTS:
            raise Unfit
        if self.chance(0.35):
            facts["order"] = tuple(self.sample(range(rank), rank))
        if self.chance(0.15) and facts.get("values") != "unique":
            facts["quirk"] = self.word("gaps offset expanded")
        facts.setdefault("values", "far" if self.chance(0.08) else "normal")
        facts.setdefault("needs_gradient", self.gradients and dtype.is_floating_point)
        made = Input(f"x{len(self.inputs)}", dtype, tuple(shape), **facts)
        self.inputs.append(made)
        tensor = made.make(self.number).requires_grad_(made.needs_gradient)
        self.scope[made.name] = tensor
        return Value(made.name, tensor)

    def weight(
        self, shape: Sequence[int], like: Value, values: str = "normal", **facts: Any
    ) -> Value:
        return self.new(shape, like.dtype, values=values, is_weight=self.weights, **facts)

    def index(self, shape: Sequence[int], bound: int, unique: bool = False) -> Value:
        if not bound:
            raise Unfit
        return self.new(shape, torch.int64, values="unique" if unique else "index", bound=bound)

    def pick(self, suits: Callable[[Value], Any] = lambda _: True) -> Value:
        """A value that there is, and most likely a late one."""
        found = [value for value in self.values if suits(value)]
        if not found:
            raise Unfit
        return found[-1] if self.chance(0.6) else self.choice(found)

    def ranked(self, least: int = 1, most: int = 9) -> Value:
        return self.pick(lambda value: least <= value.rank <= most)

    def floating(self, least: int = 0, most: int = 9) -> Value:
        return self.pick(lambda v: v.dtype.is_floating_point and least <= v.rank <= most)

    def shaped(self, shape: Sequence[int], dtype: torch.dtype, **facts: Any) -> Value:
        """A value of just this kind: one that there is, or a new input."""
        found = [v for v in self.values if (v.shape, v.dtype) == (tuple(shape), dtype)]
        return self.choice(found) if found and self.chance(0.6) else self.new(shape, dtype, **facts)

    def partner(self, value: Value, same_dtype: bool = False, **facts: Any) -> Value:
        """A value that broadcasts to this one."""
        shape = list(value.shape)
        if self.chance(0.35):
            shape = [
                1 if self.chance(0.4) else size for size in shape[self.randint(0, len(shape)) :]
            ]
        dtype = value.dtype if same_dtype or self.chance(0.8) else self.choice(DTYPES)
        return self.shaped(shape, dtype, **facts)

    def scalar(self, value: Value) -> Any:
        if value.dtype.is_floating_point or self.chance(0.1):
            return self.one_of(0, 1, 2, -3, 0.0, 1.0, 0.1, 0.5, -1.5, 7.25)
        return self.one_of(0, 1, -1, 2, 3, -7, 100, 1000, 65599)

    def attempt(self, draw: Callable[["Builder"], str], accuracy: str, writes: bool) -> None:
        """Keep the step if eager takes it."""
        count, name = len(self.inputs), "" if writes else f"v{len(self.steps)}"
        try:
            step = Step(name, draw(self), accuracy)
            step.run(self.scope)
            if name and self.scope[name].numel() > _MOST_ELEMENTS:
                raise Unfit
        except (
            Unfit,
            RuntimeError,
            LookupError,
            ValueError,
            TypeError,
            ArithmeticError,
            AssertionError,
        ):
            del self.inputs[count:]
            return
        self.steps.append(step)
        plain = [x.name for x in self.inputs[count:] if not x.bound and not x.is_weight]
        self.values += [Value(each, self.scope[each]) for each in (*plain, name) if each]
