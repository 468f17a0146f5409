"""The lines of a trace's guards, and the functions that are made of them."""

import itertools
import re
import struct
import types
from collections.abc import Iterable, Iterator
from typing import Any

from stoker._torch.guards.causes import Subject
from stoker._torch.guards.conditions import PINNING

_CALL = "function, args, kwargs"
_LOCALS = "L = {'function': function, 'args': args, 'kwargs': kwargs}"
# A variable is named after its line. Users' text, in quotes, is matched so that it is left alone.
_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_VARIABLES = re.compile(_TEXT + r"|(?<![\w.])v(\d+)\b")
_V, _C = r"v(?P<value>\d+)", rf"(?P<constant>{_TEXT}|[-+.e\d]+|C\[\d+\])"
_BOUND = r"K\[(?P<number>\d+)\] or bind\(\d+, [\w()]+\)"
_INTS = r"(?:INTS.issuperset\(map\(type, v\1\)\) and )?"
# The lines that guards.cpp can run, in the order of its kinds. The first two are reads.
_KINDS = (
    rf"{_V}\[{_C}\]",
    rf"{_V}\.(?P<name>\w+)",
    rf"type\({_V}\) is {_BOUND}",
    rf"{_V} is {_BOUND}",
    rf"{_V} is (?P<constant>True|False|None)",
    rf"type\({_V}\) is (?:int|str|float|tuple|list) and {_INTS}v\1 == {_C}",
    rf"len\({_V}\) == (?P<number>\d{{1,9}})",
    rf"not {_V}\[{_C}\]",
    rf"{_C} not in {_V}",
)
_READS = 2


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
        """`failure` gives the number and values of the first line that fails, or None. Once it has
        passed, `holds` checks the same lines more quickly, with the function of guards.cpp.
        `assumed` gives what is pinned."""
        in_python = (
            f"if not ({line}): return [{at}, {self._shown[at]}]"
            if at in self._shown
            else f"v{at} = {line}"
            for at, line in enumerate(self.all)
        )
        quick = _Quick([at for at in range(len(self.all)) if at not in self._shown])
        functions = {
            f"failure({_CALL})": [_LOCALS, *in_python],
            f"holds(run, {_CALL})": [_LOCALS, *quick.body(self.all), "return True"],
            f"assumed({_listed(PINNING)})": [f"return ({_listed(assumed)})"],
        }
        source = f"steps = bytearray({b''.join(quick.steps)!r})\n"
        source += f"constants = ({_listed(quick.constants)})\n" + "".join(
            f"def {head}:\n" + "".join(f"    {line}\n" for line in body)
            for head, body in functions.items()
        )
        return compile(source, "<stoker guards>", "exec")


class _Quick:
    """Writes neighbouring lines as steps for guards.cpp. The values that are read lie in a list."""

    def __init__(self, reads: list[int]) -> None:
        self._places = {line: place for place, line in enumerate(reads)}
        self.steps: list[bytes] = []
        # The text of each, with its place.
        self.constants: dict[str, int] = {}

    def body(self, lines: list[str]) -> Iterator[str]:
        yield f"V = [None] * {len(self._places)}"
        written = (self._step(*each) or self._in_python(*each) for each in enumerate(lines))
        for kind, alike in itertools.groupby(written, type):
            parts: list[Any] = [*alike]
            if kind is bytes:
                first, end = len(self.steps), len(self.steps) + len(parts)
                self.steps += parts
                parts = [f"if not run({first}, {end}, steps, constants, K, V): return False"]
            yield from parts

    def _step(self, at: int, line: str) -> bytes | None:
        for kind, pattern in enumerate(_KINDS):
            if (kind < _READS) == (at in self._places) and (match := re.fullmatch(pattern, line)):
                parts = match.groupdict()
                if (operand := parts.get("number")) is None:
                    text = parts.get("constant") or repr(parts["name"])
                    operand = self.constants.setdefault(text, len(self.constants))
                value, result = self._places[int(parts["value"])], self._places.get(at, 0)
                return struct.pack("4i8x", kind, value, int(operand), result)
        return None

    def _in_python(self, at: int, line: str) -> str:
        line = _VARIABLES.sub(lambda m: f"V[{self._places[int(m[1])]}]" if m[1] else m[0], line)
        is_read = at in self._places
        return f"V[{self._places[at]}] = {line}" if is_read else f"if not ({line}): return False"


def _listed(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)
