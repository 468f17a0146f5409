"""Which calls are traced: each gets a forked snapshot, and one child traces at a time."""

import contextlib
import functools
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch

from stoker import _places
from stoker._background.children import Child
from stoker._background.tasks import Task, runner
from stoker._call.table import Table
from stoker._errors import GraphBreakError, UnsupportedError, describe
from stoker._log import count, failed, log, warn_once
from stoker._report import ledger
from stoker._torch import cuda
from stoker._tracing import breaks, calls, causes, saved
from stoker._tracing.calls import Call, Case
from stoker._tracing.record import Break, Envelope, Traced

# A waiting child costs only the pages that its parent has changed since the fork.
MAX_CHILDREN = 6
# torch.compile's limit of 8 is used up by four ordinary requests to `generate`.
MAX_TRACES = 32
_MAX_REMEMBERED = 256
# Dynamo makes a number symbolic once it has seen two values, so a third shows whether that worked.
_MAX_NUMBERS = 3
# How many native calls are looked at, to see whether a case that found no room is served after all.
_WATCHED_CALLS = 1024


class Snapshot(Task):
    """A child that holds a copy of one call. It is held until that call has returned."""

    def __init__(self, scheduler: "Scheduler", case: Case, state: int, module: object) -> None:
        work = functools.partial(scheduler.trace, self)
        super().__init__("trace", scheduler.row, work, "it waits for its turn to be traced")
        # What sets the call apart from the traces that there are.
        self.cause: str | None = None
        self.case, self.state, self.held = case, state, True
        self.grad, self.module = torch.is_grad_enabled(), _weakly(module)
        self.child: Child | None = None
        # Whether only its state tells it from another snapshot.
        self.for_state = False
        # Whether no call has come for it yet, so that a failure means nothing.
        self.ahead = False
        self.known = {id(trace) for trace in scheduler.table.traces}
        # The sizes that it is being traced with as symbols. None until it starts.
        self.varying: frozenset[int] | None = None

    def cancel(self) -> None:
        # First, so that a thread which waits for the child does not take its end for a crash.
        runner.cancel(self)
        if self.child is not None:
            self.child.end()

    def after_fork(self) -> None:
        if self.child is not None:
            self.child.channel.close()
        runner.cancel(self)


def snapshots() -> list[Snapshot]:
    return [task for task in runner.tasks if isinstance(task, Snapshot)]


