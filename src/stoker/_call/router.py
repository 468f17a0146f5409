"""The way of every call: a trace that holds and has native code, or else the function itself."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from stoker import _places
from stoker._background.tasks import runner
from stoker._call.descent import Descent
from stoker._call.table import Table
from stoker._errors import RecompileError
from stoker._report import ledger
from stoker._report.ledger import Row
from stoker._settings import Settings
from stoker._torch import entry, modes, module_calls, modules
from stoker._tracing import calls, saved
from stoker._tracing.record import Break, Declined
from stoker._tracing.scheduler import MAX_CHILDREN, Scheduler, Snapshot, snapshots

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
        owner = getattr(function, "__self__", function)
        named = hasattr(function, "__qualname__") and not isinstance(owner, torch.nn.Module)
        name = function.__qualname__ if named else type(owner).__qualname__
        place = inner[1] if inner else getattr(function, "__module__", None)
        identity = (place, name, named, arguments.get("dynamic"))
        # Only the outermost router owns the descent, so that no cycle keeps code in memory.
        self.descent: Descent = (
            weakref.proxy(inner[0])
            if inner
            else Descent(functools.partial(_inner_router, arguments, settings))
        )
        self.function, self.arguments, self.settings = function, arguments, settings
        # It stands for the traces that are still to come. Each graph has a row of its own.
        self.row = Row(arguments.get("name") or name.rpartition("<locals>.")[2])
        self.table = Table(self.row, saved.folder(settings.home, repr(identity)), settings)
        self.scheduler = Scheduler(self.table, function, arguments, inner is not None)
        ledger.observe(self.table, self.row)
        # The row that says so until there is a call. A module's two routers share one.
        self.unused: Row | None = None
        if inner:
            self.descent.row.add_part(self.row)
        else:
            self.descent.row, self.unused, self.row.where = self.row, self.row, _places.here()
            self.row.excused, self.row.note = True, _NEVER_CALLED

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
                if self.scheduler.watching:
                    self.scheduler.served((function, args, kwargs))
                try:
                    result = trace.run(function, args, kwargs)
                except Declined as declined:
                    waiting = waiting or declined.row
                    continue
                if trace is not self.table.traces[0]:
                    self.table.put_first(trace)
                if waiting:
                    runner.start()
                return result
        if waiting is None:
            return _MISS
        if isinstance(traces, tuple) and self.table.has_unread:
            return self._by_trace(self.table.everything(), args, kwargs)
        return self._eager(waiting, args, kwargs)

    def _miss(
        self, tried: object, args: tuple[Any, ...], kwargs: dict[str, Any], stance: str | None
    ) -> Any:
        call, scheduler = (self.function, args, kwargs), self.scheduler
        self.note_use()
        if self.settings.policy == "off":
            row = ledger.uncompiled(self.row.name, "the policy is off", False, failure=False)
            return self._eager(row, args, kwargs)
        if reason := entry.why_disabled():
            return self._excused(reason, args, kwargs)
        traces: Iterable[Trace] = ()
        if self.table.has_unread or self.table.traces is not tried:
            traces = self.table.everything()
        while (result := self._by_trace(traces, args, kwargs)) is _MISS:
            inside = getattr(_eager, "inside", False) and not modes.hooks_saved_tensors()
            if inside or torch.compiler.is_compiling():
                # The caller is being traced, or is about to be, with this function in it.
                return self.function(*args, **kwargs)
            if (found := scheduler.known_break(call)) and not self._why_no_fork():
                return self._as_python(found, args, kwargs)
            case, tensors = calls.describe(args, kwargs)
            if case.structure not in scheduler.refused and (reason := self._why_no_fork()):
                scheduler.take_in_process(case, reason)
            if (refusal := scheduler.refused.get(case.structure, self.row)) is None:
                return self._in_process(args, kwargs)
            if stance == "fail_on_recompile":
                raise RecompileError(f"{self.row.name} needs a trace, and the stance is {stance}")
            if stance:
                return self._excused(f"the stance is {stance}", args, kwargs)
            if refusal is not self.row:
                return self._eager(refusal, args, kwargs)
            if reason := scheduler.why_no_more():
                return self._eager(self._never(reason), args, kwargs)
            snapshot = scheduler.snapshot(call, case, tensors)
            if not self.settings.waits:
                result = self._eager(self.row, args, kwargs, snapshot)
                if snapshot is not None:
                    scheduler.after_call(snapshot, call, result)
                    if self._looks_like_inference(tensors):
                        scheduler.hint_at_no_grad(result)
                return result
            self._wait_for(snapshot)
            traces = self.table.traces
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
                snapshot.held = False
            runner.start()

    def _as_python(self, found: Break, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not found.has_modules:
            return self._excused(found.reason, args, kwargs)
        self.row.reasons.pop("break", None)
        self.row.note = f"it runs as Python, around the compiled modules it calls: {found.reason}"
        return self.descent.run(self.function, args, kwargs)

    def _wait_for(self, snapshot: Snapshot | None) -> None:
        if snapshot is not None:
            snapshot.held = False
        runner.wait(
            lambda: (
                all(other.subject is not self.row for other in snapshots())
                and len(snapshots()) < MAX_CHILDREN
            )
        )

    def _excused(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling():
            ledger.excused(self.row.name, reason).eager_calls += 1
        return self.function(*args, **kwargs)

    def _never(self, reason: str) -> Row:
        return ledger.uncompiled(self.row.name, reason, self.settings.strict)

    def _looks_like_inference(self, tensors: list[torch.Tensor]) -> bool:
        model = getattr(self.function, "__self__", self.function)
        is_in_eval = isinstance(model, torch.nn.Module) and not model.training
        return is_in_eval and not any(tensor.requires_grad for tensor in tensors)

    def _why_no_fork(self) -> str | None:
        if modes.hooks_saved_tensors():
            # A recomputation after the swap would save other tensors than the eager call did.
            return "it is called under `checkpoint` or other hooks for saved tensors"
        if torch.cuda.is_initialized():
            return "a process that uses CUDA cannot fork"
        if any(self.arguments.get(name) for name in ("shapes_spec", "isolate_recompiles")):
            return "shapes_spec and isolate_recompiles need Dynamo in this process"
        return None

    def _in_process(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.row.reasons.pop("in process", None)
        known = Row.made
        try:
            return self._torch_compiled(*args, **kwargs)
        finally:
            if Row.made > known:
                new = [row for row in list(ledger.rows) if row.number > known]
                for row in (row for row in new if row.key or None in row.reasons):
                    self.row.add_part(row)

    @functools.cached_property
    def _torch_compiled(self) -> Callable[..., Any]:
        from stoker._capture.backend import backend

        given = {**self.arguments, "backend": backend}
        arguments = {name: given[name] for name in modules.compile_arguments() if name in given}
        if arguments.get("options") and (mode := arguments.pop("mode", None)):
            arguments["options"] = {**arguments["options"], "mode": mode}
        return torch.compile(self.function, **arguments)


def _inner_router(
    arguments: dict[str, Any],
    settings: Settings,
    descent: Descent,
    module: torch.nn.Module,
    build: str,
) -> Router:
    named = {**arguments, "name": type(module).__qualname__.rpartition("<locals>.")[2]}
    return Router(module_calls.plain_call(module), named, settings, (descent, build))
