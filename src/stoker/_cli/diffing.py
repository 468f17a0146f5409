"""`stoker diff`: why two keys are not the same."""

import contextlib
import difflib
import re
from collections import Counter
from typing import Any

import msgspec

from stoker._cli import subjects
from stoker._cli.subjects import Subject
from stoker._errors import StokerError
from stoker._graph import codec, text
from stoker._settings import Settings
from stoker._store import Store

_MOST_LINES = 40


def differences(a: Subject, b: Subject) -> list[dict[str, Any]]:
    """Each with the part of the key, and what A and B have there."""
    first, second = (_settings_of(subject) for subject in (a, b))
    found = [
        {"part": name, "a": [str(first.get(name, "unset"))], "b": [str(second.get(name, "unset"))]}
        for name in first | second
        if first.get(name) != second.get(name)
    ]
    if a.parts.graph == b.parts.graph:
        return found
    old, new = _lines(a), _lines(b)
    # One more node renumbers all that follow, so numbers count only if nothing else differs.
    for view in (_unnumbered, list):
        matcher = difflib.SequenceMatcher(None, view(old), view(new), autojunk=False)
        changes = [change for change in matcher.get_opcodes() if change[0] != "equal"]
        if changes:
            break
    return found + [{"part": "graph", "a": old[i:j], "b": new[k:m]} for _, i, j, k, m in changes]


def as_lines(found: list[dict[str, Any]]) -> list[str]:
    lines = [
        line
        for each in found
        for line in (
            each["part"],
            *(f"  {side.upper()}: {row}" for side in "ab" for row in each[side]),
        )
    ]
    more = len(lines) - _MOST_LINES
    return lines[:_MOST_LINES] + [f"and {more} more lines, which --json shows"] * (more > 0)


def nearest(subject: Subject, settings: Settings) -> Subject:
    """The built key that has the most settings and lines in common with this one."""
    own, scored = _features(subject), []
    for name in Store(settings.home, settings.max_size).known_keys():
        other = subjects.stored(name, settings)
        if other and other.variants and name != subject.parts.key:
            with contextlib.suppress(StokerError):
                theirs = _features(other)
                scored.append((((own - theirs) + (theirs - own)).total(), name, other))
    if not scored:
        raise StokerError(f"{settings.home} has no other built key to compare with")
    return min(scored, key=lambda entry: entry[:2])[2]


def _settings_of(subject: Subject) -> dict[str, Any]:
    parts = msgspec.structs.asdict(subject.parts)
    del parts["graph"]
    return {f"option {name}": value for name, value in parts.pop("options").items()} | parts


def _lines(subject: Subject) -> list[str]:
    return text.lines(codec.decode(subject.encoded()))


def _unnumbered(lines: list[str]) -> list[str]:
    return [re.sub(r"%\d+", "%", line) for line in lines]


def _features(subject: Subject) -> Counter[str]:
    lines = _unnumbered(_lines(subject))
    # An operator with other arguments is nearer than another operator.
    operators = [line.partition("(")[0] for line in lines if " = " in line]
    return Counter([*map(str, _settings_of(subject).items()), *lines, *operators])
