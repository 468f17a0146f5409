"""The traces of one function, as a table that calls read without a lock."""

import functools
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from stoker._background.tasks import Task, runner
from stoker._errors import describe
from stoker._log import failed, log
from stoker._report.ledger import Row
from stoker._settings import Settings
from stoker._tracing import saved
from stoker._tracing.record import OF_OTHER_CODE, Envelope

if TYPE_CHECKING:
    from stoker._call.trace import Trace

_LOADING = "a saved trace is being loaded"


class Table:
    # Known from the first call on, when the model is complete.
    folder: Path

    def __init__(self, row: Row, settings: Settings) -> None:
        self.row, self.settings = row, settings
        # The most recently used first.
        self.traces: tuple[Trace, ...] = ()
        # Dynamo's memory of what varies, from the latest trace.
        self.history: bytes | None = None
        self._lock = runner.lock()
        self.has_unread = True
        self._unread: list[Task] | None = None
        # Saved traces that need a module which is not imported yet.
        self._deferred: list[tuple[Envelope, Path]] = []

    def put_first(self, trace: "Trace") -> None:
        with self._lock:
            self.traces = (trace, *(other for other in self.traces if other is not trace))

    def open(
        self, envelope: Envelope, path: Path | None = None, rehearsing: bool = False
    ) -> "Trace":
        _import_modules(envelope)
        # Imported late, so that a first call which has no trace to load does not pay for it.
        with runner.unforkable():
            from stoker._call.trace import Trace

        return Trace(envelope, self.row, self.settings, path, rehearsing)

    def open_if_fresh(
        self, envelope: Envelope, path: Path | None = None, rehearsing: bool = False
    ) -> "Trace | None":
        _import_modules(envelope)
        return self.open(envelope, path, rehearsing) if envelope.fits() else None

    def everything(self) -> Iterator["Trace"]:
        """The loaded traces, and then the saved ones, each loaded only when it is reached."""
        if self._unread is None:
            paths = saved.paths(self.folder, ".trace", saved.SHARED)
            reads = (functools.partial(self._read, path) for path in paths)
            unread = [Task("saved", self.row, read, _LOADING) for read in reads]
            with self._lock:
                self._unread = self._unread or unread
        given: list[Trace] = []
        for task in (None, *self._unread):
            if task is not None:
                runner.finish(task)
            new = [trace for trace in self.traces if trace not in given]
            given += new
            yield from new
        self.has_unread = False

    def import_deferred(self) -> None:
        """Imports can take seconds, as Dynamo's does. Most are made by the first eager call."""
        with self._lock:
            deferred, self._deferred = self._deferred, []
        for each in deferred:
            task = Task("trace", self.row, functools.partial(self._adopt, *each), _LOADING)
            # Before any child, which need not trace a call that one of these serves.
            task.urgency = 1 << 62
            runner.add(task)

    def _read(self, path: Path) -> None:
        try:
            envelope = saved.read(path, self.settings.public_keys)
        except FileNotFoundError:
            return
        except Exception as error:
            failed("saved trace", f"a saved trace is refused: {describe(error)}")
            return
        if envelope is None:
            log.info("stoker: no key in STOKER_PUBLIC_KEY has signed %s", path)
        elif envelope.missing and not self.settings.waits:
            self._deferred.append((envelope, path))
        else:
            self._adopt(envelope, path)

    def _adopt(self, envelope: Envelope, path: Path) -> None:
        try:
            trace = self.open_if_fresh(envelope, path)
        except OF_OTHER_CODE as error:
            log.info("stoker: %s was saved for other code: %s", path, describe(error))
            return
        if trace is not None:
            with self._lock:
                self.traces += (trace,)
                self.history = self.history or trace.record.history


def _import_modules(envelope: Envelope) -> None:
    for name in envelope.missing:
        with runner.blocked(), runner.unforkable():
            importlib.import_module(name)
