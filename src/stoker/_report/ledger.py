"""`stats` and `wait`. The ledger only observes: it keeps no model, trace or code alive."""

import contextlib
import contextvars
import math
import time
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from stoker import _places
from stoker._background.tasks import Task, runner
from stoker._errors import StokerError
from stoker._log import count, counts, failed, raise_warnings
from stoker._report import progress
from stoker._report.stats import COUNTERS, GraphPrediction, GraphStats, State, Stats

# How many graphs stay listed after their models have gone.
_MAX_RETIRED = 32
# The causes that the next call does away with, which `strict` lets pass.
PASSING = {"next", "room", "mishap"}


class Row:
    """One row of `stats().graphs`. It is pending while a task has it as its subject."""

    def __init__(
        self, name: str, strict: bool = False, key: str | None = None, where: str = ""
    ) -> None:
        self.name, self.strict, self.key = name, strict, key
        self.where, self.inputs = where, ""
        # Why its function was traced once more, or in parts.
        self.origin: str | None = None
        self.native_calls = self.eager_calls = 0
        # Why calls stay uncompiled, by cause, so that each reason goes when its cause does.
        self.reasons: dict[Hashable, str] = {}
        # What is worth knowing of a graph that is native all the same.
        self.note: str | None = None
        # Whether its calls are eager on purpose, which `wait` and `strict` let pass.
        self.excused = False
        # The graphs that have been made of this function, and the modules that it calls.
        self.parts: list[Row] = []
        self.empty = key is not None
        self.predictions: tuple[GraphPrediction, ...] = ()
        self.precision = "full"
        self.error: float | None = None

    @property
    def state(self) -> State:
        states = {part.state for part in self.parts if not part.excused}
        if "pending" in states or self._tasks():
            return "pending"
        if self.reasons or self.excused or "eager" in states:
            return "eager"
        return "pending" if self.empty else "native"

    @property
    def reason(self) -> str | None:
        tasks = sorted(self._tasks(), key=lambda task: not task.running)
        doing = (
            tasks[0].doing + f", for the call at {self.where}" * bool(self.where) if tasks else None
        )
        now = next(reversed(self.reasons.copy().values()), doing or self.note)
        return "; ".join(filter(None, (now, self.origin))) or None

    @property
    def title(self) -> str:
        return self.name + _places.at(self.where)

    def _tasks(self) -> list[Task]:
        return [task for task in runner.tasks if task.subject is self and not task.stalled]

    def add_part(self, part: "Row") -> None:
        if part not in self.parts:
            self.parts.append(part)

    def fail(self, cause: Hashable, reason: str) -> None:
        new = cause not in self.reasons and reason not in self.reasons.copy().values()
        self.reasons[cause] = reason
        if new:
            failed(reason, f"{self.name} runs uncompiled: {reason}", self.where)

    def withdraw(self) -> None:
        """Another row describes its graph from now on. Its calls stay counted."""
        self.key, self.note, self.empty, self.excused, self.reasons = None, None, False, False, {}
        self.origin = None

    def enforce(self) -> None:
        raise_warnings()
        if self.strict and self.reasons.keys() - PASSING and self.state == "eager":
            raise StokerError(
                f"{self.title} would stay uncompiled, and strict is on: {self.reason}"
            )

    def count_eager(self) -> None:
        self.enforce()
        self.eager_calls += 1


class Label(NamedTuple):
    """What a graph's row says of where it comes from."""

    name: str
    where: str = ""
    # The row of the function that it was traced from.
    whole: Row | None = None
    origin: str | None = None


# Each row with what it describes. A row that describes nothing but a reason has None.
rows: dict[Row, weakref.ref[object] | None] = {}
_lasting: dict[Hashable, Row] = {}
_lock = runner.lock()
_whole = contextvars.ContextVar[Row | None]("whole", default=None)


@contextlib.contextmanager
def parts_of(whole: Row) -> Iterator[None]:
    """The graphs that this thread meets meanwhile belong to the function of this row. If Dynamo
    finds none, the call is counted as eager."""
    token, before = _whole.set(whole), None if whole.parts else _calls()
    try:
        yield
    finally:
        _whole.reset(token)
        whole.eager_calls += before is not None and before == _calls()