class Scheduler:
    def __init__(self, table: Table, function: Any, arguments: dict[str, Any], inner: bool) -> None:
        """An `inner` function is the call of a module, which is its first argument."""
        self.inner, self.fullgraph = inner, arguments.get("fullgraph")
        self.table, self.row, self.settings = table, table.row, table.settings
        self.dynamic, self.limit = arguments.get("dynamic"), arguments.get("recompile_limit")
        self._function = _weakly(function)
        self._made, self._looked_ahead = 0, False
        # For each structure of arguments: its first case, and the sizes that have varied since.
        self._seen: dict[int, tuple[Case, frozenset[int]]] = {}
        # Structures that no child can trace, each with the row that counts its eager calls, or
        # with None if Dynamo traces it in the caller's process.
        self.refused: dict[int, ledger.Row | None] = {}
        # By the grad mode, why the function runs as Python. None if no reason was saved.
        self._breaks: dict[bool, Break | None] = {}
        # The kinds and states of calls that found no room, and how long to look out for them.
        self._passed_over: set[tuple[int, int]] = set()
        self.watching = 0
        # Whether the state has changed in a way that traces ignore. Such a state may never recur.
        self._noisy = False
        self._last_cause: str | None = None

    def why_no_more(self) -> str | None:
        if self._made < (limit := self.limit or MAX_TRACES):
            return None
        latest = f", most recently because {self._last_cause}" if self._last_cause else ""
        return (
            f"it was traced {limit} times{latest}, so new cases run eagerly. Pass a higher"
            " recompile_limit, or keep values that change in tensors"
        )

    def known_break(self, call: Call) -> Break | None:
        if (grad := torch.is_grad_enabled()) not in self._breaks and not self.fullgraph:
            self._breaks.setdefault(grad, breaks.read(self.table.folder, call))
        return self._breaks.get(grad)

    def take_in_process(self, case: Case, reason: str) -> None:
        _remember(self.refused, case.structure, None)
        self.row.note = f"traced in this process, where calls wait for it: {reason}"
        self.row.reasons["in process"] = self.row.note
        warn_once(
            f"{self.row.name}: {reason}", f"{self.row.name} is {self.row.note}", self.row.where
        )

    def served(self, call: Call) -> None:
        """A call ran natively, and may be one that found no room earlier."""
        self.watching -= 1
        kind = calls.describe(*call[1:])[0].kind
        if any(kind == other for other, _ in self._passed_over.copy()):
            self._note_room(kind, calls.state_of(*call), found=True)

    def snapshot(self, call: Call, case: Case, tensors: list[torch.Tensor]) -> Snapshot | None:
        """Fork, unless a trace that is under way should serve this call too."""
        first, varied = self._seen.get(case.structure, (case, frozenset()))
        _remember(self._seen, case.structure, (first, varied | first.differences(case)))
        state, waiting = calls.state_of(*call), snapshots()
        own = [s for s in waiting if s.subject is self.row and s.case.kind == case.kind]
        alike = [other for other in own if other.state == state]
        for other in alike:
            sized = other.varying is None or other.case.differences(case) <= other.varying
            if sized and (other.case.numbers == case.numbers or len(alike) >= _MAX_NUMBERS):
                other.urgency, other.ahead = other.urgency + 1, False
                return None
        self._note_room(case.kind, state, found=len(waiting) < MAX_CHILDREN)
        if len(waiting) >= MAX_CHILDREN:
            return None
        runner.add(snapshot := Snapshot(self, case, state, self.inner and call[1][0]))
        snapshot.for_state, self.row.where = bool(own) and not alike, _places.here()
        snapshot.cause = causes.of_a_miss(self.table.traces, call, self.inner)
        if snapshot.cause:
            self._last_cause = snapshot.cause
            snapshot.doing += f", because {snapshot.cause}"
            log.info("stoker: %s is traced again, because %s", self.row.title, snapshot.cause)
        try:
            snapshot.child = Child(functools.partial(self._in_child, call, tensors))
        except BaseException as error:
            snapshot.cancel()
            if not isinstance(error, OSError):
                raise
            self.take_in_process(case, f"the process cannot fork ({error.strerror})")
            return None
        return snapshot

    def after_call(self, snapshot: Snapshot, call: Call, result: Any) -> None:
        """A first call often changes its model, and the same call then needs another trace."""
        taken = [snapshot]
        first = not (self._made or self._looked_ahead or snapshot.done)
        if first and calls.state_of(*call) != snapshot.state:
            case, tensors = calls.describe(*call[1:])
            self._looked_ahead = True
            if case == snapshot.case and (again := self.snapshot(call, case, tensors)):
                again.ahead, again.held = True, False
                taken.append(again)
                runner.start()
        for each in taken:
            self._watch_gradients(each, result)

    def hint_at_no_grad(self, result: Any) -> None:
        """Only once the result has gone without a backward pass: people train in eval mode too."""

        def on_backward(_: object) -> None:
            hint.detach()

        outputs = [each for each in calls.describe((result,), {})[1] if each.grad_fn is not None]
        if outputs:
            cause = f"{self.row.name} is in eval mode, yet it computes gradients that nothing uses"
            message = f"{cause}; inference is faster under torch.no_grad()"
            hint = weakref.finalize(on_backward, warn_once, cause, message, self.row.where)
            hint.atexit = False
        for tensor in outputs:
            tensor.grad_fn.register_prehook(on_backward)  # type: ignore[union-attr]

    def _watch_gradients(self, snapshot: Snapshot, result: Any) -> None:
        """Compiled code has no double backward, so a call that gets one has to stay eager."""

        def on_backward(_: object) -> None:
            if torch.is_grad_enabled() and (scheduler := weakly()) is not None:
                reason = "its gradients are differentiated again, which compiled code cannot do"
                row = ledger.uncompiled(scheduler.row.name, reason, scheduler.settings.strict)
                _remember(scheduler.refused, structure, row)
                if pending := snapshot_ref():
                    pending.cancel()

        weakly, snapshot_ref = weakref.ref(self), weakref.ref(snapshot)
        structure = snapshot.case.structure
        if torch.is_grad_enabled():
            for tensor in calls.describe((result,), {})[1]:
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(on_backward)

    def trace(self, snapshot: Snapshot) -> None:
        assert snapshot.child is not None
        case, name, strict = snapshot.case, self.row.name, self.settings.strict
        snapshot.varying = self._seen.get(case.structure, (case, frozenset()))[1]
        if self.dynamic:
            snapshot.varying = frozenset(range(len(case.sizes)))
        snapshot.doing = snapshot.doing.replace("waits for its turn to be", "is being")
        newer = [t.envelope for t in self.table.traces if id(t) not in snapshot.known]
        try:
            traced: Traced = snapshot.child.ask((snapshot.varying, self.table.history, newer))
            if traced.envelope is not None and not snapshot.done:
                self._take(traced.envelope, traced, snapshot)
        except Exception as error:
            if snapshot.done or snapshot.ahead:
                return
            log.info("stoker: tracing %s failed", name, exc_info=True)
            reason = describe(error).removeprefix("ChildProcessError: ")
            _remember(
                self.refused,
                case.structure,
                ledger.uncompiled(name, reason, strict, where=self.row.where),
            )
            return
        if snapshot.ahead or snapshot.done:
            return
        if traced.traceback:
            count("failures")
            log.info("stoker: tracing %s failed\n%s", name, traced.traceback)
        if traced.broken:
            self._take_break(snapshot, traced.broken)
        elif traced.refusal:
            self.take_in_process(case, traced.refusal)
        elif traced.envelope is None and snapshot.for_state:
            self._noisy = True
            self._passed_over = {(kind, 0) for kind, _ in self._passed_over.copy()}
            self._note_room(case.kind, 0, found=True)

    def _take_break(self, snapshot: Snapshot, found: Break) -> None:
        self._breaks[snapshot.grad] = found
        if found.has_modules:
            self.row.reasons["break"] = f"its modules are traced at its next call: {found.reason}"
        for other in snapshots():
            if other.subject is self.row and other.grad == snapshot.grad and other is not snapshot:
                other.cancel()
        self._passed_over.clear()
        self._note_room(0, 0, found=True)

    def _take(self, envelope: Envelope, traced: Traced, snapshot: Snapshot) -> None:
        count("traces")
        self._made += 1
        trace = self.table.open(envelope)
        runner.give_way()
        # A decoder's first step is no surprise after its prompt.
        roles, origin = {other.record.forward.role for other in self.table.traces}, None
        if snapshot.cause and trace.record.forward.role in roles:
            origin = f"it was traced again{_places.at(self.row.where)}, because {snapshot.cause}"
        trace.start_build(self._function(), snapshot.module(), traced.example, origin)
        self.table.history = trace.record.history
        self.table.put_first(trace)
        self.watching = _WATCHED_CALLS * bool(self._passed_over)
        if traced.local:
            self.row.note = (
                f"its trace is not saved, and each process makes its own: {traced.local}"
            )
        if traced.unsaved and self.settings.policy != "offline":
            message = f"traces cannot be saved in {self.settings.home}: {traced.unsaved}"
            failed(message, message)

    def _note_room(self, kind: int, state: int, found: bool) -> None:
        state = 0 if self._noisy else state
        if found:
            self._passed_over.discard((kind, state))
        elif len(self._passed_over) < _MAX_REMEMBERED:
            self._passed_over.add((kind, state))
        if not self._passed_over:
            self.watching = 0
            self.row.reasons.pop("room", None)
        elif not found:
            self.watching = _WATCHED_CALLS
            self.row.reasons["room"] = "too many cases came at once; each is traced when it recurs"

    def _in_child(self, call: Call, tensors: list[torch.Tensor], order: Any) -> Traced:
        varying, history, newer = order
        try:
            # A trace that arrived while this child waited may serve its call already.
            if any(not e.missing and self.table.open(e).holds(*call) for e in newer):
                return Traced()
            # A child can use no GPU once its parent has so much as asked for one. Elsewhere Dynamo
            # would start CUDA only to save the state of its generator.
            if hides_gpus := cuda.may_see_gpus():
                cuda.hide()
            from stoker._tracing import tracer

            traced = tracer.trace(call, tensors, varying, history, self.dynamic, hides_gpus)
            assert traced.envelope is not None
            if not self.table.open(traced.envelope).holds(*call):
                raise UnsupportedError("its guards do not hold for the call that was traced")
        except UnsupportedError as error:
            return self._refusal(call, error)
        except MemoryError:
            raise
        except Exception as error:
            if "autograd's threading in combination with fork" in str(error):
                return Traced(
                    refusal="it has gradients, and autograd has started threads for a GPU"
                )
            last = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{last.filename.rpartition('/')[2]}:{last.lineno}"
            reason = f"the tracer failed at {place} with {describe(error)}"
            return Traced(refusal=reason, traceback=traceback.format_exc())
        # Saved here, so that it is kept even if the parent has ended by now.
        try:
            if not traced.local:
                saved.write(self.table.folder, traced.envelope, self.settings)
        except OSError as error:
            traced.unsaved = error.strerror
        return traced

    def _refusal(self, call: Call, error: UnsupportedError) -> Traced:
        reason = describe(error)
        files = error.files if isinstance(error, GraphBreakError) else set()
        may_descend = self.inner or (isinstance(error, GraphBreakError) and not self.fullgraph)
        if not (found := may_descend and breaks.judge(call, self.inner, reason, files)):
            return Traced(refusal=reason)
        # The next process then finds the break for itself.
        with contextlib.suppress(OSError):
            breaks.write(self.table.folder, call, found, self.settings)
        return Traced(broken=found)


def _weakly(function: Any) -> Callable[[], Any]:
    """A model that is dropped while it is being traced is freed at once."""
    try:
        return (
            weakref.WeakMethod(function) if hasattr(function, "__func__") else weakref.ref(function)
        )
    except TypeError:
        return lambda: None


def _remember(memory: dict[int, Any], key: int, value: Any) -> None:
    if len(memory) >= _MAX_REMEMBERED:
        memory.clear()
    memory[key] = value
