"""The form of a row in the table of faults."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from stoker._fx import interpret
from stoker._torch import operators
from stoker._torch.patches import Patch


@dataclass(frozen=True)
class Call:
    """A call of an ATen operator on fake tensors."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Where the operator has several results, the places of those that the graph reads.
    used: Collection[int]
    # Another operator, such as "add.Tensor", with its own remedies.
    corrected: Callable[[str], Callable[..., Any]]

    def __getitem__(self, name: str) -> Any:
        """An argument by its name in the schema, however it was passed. None if there is none."""
        for place, argument in enumerate(operators.arguments(self.op)):
            if argument.name == name:
                given = self.args[place:] or [self.kwargs.get(name, argument.default_value)]
                return given[0]
        return None

    def values(self) -> list[Any]:
        return interpret.flatten([self.args, list(self.kwargs.values())])

    def tensors(self) -> list[torch.Tensor]:
        return [value for value in self.values() if isinstance(value, torch.Tensor)]

    def run(self, /, **changed: Any) -> Any:
        """The operator's result, with some arguments replaced."""
        names = [argument.name for argument in operators.arguments(self.op)]
        args = [changed.pop(name, value) for name, value in zip(names, self.args)]
        return self.op(*args, **self.kwargs | changed)


Spelling = Callable[[Call], Any]
Condition = Callable[[Call], bool]
# Stands for every operator, in `Fault.eager`.
ANY = "*"


@dataclass(frozen=True)
class Fault:
    """One way in which generated code would differ from eager, and its remedy.

    Operators are named without `aten.`, with spaces between: "gather" is every overload of it, and
    "div.Tensor_mode" is one.
    """

    # The name of its programs in tests/targets/test_faults.py.
    test: str
    reason: str
    # Operators that are spelled with others.
    spelled: Mapping[str, Spelling] = field(default_factory=dict)
    # Operators that native code runs on eager's kernel, if the condition holds.
    eager: Mapping[str, Condition] = field(default_factory=dict)
    # Inductor's options, and changes to its code.
    config: Mapping[str, Any] = field(default_factory=dict)
    patches: tuple[Patch, ...] = ()
    # Flags for the C++ compiler, on generated code.
    flags: tuple[str, ...] = ()


def always(_: Call) -> bool:
    return True
