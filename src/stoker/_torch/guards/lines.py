"""The lines of a trace's guards, and the functions that are made of them."""

import re
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from stoker._torch.guards.causes import Subject
from stoker._torch.guards.conditions import PINNING

_CALL = "function, args, kwargs"
_LOCALS = "L = {'function': function, 'args': args, 'kwargs': kwargs}"
# A variable is named after its line. Users' text, in quotes, is matched so that it is left alone.
_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_VARIABLES = re.compile(_TEXT + r"|((?<![\w.])v\d+\b)")
_V, _K, _C = r"(v\d+)", r"(K\[\d+\]) or bind\(\d+, [\w()]+\)", rf"({_TEXT}|[-+.e\d]+|C\[\d+\])"
_TYPES = "all(map(is_, map(type, {0}), {1}))"
# The most common lines, and how many of them are run at once by loops in C. The first that come are
# those of a value's type, on which later ones rely.
_CONDITIONS = {
    rf"type\({_V}\) is {_K}": _TYPES,
    rf"{_V} is {_K}": "all(map(is_, {0}, {1}))",
    rf"{_V} is (True|False|None)": "all(map(is_, {0}, {1}))",
    rf"type\({_V}\) is (int|str|float) and \1 == {_C}": _TYPES + " and {0} == {2}",
    rf"type\({_V}\) is (tuple|list) and INTS.issuperset\(map\(type, \1\)\) and \1 == {_C}": (
        _TYPES + " and INTS.issuperset(map(type, chain(*{0}))) and {0} == {2}"
    ),
    rf"len\({_V}\) == (\d+)": "(*map(len, {0}),) == {1}",
    rf"not {_V}\[{_C}\]": "not any(map(getitem, {0}, {1}))",
    rf"{_C} not in {_V}": "not any(map(contains, {1}, {0}))",
}
_READS = {
    rf"{_V}\[{_C}\]": "map(getitem, {0}, {1})",
    rf"{_V}\.(\w+)": "map(getattr, {0}, {1})",
}
_LEAST_ALIKE = 4


class Lines:
    def __init__(self) -> None:
        self.all: list[str] = []
        self.subjects: dict[int, Subject] = {}
        # Of each line that is a condition, the values that it is about.
        self._shown: dict[int, str] = {}
        self._conditions: set[str] = set()
        self._barriers: set[int] = set()

    def require(self, condition: str, about: Subject | None = None, *variables: str) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.subjects[len(self.all)] = about or ("condition", condition, None)
            self._shown[len(self.all)] = _listed(variables)
            self.all.append(condition)

    def assign(self, expression: str) -> str:
        self.all.append(expression)
        return f"v{len(self.all) - 1}"

    def barrier(self) -> None:
        """No later line runs before those so far."""
        self._barriers.add(len(self.all))

    def code(self, assumed: list[str]) -> types.CodeType:
        """`failure` gives the number and values of the first line that fails, or None. Once it has
        passed, `holds` checks the same lines more quickly. `assumed` gives what is pinned."""
        in_order = (
            f"if not ({line}): return [{at}, {self._shown[at]}]"
            if at in self._shown
            else f"v{at} = {line}"
            for at, line in enumerate(self.all)
        )
        quick = _Quick(self.all)
        steps = [step for is_read, lines in self._by_depth() for step in quick.run(lines, is_read)]
        functions = {
            f"failure({_CALL})": [_LOCALS, *in_order],
            f"holds({_CALL})": [_LOCALS, "V = []", *steps, "return True"],
            f"assumed({_listed(PINNING)})": [f"return ({_listed(assumed)})"],
        }
        source = "".join(f"{name} = {value}\n" for value, name in quick.globals.items()) + "".join(
            f"def {head}:\n" + "".join(f"    {line}\n" for line in body)
            for head, body in functions.items()
        )
        return compile(source, "<stoker guards>", "exec")

    def _by_depth(self) -> Iterator[tuple[bool, list[int]]]:
        """Reads and conditions in turn. A value's conditions come before what is read from it."""
        turns: dict[int, list[int]] = defaultdict(list)
        made: dict[str, int] = {}
        first = 0
        for at, line in enumerate(self.all):
            if at in self._barriers:
                first = max(turns, default=0) // 2 * 2 + 2
            ready = max([first, *(made[name] for name in _VARIABLES.findall(line) if name)])
            if at not in self._shown:
                made[f"v{at}"] = ready + 2
            turns[ready + (at not in self._shown)].append(at)
        return ((turn % 2 == 1, turns[turn]) for turn in sorted(turns))


class _Quick:
    """Writes lines so that those which are alike share one loop. Their values lie in a list V."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._lines = lines
        self._places: dict[str, int] = {}
        # Their names, by the text of their values.
        self.globals: dict[str, str] = {}

    def run(self, numbers: list[int], are_reads: bool) -> Iterator[str]:
        left = {at: self._lines[at] for at in numbers}
        for pattern, loop in (_READS if are_reads else _CONDITIONS).items():
            alike = {
                at: m.groups() for at, line in left.items() if (m := re.fullmatch(pattern, line))
            }
            if len(alike) < _LEAST_ALIKE:
                # A type still has to come first.
                if loop is _TYPES:
                    yield from (
                        self._step(self._spelled(left.pop(at)), [at], False) for at in alike
                    )
                continue
            columns = [*zip(*alike.values())]
            if "getattr" in loop:
                columns[1] = tuple(map(repr, columns[1]))
            left = {at: line for at, line in left.items() if at not in alike}
            yield self._step(loop.format(*map(self._column, columns)), alike, are_reads)
        for at, line in left.items():
            yield self._step(f"({self._spelled(line)}){',' * are_reads}", [at], are_reads)

    def _step(self, expression: str, numbers: Iterable[int], are_reads: bool) -> str:
        if not are_reads:
            return f"if not ({expression}): return False"
        self._places |= {f"v{at}": place for place, at in enumerate(numbers, len(self._places))}
        return f"V += {expression}"

    def _spelled(self, line: str) -> str:
        return _VARIABLES.sub(lambda m: f"V[{self._places[m[1]]}]" if m[1] else m[0], line)

    def _column(self, items: Sequence[str]) -> str:
        """An expression for the tuple of them."""
        if items[0] in self._places:
            return f"{self._global(f'itemgetter{(*map(self._places.get, items),)}')}(V)"
        if items[0].startswith("K["):
            return f"{self._global(f'itemgetter({_listed(item[2:-1] for item in items)})')}(K)"
        return self._global(f"({_listed(items)})")

    def _global(self, value: str) -> str:
        return self.globals.setdefault(value, f"g{len(self.globals)}")


def _listed(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)
