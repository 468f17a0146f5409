"""The lines of a trace's guards, and the functions that are made of them."""

import collections
import contextlib
import re
import types
from collections.abc import Iterable, Iterator

from stoker._torch.guards.causes import Subject
from stoker._torch.guards.conditions import PINNING

_LOCALS = "L = {'function': function, 'args': args, 'kwargs': kwargs}"
# A variable is named after its line. Users' text, in quotes, is matched so that it is left alone.
_NAMES = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?<![\w.])v(\d+)\b""")
_LEAST_SHARED = 8


class Lines:
    def __init__(self) -> None:
        self.all: list[str] = []
        self.subjects: dict[int, Subject] = {}
        self._conditions: set[str] = set()
        # Where the lines about one value and its parts end, by where they start.
        self._ends: dict[int, int] = {}

    def require(self, condition: str, about: Subject | None = None, *variables: str) -> None:
        """If it fails, its function gives a list: the line's number, and then the variables."""
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.subjects[len(self.all)] = about or ("condition", condition, None)
            self.all.append(f"if not ({condition}): return [first + @, {_listed(variables)}]")

    def assign(self, expression: str) -> str:
        self.all.append(f"v{len(self.all)} = {expression}")
        return f"v{len(self.all) - 1}"

    @contextlib.contextmanager
    def about_one_value(self) -> Iterator[None]:
        start = len(self.all)
        yield
        if len(self.all) - start >= _LEAST_SHARED:
            self._ends[start] = len(self.all)

    def code(self, assumed: list[str]) -> types.CodeType:
        """`failure` gives None if every line holds. `assumed` gives the values that are pinned.

        Layers that are guarded alike share one function, which then stays in the CPU's cache.
        """
        last_uses = {int(n): at for at, line in enumerate(self.all) for n in _numbers(line)}
        parts = {start: self._part(start, end, last_uses) for start, end in self._ends.items()}
        counts = collections.Counter(text for text, *_ in parts.values())
        names: dict[str, str] = {}
        body, at = ["first = 0", _LOCALS], 0
        while at < len(self.all):
            text, taken, given = parts.get(at, ("", "", ""))
            if counts[text] < 2:
                body.append(_numbered(self.all[at], at))
                at += 1
                continue
            body.append(f"found = {names.setdefault(text, f'part{len(names)}')}({at}, {taken})")
            body += ["if type(found) is list: return found", f"[{given}] = found"]
            at = self._ends[at]
        source = [f"def {name}{text}" for text, name in names.items()]
        source.append("def failure" + _function("function, args, kwargs", body))
        source.append("def assumed" + _function(_listed(PINNING), [f"return ({_listed(assumed)})"]))
        return compile("".join(source), "<stoker guards>", "exec")

    def _part(self, start: int, end: int, last_uses: dict[int, int]) -> tuple[str, str, str]:
        """These lines as a function, and the variables that it takes and gives."""
        lines = self.all[start:end]
        used = dict.fromkeys(int(number) for line in lines for number in _numbers(line))
        new = {str(number): f"w{place}" for place, number in enumerate(used)}
        taken = _listed(f"v{n}" for n in used if n < start)
        given = _listed(f"v{n}" for n in used if n >= start and last_uses[n] >= end)
        body = [*map(_numbered, lines, range(len(lines))), f"return ({given})"]
        text = _function(f"first, {taken}", body)
        return _NAMES.sub(lambda found: new.get(found[1], found[0]), text), taken, given


def _numbers(line: str) -> Iterator[str]:
    return filter(None, _NAMES.findall(line))


def _numbered(line: str, number: int) -> str:
    head, mark, tail = line.rpartition("return [first + @")
    return f"{head}return [first + {number}{tail}" if mark and line.startswith("if") else line


def _function(parameters: str, body: list[str]) -> str:
    return f"({parameters}):\n" + "".join(f"    {line}\n" for line in body)


def _listed(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)
