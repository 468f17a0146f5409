"""The tree of C++ checks that Dynamo builds for its guards, recorded call by call."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import guards as dynamo_guards

from stoker._errors import UnsupportedError
from stoker._torch.patches import replaced

_C: Any = torch._C
_MANAGERS = [getattr(_C._dynamo.guards, f"{kind}GuardManager") for kind in ("", "Root", "Dict")]
_RELATIONS = ("object_aliasing", "no_tensor_aliasing", "storage_overlapping", "symbolic_shape")


@dataclass
class Value:
    """A value that the guards reach, with what they check of it."""

    accessor: str
    arguments: dict[str, Any]
    children: list["Value"] = field(default_factory=list)
    leaves: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list)
    variable: str = ""


class Recording:
    def __init__(self) -> None:
        self.root = Value("root", {})
        self.expressions: list[str] = []
        self.relations: list[tuple[str, tuple[Any, ...]]] = []
        self._values: dict[int, tuple[object, Value]] = {}

    def value_of(self, manager: object) -> Value:
        return self._values[id(manager)][1] if id(manager) in self._values else self.root

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind in _MANAGERS:
                for name, method in list(vars(kind).items()):
                    accesses = name.endswith("_manager") and name != "clone_manager"
                    if accesses or name.startswith("add_"):
                        stack.enter_context(replaced(kind, name, self._spy(name, method)))
            for name in _RELATIONS:
                note = lambda *args, name=name: self.relations.append((name, args))  # noqa: E731
                stack.enter_context(replaced(dynamo_guards, f"install_{name}_guard", note))
            stack.enter_context(
                replaced(
                    dynamo_guards.GuardBuilder,
                    "add_python_lambda_leaf_guard_to_root",
                    lambda _, parts, *args, **kwargs: self.expressions.extend(parts),
                )
            )
            yield

    def _spy(self, name: str, method: Any) -> Callable[..., Any]:
        def spy(manager: object, *args: Any, **kwargs: Any) -> Any:
            result = method(manager, *args, **kwargs)
            parent = self.value_of(manager)
            if name.startswith("add_"):
                parent.leaves.append((name, args))
            elif id(result) not in self._values:
                if args:
                    raise UnsupportedError(f"Dynamo's accessor {name} cannot be saved")
                parent.children.append(Value(name, kwargs))
                self._values[id(result)] = (result, parent.children[-1])
            return result

        return spy
