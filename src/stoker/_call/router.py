"""The way of every call: a trace that holds and has native code, or else the function itself."""

import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from stoker import _places
from stoker._background.tasks import runner
from stoker._call import hints
from stoker._call.decision import Decision, Situation, decide
from stoker._call.descent import Descent
from stoker._call.table import Table
from stoker._errors import RecompileError, describe
from stoker._log import failed, log
from stoker._report import ledger
from stoker._report.ledger import Row
from stoker._settings import UNFROZEN, Settings
from stoker._torch import entry, modes, module_calls, modules
from stoker._tracing import breaks, cases, reach, saved
from stoker._tracing.cases import Call
from stoker._tracing.findings import Findings
from stoker._tracing.record import Declined, Subject
from stoker._tracing.scheduler import MAX_CHILDREN, Scheduler, Snapshot, snapshots
from stoker._tracing.shared import Shared

if TYPE_CHECKING:
    from stoker._call.trace import Trace

_eager, _thread = threading.local(), module_calls.thread
# What `_by_trace` gives when no trace holds.
_MISS: Any = object()
_NEVER_CALLED = "it has never been called; call what stoker.compile returned, not the original"


class Router:
    def __init__(
        self,
        function: Callable[..., Any],
        arguments: dict[str, Any],
        settings: Settings,
        inner: tuple[Descent, str] | None = None,
    ) -> None:
        """`inner` has the descent that calls modules through it, and how those are built."""
        self.function, self.arguments, self.settings = function, arguments, settings
        owner = getattr(function, "__self__", function)
        named = hasattr(function, "__qualname__") and not isinstance(owner, torch.nn.Module)
        name = function.__qualname__ if named else type(owner).__qualname__
        # It stands for the traces that are still to come. Each graph has a row of its own.
        self.row = row = Row(
            arguments.get("name") or name.rpartition("<locals>.")[2], settings.strict
        )
        dynamic, fullgraph = arguments.get("dynamic"), bool(arguments.get("fullgraph"))
        subject = Subject(inner is not None, dynamic, fullgraph)
        self._identity = (inner[1] if inner else None, name, named, dynamic)
        self.table = Table(row, settings)
        self.findings = Findings(row)
        shared = Shared(row.name, settings, inner[0].shared if inner else None)
        self.scheduler = Scheduler(self.table, function, subject, self.findings, shared)
        ledger.observe(self.table, row)
        # The row that says so until there is a call. A module's routers share one.
        self.unused: Row | None = None
        if inner:
            # Only the outermost router owns the descent, so that no cycle keeps code in memory.
            self.descent: Descent = weakref.proxy(inner[0])
            self.descent.row.add_part(row)
        else:
            self.descent = Descent(function, row, arguments, shared, Router)
            self.unused, row.where, row.excused, row.note = row, _places.here(), True, _NEVER_CALLED

    def note_use(self) -> None:
        if (row := self.unused) is not None:
            self.unused, self.row.where = None, _places.here()
            if row.note is _NEVER_CALLED:
                row.excused, row.note = False, None
        self.row.where = self.row.where or _places.here()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _thread.route is not None:
            # The modules within this function are part of its trace.
            return module_calls.run(None, self.call, (args, kwargs), {})
        if self.findings.awaits_call and not self.scheduler.has_cases():
            self.findings.note_call()
        if stance := entry.unusual():
            self.note_use()
            if stance in entry.EAGER:
                return self._excused(entry.EAGER[stance], args, kwargs)
            if stance == "force_backend":
                return self._torch_compiled(*args, **kwargs)
        result = self._by_trace(traces := self.table.traces, args, kwargs)
        return self._miss(traces, args, kwargs, stance) if result is _MISS else result

    def _by_trace(
        self, traces: "Iterable[Trace]", args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """An older trace that has its code serves the call while a newer one waits for it."""
        function, waiting = self.function, None
        for trace in traces:
            if trace.holds(function, args, kwargs):
                try:
                    result = trace.run(function, args, kwargs)
                except Declined as declined:
                    waiting = waiting or declined.row
                    continue
                if trace is not self.table.traces[0]:
                    self.table.put_first(trace)
                return result
        if waiting is None:
            return _MISS
        if isinstance(traces, tuple) and self.table.has_unread:
            return self._by_trace(self.table.everything(), args, kwargs)
        return self._eager(waiting, args, kwargs)

    def _miss(
        self, tried: object, args: tuple[Any, ...], kwargs: dict[str, Any], stance: str | None
    ) -> Any:
        self.note_use()
        if reason := entry.why_disabled():
            return self._excused(reason, args, kwargs)
        if not hasattr(self.table, "folder"):
            self.table.folder = self._folder()
            self.scheduler.shared.begin(self.table.folder)
        traces: Iterable[Trace] = ()
        if self.table.has_unread or self.table.traces is not tried:
            traces = self.table.everything()
        while (result := self._by_trace(traces, args, kwargs)) is _MISS:
            inside = getattr(_eager, "inside", False) and not modes.hooks_saved_tensors()
            if inside or torch.compiler.is_compiling():
                # The caller is being traced, or is about to be, with this function in it.
                return self.function(*args, **kwargs)
            if self.scheduler.take_offer((self.function, args, kwargs)):
                traces = self.table.traces
                continue
            decision, snapshot = self._decided((self.function, args, kwargs), stance)
            if decision.action != "trace" or not self.settings.waits:
                return self._act(decision, snapshot, args, kwargs)
            self._wait_for(snapshot)
            traces = self.table.traces
        return result

    def _folder(self) -> Path:
        """Unrelated models of one class have a folder each."""
        owner: Any = getattr(self.function, "__self__", self.function)
        is_module = isinstance(owner, torch.nn.Module)
        place = reach.build(owner) if is_module else getattr(self.function, "__module__", None)
        return saved.folder(self.settings.home, repr((place, self._identity)))

    def _decided(self, call: Call, stance: str | None) -> tuple[Decision, Snapshot | None]:
        """With the child for the call, if it gets one. No fault of stoker's reaches the call."""
        found, grad = self.findings, torch.is_grad_enabled()
        try:
            if grad not in found.breaks and not self.arguments.get("fullgraph"):
                found.breaks.setdefault(grad, breaks.read(self.table.folder, call))
            if found.breaks.get(grad, True) is None and (
                broken := self.scheduler.shared.break_for(self.table.folder, call, grad)
            ):
                found.breaks[grad] = broken
            no_child, broken = self._why_no_child(), found.breaks.get(grad)
            if broken and not no_child:
                # Every call of such a function comes here, so its arguments are not looked at.
                return decide(Situation(broken=broken)), None
            case, tensors = cases.describe(*call[1:])
            situation = Situation(
                no_child,
                broken,
                found.in_caller.get(case.structure),
                found.untraceable.get(case.structure),
                found.better_eager.get(case.structure),
                stance,
                found.traces,
                self.arguments.get("recompile_limit"),
                found.last_cause,
                time.monotonic() < found.rests_until,
            )
            decision = decide(situation)
            if decision.action == "caller" and not situation.in_caller:
                found.take_in_caller(case, decision.reason)
            traces = decision.action == "trace"
            return decision, self.scheduler.snapshot(call, case, tensors) if traces else None
        except Exception as error:
            log.info("stoker: a call could not be looked at", exc_info=True)
            return Decision(
                "failed", f"a call could not be looked at: {type(error).__name__}"
            ), None

    def _act(
        self, decision: Decision, snapshot: Snapshot | None, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        row, reason = self.row, decision.reason
        match decision.action:
            case "python":
                row.reasons.pop("next", None)
                row.note = f"it runs as Python, around the compiled modules it calls: {reason}"
                return self.descent.run(self.function, args, kwargs)
            case "caller":
                row.reasons.pop("next", None)
                with ledger.parts_of(row):
                    return self._in_caller(args, kwargs)(*args, **kwargs)
            case "raise":
                raise RecompileError(f"{row.name} needs a trace, and {reason}")
            case "excused":
                return self._excused(reason, args, kwargs)
            case "failed":
                row = ledger.uncompiled(row.name, reason, self.settings.strict)
        result = self._eager(row, args, kwargs, snapshot)
        if snapshot is not None:
            try:
                self.scheduler.look_ahead(snapshot, (self.function, args, kwargs))
                report = functools.partial(self.findings.differentiated_twice, snapshot.case)
                hints.on_double_backward(result, report)
                hints.no_grad(self.row, self.function, (args, kwargs), result)
            except Exception as error:
                failed(describe(error), f"a call of {row.name} could not be looked at: {error!r}")
            runner.start()
        return result

    def _eager(
        self,
        row: Row,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        snapshot: Snapshot | None = None,
    ) -> Any:
        """Background work starts once the call has returned, so as not to compete with it."""
        outer, _eager.inside = getattr(_eager, "inside", False), True
        try:
            row.count_eager()
            return self.function(*args, **kwargs)
        except BaseException:
            # A call that fails is not worth tracing.
            if snapshot is not None:
                snapshot.cancel()
            raise
        finally:
            _eager.inside = outer
            self.table.import_deferred()
            if snapshot is not None:
                snapshot.in_call = False
            runner.start()

    def _wait_for(self, snapshot: Snapshot | None) -> None:
        if snapshot is not None:
            snapshot.in_call = False
        runner.wait(lambda: not self.scheduler.has_cases() and len(snapshots()) < MAX_CHILDREN)
        self.findings.note_call()

    def _excused(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling():
            ledger.excused(self.row.name, reason).eager_calls += 1
        return self.function(*args, **kwargs)

    def _why_no_child(self) -> str | None:
        if modes.hooks_saved_tensors():
            # A recomputation after the swap would save other tensors than the eager call did.
            return "it is called under `checkpoint` or other hooks for saved tensors"
        if any(self.arguments.get(name) for name in ("shapes_spec", "isolate_recompiles")):
            return "shapes_spec and isolate_recompiles need Dynamo in this process"
        return None

    def _in_caller(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
        """The backend freezes every module, so it may only if no stranger's comes with the call."""
        given = (args[self.scheduler.subject.inner :], kwargs)
        if self.settings.freezes and not all(map(self.descent.owns, reach.modules(given, True))):
            return self._unfrozen
        return self._torch_compiled

    @functools.cached_property
    def _torch_compiled(self) -> Callable[..., Any]:
        return self._through_torch({})

    @functools.cached_property
    def _unfrozen(self) -> Callable[..., Any]:
        return self._through_torch(UNFROZEN)

    def _through_torch(self, options: dict[str, Any]) -> Callable[..., Any]:
        from stoker._capture.backend import backend

        given = {**self.arguments, "backend": backend}
        arguments = {name: given[name] for name in modules.compile_arguments() if name in given}
        if options := {**(arguments.get("options") or {}), **options}:
            mode = arguments.pop("mode", None)
            arguments["options"] = options | ({"mode": mode} if mode else {})
        return modules.compiled(self.function, arguments)
