"""The queue of cases: each gets a snapshot of the process, and one child traces at a time."""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from stoker import _places
from stoker._background import forking
from stoker._background.children import Accident, Child, Unconfinable
from stoker._background.tasks import Again, Task, runner
from stoker._log import count, failed, log
from stoker._tracing import cases, causes, child, saved
from stoker._tracing.cases import Call, Case
from stoker._tracing.findings import Findings, remember
from stoker._tracing.record import Envelope, Subject, Traced
from stoker._tracing.severed import Severed
from stoker._tracing.shared import Offers, Shared

if TYPE_CHECKING:
    from stoker._call.table import Table
    from stoker._call.trace import Trace

# A waiting child costs only the pages that its parent has changed since the fork.
MAX_CHILDREN = 6
# After this long, a child no longer keeps those of other functions waiting.
_TURN_SECONDS = 10
# Dynamo makes a number symbolic once it has seen two values, so a third shows whether that worked.
_MAX_NUMBERS = 3
_NO_ROOM = "too many cases came at once; each is traced when it recurs"


class Snapshot(Task):
    """A child that holds a copy of one call."""

    child: Child

    def __init__(self, scheduler: "Scheduler", case: Case, state: int, module: object) -> None:
        work = functools.partial(scheduler.trace, self)
        super().__init__("trace", scheduler.row, work, "it waits for its turn to be traced")
        self.case, self.state, self.settings = case, state, scheduler.table.settings
        self.grad, self.module = torch.is_grad_enabled(), _weakly(module)
        self.known = {id(trace) for trace in scheduler.table.traces}
        # What sets the call apart from the traces that there are.
        self.cause: str | None = None
        # Tracing would compete with the call, which may also yet fail.
        self.in_call = True
        # Whether no call has come for it yet, so that a failure means nothing.
        self.ahead = False
        # None until it starts.
        self.order: child.Order | None = None

    @property
    def held(self) -> bool:
        """A function's cases go one by one, since each trace may serve the next case."""
        busy = any(other.order and other.subject is self.subject for other in snapshots())
        return self.in_call or (busy and not self.order)

    def cancel(self) -> None:
        # First, so that a thread which waits for the child does not take its end for a crash.
        runner.cancel(self)
        if hasattr(self, "child"):
            self.child.end()

    def after_fork(self) -> None:
        if hasattr(self, "child"):
            self.child.disown()
        runner.cancel(self)

    def at_exit(self) -> None:
        """A program of its own saves the trace, for the next run."""
        if self.order and (channel := self.child.channel.fileno()) >= 0:
            given = self.settings.of_the_store
            with contextlib.suppress(OSError):
                forking.detached("stoker._tracing.saved", "", (channel, None, None), given)


def snapshots() -> list[Snapshot]:
    return [task for task in runner.tasks if isinstance(task, Snapshot)]


