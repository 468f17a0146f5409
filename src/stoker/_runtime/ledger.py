"""`stats` and `wait`. The ledger only observes: it keeps no model, trace or code alive."""

import weakref
from collections.abc import Hashable

from stoker._errors import StokerError
from stoker._log import count, counts, failed
from stoker._runtime.stats import COUNTERS, GraphPrediction, GraphStats, State, Stats
from stoker._runtime.tasks import runner

# How many graphs stay listed after their models have gone.
_MAX_RETIRED = 32


class Row:
    """One row of `stats().graphs`. It is pending while a task has it as its subject."""

    made = 0

    def __init__(self, name: str, strict: bool = False, key: str | None = None) -> None:
        self.number = Row.made = Row.made + 1
        self.name, self.strict, self.key = name, strict, key
        self.native_calls = self.eager_calls = 0
        # Why calls stay uncompiled, by cause, so that each reason goes when its cause does.
        self.reasons: dict[Hashable, str] = {}
        # What is worth knowing of a graph that is native all the same.
        self.note: str | None = None
        # Whether its calls are eager on purpose, which `wait` and `strict` let pass.
        self.excused = False
        # The graphs that Dynamo has made of this function in this process.
        self.parts: list[Row] = []
        self.empty = key is not None
        self.predictions: tuple[GraphPrediction, ...] = ()
        self.precision = "full"
        self.error: float | None = None

    @property
    def state(self) -> State:
        states = {part.state for part in self.parts}
        if "pending" in states or any(t.subject is self and not t.stalled for t in runner.tasks):
            return "pending"
        if self.reasons or self.excused or "eager" in states:
            return "eager"
        return "pending" if self.empty else "native"

    @property
    def reason(self) -> str | None:
        return next(reversed(self.reasons.copy().values()), self.note)

    def fail(self, cause: Hashable, reason: str) -> None:
        new = cause not in self.reasons and reason not in self.reasons.copy().values()
        self.reasons[cause] = reason
        if new:
            failed(reason, f"{self.name} runs uncompiled: {reason}")

    def withdraw(self) -> None:
        """Another row describes its graph from now on. Its calls stay counted."""
        self.key, self.note, self.empty, self.excused, self.reasons = None, None, False, False, {}

    def enforce(self) -> None:
        if self.strict and self.reasons and self.state == "eager":
            raise StokerError(f"{self.name} would stay uncompiled, and strict is on: {self.reason}")

    def count_eager(self) -> None:
        self.enforce()
        self.eager_calls += 1


# Each row with what it describes. A row that describes nothing but a reason has None.
rows: dict[Row, weakref.ref[object] | None] = {}
_lasting: dict[Hashable, Row] = {}
_lock = runner.lock()


def observe(owner: object, row: Row) -> Row:
    with _lock:
        rows[row] = weakref.ref(owner)
        _retire()
    return row


def uncompiled(name: str, reason: str, strict: bool, failure: bool = True) -> Row:
    """The row of a graph that will never be native."""
    row, new = _lasting_row(name, reason, strict)
    if new and failure:
        row.fail(None, reason)
    row.reasons[None] = reason
    return row


def excused(name: str, reason: str) -> Row:
    """The row of calls that run eagerly because that is what is wanted."""
    row, _ = _lasting_row(name, reason, False)
    row.excused, row.note = True, reason
    return row


def _lasting_row(name: str, reason: str, strict: bool) -> tuple[Row, bool]:
    with _lock:
        if new := (name, reason, strict) not in _lasting:
            rows[_lasting.setdefault((name, reason, strict), Row(name, strict))] = None
        return _lasting[name, reason, strict], new


def _retire() -> None:
    """Of what has gone, the calls stay counted and the latest few graphs stay listed."""
    gone = [row for row, owner in rows.items() if owner and owner() is None]
    latest = {(row.key, row.name): row for row in rows}
    telling = (row for row in gone if row.key or (row.note and not row.reasons))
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
    graphs = [
        GraphStats(r.key, r.name, r.state, r.reason, r.predictions, r.precision, r.error)
        for r in seen
    ]
    # A function whose traces all have their own rows needs none.
    listed = (graph for graph in graphs if graph.key or graph.reason or graph.state != "native")
    return Stats(graphs=tuple(listed), **totals)


def wait(timeout: float | None = None) -> bool:
    """Block while anything is being traced, built, loaded or checked.

    Returns True if every graph seen so far is native, or eager on purpose. Returns False on a
    timeout or once the rest have failed. Under `strict`, a graph that stays uncompiled raises
    StokerError.
    """

    def settled() -> bool:
        for row in list(rows):
            row.enforce()
        return runner.idle()

    runner.retry_now()
    with _lock:
        _retire()
    endless = timeout is None or timeout > 1e9
    idle = runner.wait(settled, None if endless else timeout)
    return idle and all(row.excused or row.state == "native" for row in list(rows))