def _calls() -> int:
    return sum(row.native_calls + row.eager_calls for row in list(rows))


def observe(owner: object, row: Row) -> Row:
    if row.key and (whole := _whole.get()):
        whole.add_part(row)
    with _lock:
        rows[row] = weakref.ref(owner)
        _retire()
    return row


def uncompiled(name: str, reason: str, strict: bool, failure: bool = True, where: str = "") -> Row:
    """The row of a graph that will never be native."""
    row, new = _lasting_row(name, reason, strict, where)
    if new and failure:
        row.fail(None, reason)
    row.reasons[None] = reason
    if whole := _whole.get():
        whole.add_part(row)
    return row


def excused(name: str, reason: str, where: str = "") -> Row:
    """The row of calls that run eagerly because that is what is wanted."""
    row, _ = _lasting_row(name, reason, False, where)
    row.excused, row.note = True, reason
    return row


def _lasting_row(name: str, reason: str, strict: bool, where: str) -> tuple[Row, bool]:
    """Without `where`, it is that of the call which this thread is in."""
    with _lock:
        if new := (name, reason, strict) not in _lasting:
            row = Row(name, strict, where=where or _places.here())
            rows[_lasting.setdefault((name, reason, strict), row)] = None
        return _lasting[name, reason, strict], new


def _retire() -> None:
    """Of what has gone, the calls stay counted and the latest few graphs stay listed."""
    gone = [row for row, owner in rows.items() if owner and owner() is None]
    latest = {(row.key, row.name): row for row in rows}
    telling = (row for row in gone if row.key or (row.note and not (row.reasons or row.excused)))
    kept = [row for row in telling if latest[row.key, row.name] is row]
    for row in set(gone).difference(kept[-_MAX_RETIRED:]):
        count("native_calls", row.native_calls)
        count("eager_calls", row.eager_calls)
        del rows[row]


def stats() -> Stats:
    """What this process has traced, sent, loaded and run so far."""
    with _lock:
        _retire()
        seen, totals = list(rows), {name: counts[name] for name in COUNTERS}
    totals["native_calls"] += sum(row.native_calls for row in seen)
    totals["eager_calls"] += sum(row.eager_calls for row in seen)
    graphs, names = [], Counter[str]()
    for row in seen:
        state, reason = row.state, row.reason
        if row.key and state == "pending" and not reason:
            # One task has just ended, and the next may not have been added yet.
            reason = "its code is on the way" + _places.at(row.where)
        # A function whose traces all have their own rows needs none.
        if reason or row.key:
            names[row.name] += 1
            name = row.name + f" #{names[row.name]}" * (names[row.name] > 1)
            rest = (
                row.precision,
                row.error,
                row.native_calls + row.eager_calls,
                row.inputs,
                row.where,
            )
            graphs.append(GraphStats(row.key, name, state, reason, row.predictions, *rest))
    return Stats(graphs=tuple(graphs), **totals)


def wait(timeout: float | None = None) -> bool:
    """Block while anything is being traced, built, loaded or checked.

    Returns True if every graph seen so far is native, or eager on purpose. Returns False on a
    timeout or once the rest have failed. Under `strict`, a graph that stays uncompiled raises
    StokerError.
    """

    def settled() -> bool:
        raise_warnings()
        for row in list(rows):
            row.enforce()
        return runner.idle()

    runner.retry_now()
    with _lock:
        _retire()
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    with progress.line(_pending) as show:
        while True:
            left = deadline - time.monotonic()
            if (idle := runner.wait(settled, min(left, 0.5 if show else 1e6))) or left <= 0:
                break
            if show:
                show()
    return idle and all(row.excused or row.state == "native" for row in list(rows))


def _pending() -> list[str]:
    tasks = sorted((task for task in runner.tasks if not task.stalled), key=lambda t: not t.running)
    names = (f"{t.subject.title}: " if isinstance(t.subject, Row) else "" for t in tasks)
    return [name + task.doing for name, task in zip(names, tasks)]