class Scheduler:
    def __init__(
        self, table: "Table", function: Any, subject: Subject, findings: Findings, shared: Shared
    ) -> None:
        self.table, self.row, self.subject, self.findings = table, table.row, subject, findings
        self._function, self.shared = _weakly(function), shared
        # For each structure of arguments: its first case, and the sizes that have varied since.
        self._seen: dict[int, tuple[Case, frozenset[int]]] = {}
        self._has_looked_ahead = False
        # The server's traces that calls have opened, by their files. None for those of no more use.
        self._offered: dict[Path, Trace | None] = {}

    def take_offer(self, call: Call) -> bool:
        """Try what the server has sent, as saved traces are tried. A child would take longer."""
        for envelope, file in self.shared.known.traces.copy():
            if file[0] not in self._offered and not envelope.missing:
                self._offered[file[0]] = child.opened(self.table, envelope, rehearsing=False)
            if (trace := self._offered.get(file[0])) and trace.holds(*call):
                self._offered[file[0]] = None
                if self._is_loaded(envelope):
                    continue
                self.table.put_first(trace)
                kind = cases.describe(*call[1:])[0].kind
                for each in snapshots():
                    if each.subject is self.row and each.case.kind == kind:
                        each.cancel()
                work = functools.partial(self._keep, trace, Traced(envelope, file=file))
                runner.add(Task("saved", self.row, work, "the server's trace is being kept"))
                return True
        return False

    def _is_loaded(self, envelope: Envelope | None) -> bool:
        return any(trace.envelope == envelope for trace in self.table.traces)

    def _keep(self, trace: "Trace", traced: Traced) -> None:
        count("shared_traces")
        self.table.history = trace.record.history
        trace.start_backward()
        self._save(traced)

    def snapshot(self, call: Call, case: Case, tensors: list[torch.Tensor]) -> Snapshot | None:
        """Fork, unless a trace that is under way should serve this call too."""
        first, varied = self._seen.get(case.structure, (case, frozenset()))
        remember(self._seen, case.structure, (first, varied | first.differences(case)))
        state, waiting = cases.state_of(*call), snapshots()
        own = (s for s in waiting if s.subject is self.row and s.case.kind == case.kind)
        for other in (alike := [other for other in own if other.state == state]):
            sized = not other.order or other.case.differences(case) <= other.order.varying
            if sized and (other.case.numbers == case.numbers or len(alike) >= _MAX_NUMBERS):
                other.urgency, other.ahead = other.urgency + 1, False
                return None
        if len(waiting) >= MAX_CHILDREN:
            self.findings.until_next_call("room", _NO_ROOM)
            return None
        runner.add(snapshot := Snapshot(self, case, state, self.subject.inner and call[1][0]))
        try:
            self.row.where = _places.here()
            if cause := causes.of_a_miss(self.table.traces, call, self.subject.inner):
                snapshot.cause = self.findings.last_cause = cause
                snapshot.doing += f", because {cause}"
                log.info("stoker: %s is traced again, because %s", self.row.title, cause)
            severed = Severed() if torch.cuda.is_initialized() else None
            work = functools.partial(child.answer, self.table, self.subject, call, tensors, severed)
            # A child that is made within a kernel of MKL's may hang, and is then made again.
            with runner.between_kernels(30 if self.table.settings.waits else 0.05):
                snapshot.child = Child(work)
        except OSError as error:
            snapshot.cancel()
            self.findings.cannot_fork(case, error, time.monotonic())
            return None
        except BaseException:
            snapshot.cancel()
            raise
        return snapshot

    def has_cases(self) -> bool:
        return any(each.subject is self.row for each in snapshots())

    def look_ahead(self, snapshot: Snapshot, call: Call) -> None:
        """A first call often changes its model, and the same call then needs another trace."""
        if self.findings.traces or self._has_looked_ahead or snapshot.done:
            return
        self._has_looked_ahead, (case, tensors) = True, cases.describe(*call[1:])
        has_changed = case == snapshot.case and cases.state_of(*call) != snapshot.state
        if has_changed and (again := self.snapshot(call, case, tensors)):
            again.ahead, again.in_call = True, False

    def trace(self, snapshot: Snapshot) -> None:
        if snapshot.order is None:
            offers = self.shared.offers(self.table.folder)
            if snapshot.done:
                return
            snapshot.order = self._order(snapshot, offers)
            snapshot.doing = snapshot.doing.replace("waits for its turn to be", "is being")
            snapshot.child.tell(snapshot.order)
        try:
            traced: Traced = snapshot.child.answer(_TURN_SECONDS)
        except TimeoutError:
            snapshot.lane = object()
            raise Again from None
        except Unconfinable:
            traced = Traced(refusal="this kernel cannot confine a tracing process")
        except Accident as error:
            if not (snapshot.done or snapshot.ahead):
                self.findings.accident(snapshot.case, str(error), time.monotonic())
            return
        unwanted = snapshot.case.structure in self.findings.better_eager
        unwanted |= traced.shared is not None and self._is_loaded(traced.envelope)
        if snapshot.done or unwanted or (snapshot.ahead and not traced.envelope):
            return
        self._save(traced)
        if traced.shared is not None:
            count("shared_traces")
        elif traced.file:
            self.shared.publish(traced.file)
        self.findings.take(traced, snapshot.case, snapshot.grad)
        if traced.envelope:
            self._adopt(traced.envelope, traced, snapshot)
        for other in snapshots() if traced.broken else ():
            if other.subject is self.row and other.grad == snapshot.grad and other is not snapshot:
                other.cancel()
        if not (traced.envelope or traced.refusal):
            # Those that found no room are most likely like this one.
            self.row.reasons.pop("room", None)

    def _order(self, snapshot: Snapshot, offers: Offers) -> child.Order:
        case = snapshot.case
        varying = self._seen.get(case.structure, (case, frozenset()))[1]
        newer = [t.envelope for t in self.table.traces if id(t) not in snapshot.known]
        varying = frozenset(range(len(case.sizes))) if self.subject.dynamic else varying
        offers = replace(offers, traces=[o for o in offers.traces if not self._is_loaded(o[0])])
        return child.Order(varying, self.table.history, newer, self.findings.repeats(case), offers)

    def _save(self, traced: Traced) -> None:
        settings = self.table.settings
        try:
            if traced.file:
                saved.put(*traced.file, settings)
        except OSError as error:
            if traced.envelope and settings.policy != "offline":
                message = f"traces cannot be saved in {settings.home}: {error.strerror}"
                failed(message, message)

    def _adopt(self, envelope: Envelope, traced: Traced, snapshot: Snapshot) -> None:
        count("traces", traced.shared is None)
        trace = self.table.open(envelope)
        runner.give_way()
        # A decoder's first step is no surprise after its prompt.
        roles, origin = {other.record.forward.role for other in self.table.traces}, None
        if snapshot.cause and trace.record.forward.role in roles and traced.shared is None:
            origin = f"it was traced again{_places.at(self.row.where)}, because {snapshot.cause}"
        elif traced.unshared:
            origin = f"it was traced here, because {traced.unshared}"
        trace.start_build(self._function(), snapshot.module(), traced, origin)
        self.table.history = trace.record.history
        self.table.put_first(trace)


def _weakly(function: Any) -> Callable[[], Any]:
    """A model that is dropped while it is being traced is freed at once."""
    try:
        return (
            weakref.WeakMethod(function) if hasattr(function, "__func__") else weakref.ref(function)
        )
    except TypeError:
        return lambda: None
