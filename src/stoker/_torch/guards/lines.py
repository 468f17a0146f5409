"""The lines of a trace's guards, and the functions that are made of them."""

import re
import types
from collections.abc import Iterable, Iterator

from stoker._torch.guards.causes import Subject
from stoker._torch.guards.conditions import PINNING

_CALL = "function, args, kwargs"
_LOCALS = "L = {'function': function, 'args': args, 'kwargs': kwargs}"
# What differs between the lines of two layers: variables, which are named after their lines, and a
# number at the end. Users' text, in quotes, is matched so that it is left alone.
_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_OPERANDS = re.compile(
    _TEXT + r"|((?<![\w.])v\d+\b|(?<=\[)\d+(?=]$)|(?<=== )\d+$|(?<=, )\d+(?=\)$))"
)
# The most common lines, and each as a loop in C over the column `{0}`.
_LOOPS = {
    r"a0\[('\w+')\]": "[*map(getitem, {0}, repeat({1}))]",
    r"a0\.__dict__": "[*map(getattr, {0}, repeat('__dict__'))]",
    r"not a0\[('\w+')\]": "not any(map(getitem, {0}, repeat({1})))",
    r"('\w+') not in a0": "not any(map(contains, {0}, repeat({1})))",
    r"type\(a0\) is (K\[\d+\]) or .*": "all(map(is_, map(type, {0}), repeat({1})))",
}
_LEAST_ALIKE = 3


class Lines:
    def __init__(self) -> None:
        self.all: list[str] = []
        self.subjects: dict[int, Subject] = {}
        # Of each line that is a condition, the values that it is about.
        self._shown: dict[int, str] = {}
        self._conditions: set[str] = set()

    def require(self, condition: str, about: Subject | None = None, *variables: str) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.subjects[len(self.all)] = about or ("condition", condition, None)
            self._shown[len(self.all)] = _listed(variables)
            self.all.append(condition)

    def assign(self, expression: str) -> str:
        self.all.append(expression)
        return f"v{len(self.all) - 1}"

    def code(self, assumed: list[str]) -> types.CodeType:
        """`failure` gives the number and values of the first line that fails, or None. `holds`
        checks the same lines more quickly. `assumed` gives the values that are pinned."""
        in_order = (
            f"if not ({line}): return [{at}, {self._shown[at]}]"
            if at in self._shown
            else f"v{at} = {line}"
            for at, line in enumerate(self.all)
        )
        functions = {
            f"failure({_CALL})": [_LOCALS, *in_order],
            f"holds({_CALL})": [_LOCALS, *self._by_columns(), "return True"],
            f"assumed({_listed(PINNING)})": [f"return ({_listed(assumed)})"],
        }
        source = "".join(
            f"def {head}:\n" + "".join(f"    {line}\n" for line in body)
            for head, body in functions.items()
        )
        return compile(source, "<stoker guards>", "exec")

    def _by_columns(self) -> Iterable[str]:
        """The same line of every layer in one loop. A call has just pushed the model's objects out
        of the CPU's cache, and such a loop waits for several of them at once."""
        groups: dict[tuple[object, ...], dict[int, list[str]]] = {}
        homes: dict[str, object] = {}
        for at, line in enumerate(self.all):
            operands = [*filter(None, _OPERANDS.findall(line))]
            form = _with(line, (f"a{place}" for place in range(len(operands))))
            group = groups.setdefault((form, at in self._shown, *map(homes.get, operands)), {})
            group[at], homes[f"v{at}"] = operands, id(group)
        # How each variable is spelled here, and which variables each column has.
        spelled: dict[str, str] = {}
        columns: dict[tuple[str, ...], str] = {}
        for (form, is_condition, *_), group in groups.items():  # type: ignore[assignment]
            if len(group) < _LEAST_ALIKE:
                for at, operands in group.items():
                    line = _with(self.all[at], (spelled.get(name, name) for name in operands))
                    yield f"if not ({line}): return False" if is_condition else f"v{at} = {line}"
                continue
            given = [
                columns.get(column) or f"({_listed(spelled.get(name, name) for name in column)})"
                for column in zip(*group.values())
            ]
            loop = _loop(form, given, bool(is_condition), len(group))
            if is_condition:
                yield f"if not ({loop}): return False"
            else:
                name = columns[tuple(f"v{at}" for at in group)] = f"c{min(group)}"
                spelled |= {f"v{at}": f"{name}[{place}]" for place, at in enumerate(group)}
                yield f"{name} = {loop}"


def _with(line: str, operands: Iterator[str]) -> str:
    return _OPERANDS.sub(lambda found: next(operands) if found[1] else found[0], line)


def _loop(form: str, columns: list[str], is_condition: bool, count: int) -> str:
    for pattern, loop in _LOOPS.items():
        if (found := re.fullmatch(pattern, form)) and is_condition != loop.startswith("["):
            return loop.format(columns[0], *found.groups())
    names = _listed(f"a{place}" for place in range(len(columns)))
    values = f"[{form} for {names}_ in zip({_listed(columns)}range({count}))]"
    return f"all({values})" if is_condition else values


def _listed(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)
