"""The lines of a trace's guards, and the functions that are made of them."""

import types
from collections.abc import Iterable

from stoker._torch.guards.causes import Subject
from stoker._torch.guards.conditions import PINNING

_LOCALS = "L = {'function': function, 'args': args, 'kwargs': kwargs}"


class Lines:
    def __init__(self) -> None:
        self.all: list[str] = []
        self.subjects: dict[int, Subject] = {}
        self._conditions: set[str] = set()

    def require(self, condition: str, about: Subject | None = None, *variables: str) -> None:
        """If it fails, its function gives a list: the line's number, and then the variables."""
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.subjects[len(self.all)] = about or ("condition", condition, None)
            self.all.append(f"if not ({condition}): return [{len(self.all)}, {_listed(variables)}]")

    def assign(self, expression: str) -> str:
        self.all.append(f"v{len(self.all)} = {expression}")
        return f"v{len(self.all) - 1}"

    def code(self, assumed: list[str]) -> types.CodeType:
        """`failure` gives None if every line holds. `assumed` gives the values that are pinned."""
        functions = {
            "failure(function, args, kwargs)": [_LOCALS, *self.all],
            f"assumed({_listed(PINNING)})": [f"return ({_listed(assumed)})"],
        }
        source = "".join(
            f"def {head}:\n" + "".join(f"    {line}\n" for line in body)
            for head, body in functions.items()
        )
        return compile(source, "<stoker guards>", "exec")


def _listed(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)
