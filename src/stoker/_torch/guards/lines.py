"""The lines of a trace's guards, and the functions that are made of them."""

import re
import types
from collections.abc import Iterable

from stoker._torch.guards.causes import Subject

_VARIABLE = re.compile(r"\bv\d+\b")
_CALL = "function, args, kwargs"
_LOCALS = "L = {'function': function, 'args': args, 'kwargs': kwargs}"
# With fewer lines to skip, a watch gains too little.
_LEAST_STEADY = 200


class Lines:
    """Those about the arguments come first. A steady line is one that a Watch vouches for."""

    def __init__(self) -> None:
        self.all: list[str] = []
        self.subjects: dict[int, Subject] = {}
        self._conditions: set[str] = set()
        self._steady: set[int] = set()
        self._first_of_model = 0
        # The modules that steady variables are reached from, and those variables.
        self._roots: list[str] = []
        self._watched: dict[str, None] = {}
        # A Watch hands these over, by their dictionaries and keys, which saves the way to them.
        self._tensors: dict[str, tuple[str, str]] = {}

    def require(
        self, condition: str, steady: bool = False, about: Subject | None = None, *variables: str
    ) -> None:
        """If it fails, its function gives a list: the line's number, and then the variables."""
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.subjects[len(self.all)] = about or ("condition", condition, None)
            self._add(
                f"if not ({condition}): return [{len(self.all)}, {_listed(variables)}]", steady
            )

    def assign(self, expression: str, steady: bool) -> str:
        variable = f"v{len(self.all)}"
        self._add(f"{variable} = {expression}", steady)
        if steady:
            self.watch(variable)
        return variable

    def watch(self, *expressions: str) -> None:
        self._watched |= dict.fromkeys(expressions)

    def add_tensor(self, variable: str, holder: str, key: str) -> None:
        self._tensors[variable] = holder, repr(key)

    def add_root(self, variable: str) -> None:
        self._roots.append(variable)

    def end_arguments(self) -> None:
        self._first_of_model = len(self.all)

    def code(self, assumed: list[str]) -> types.CodeType:
        """`arguments` gives further arguments for `model`, which gives what a Watch is made
        of. `unsteady` stands in for it while the Watch sees no change."""
        arguments, model = self.all[: self._first_of_model], self.all[self._first_of_model :]
        made = {line.partition(" = ")[0] for line in arguments}
        passed = _listed(sorted(made.intersection(_VARIABLE.findall("\n".join(model)))))
        watches = len(self._steady) >= _LEAST_STEADY
        places = ([place[at] for place in self._tensors.values()] for at in (0, 1))
        parts = (self._roots, self._watched, *places)
        found = ", ".join(f"({_listed(part)})" for part in parts) if watches else "True"
        functions = {
            f"arguments({_CALL})": [*arguments, f"return ({passed})"],
            f"model({_CALL}, {passed})": [*model, f"return {found}"],
            f"assumed({_CALL})": [f"return ({_listed(assumed)})"],
        }
        if watches:
            functions[f"unsteady(watch, {_CALL}, {passed})"] = self._unsteady()
        source = "".join(
            f"def {head}:\n" + "".join(f"    {line}\n" for line in (_LOCALS, *body))
            for head, body in functions.items()
        )
        return compile(source, "<stoker guards>", "exec")

    def _add(self, line: str, steady: bool) -> None:
        if steady:
            self._steady.add(len(self.all))
        self.all.append(line)

    def _unsteady(self) -> list[str]:
        """With the steady lines that lead to what the others are about."""
        kept = [f"return [*map(id, ({_listed(self._roots)}))] == watch.roots"]
        needed, handed = set(self._roots), set(self._tensors)
        for place in reversed(range(self._first_of_model, len(self.all))):
            if place not in self._steady or (f"v{place}" in needed and f"v{place}" not in handed):
                kept.append(self.all[place])
                needed.update(_VARIABLE.findall(kept[-1]))
        return [f"[{_listed(self._tensors)}] = watch.tensors()", *kept[::-1]]


def _listed(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)
