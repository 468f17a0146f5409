"""Everything that this process has seen, for `stats` and `wait`. Importing it is cheap."""

import atexit
import os
import threading
import time
from collections import Counter
from collections.abc import Hashable

from stoker._errors import StokerError
from stoker._log import warn_once
from stoker._runtime.stats import GraphPrediction, GraphStats, State, Stats

_COUNTERS = ("traces", "local_hits", "remote_hits", "builds", "failures", "bytes_sent")


class Entry:
    """One row of `stats().graphs`. As it stands, a graph that stays uncompiled."""

    def __init__(self, name: str, strict: bool, reason: str | None = None) -> None:
        self.name = name
        self.strict = strict
        self.reason = reason
        self.key: str | None = None
        self.native_calls = 0
        self.eager_calls = 0
        self.predictions: tuple[GraphPrediction, ...] = ()

    @property
    def state(self) -> State:
        return "eager"

    @property
    def listed(self) -> bool:
        return True

    def refuse(self) -> StokerError:
        return StokerError(f"{self.name} would stay uncompiled, and strict is on: {self.reason}")

    def count_eager(self) -> None:
        if self.strict and self.state == "eager":
            raise self.refuse()
        self.eager_calls += 1

    def resume(self) -> None:
        """Take up unfinished work now, as `wait` asks."""

    def after_fork(self) -> None:
        """Forget the threads, which a child does not inherit."""

    def at_exit(self) -> None:
        """Hand over unfinished work, without waiting."""


class _Registry:
    def __init__(self) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self.counts: Counter[str] = Counter()
        # Guards every entry's state, and announces each change of it.
        self.changed = threading.Condition()

    def count(self, name: str, amount: int = 1) -> None:
        with self.changed:
            self.counts[name] += amount

    def failed(self, cause: str, message: str) -> None:
        self.count("failures")
        warn_once(cause, message)

    def uncompiled(self, name: str, reason: str, strict: bool, failure: bool = True) -> Entry:
        """The entry of a graph that will never be native."""
        with self.changed:
            identity = (name, reason, strict)
            if identity not in self.entries:
                self.entries[identity] = Entry(name, strict, reason)
                if failure:
                    self.failed(reason, f"{name} runs uncompiled: {reason}")
            return self.entries[identity]

    def after_fork(self) -> None:
        self.changed = threading.Condition()
        for entry in self.entries.values():
            entry.after_fork()

    def at_exit(self) -> None:
        for entry in list(self.entries.values()):
            entry.at_exit()


registry = _Registry()
os.register_at_fork(after_in_child=registry.after_fork)
atexit.register(registry.at_exit)


def stats() -> Stats:
    """What this process has traced, sent, loaded and run so far."""
    with registry.changed:
        entries = list(registry.entries.values())
        return Stats(
            native_calls=sum(entry.native_calls for entry in entries),
            eager_calls=sum(entry.eager_calls for entry in entries),
            graphs=tuple(
                GraphStats(e.key, e.name, e.state, e.reason, e.predictions)
                for e in entries
                if e.listed
            ),
            **{name: registry.counts[name] for name in _COUNTERS},
        )


def wait(timeout: float | None = None) -> bool:
    """Block while anything is being traced, built or loaded.

    Returns True if every graph seen so far is native, and False on a timeout or once the rest
    have failed. Under `strict`, a graph that stays uncompiled raises StokerError.
    """
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    with registry.changed:
        for entry in list(registry.entries.values()):
            entry.resume()
        while True:
            entries = list(registry.entries.values())
            for entry in entries:
                if entry.strict and entry.state == "eager":
                    raise entry.refuse()
            if not any(entry.state == "pending" for entry in entries):
                return all(entry.state == "native" for entry in entries)
            if (left := deadline - time.monotonic()) <= 0:
                return False
            registry.changed.wait(min(left, 60))
