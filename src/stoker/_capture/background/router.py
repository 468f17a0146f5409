"""Chooses, for each call of one compiled function, among a trace, eager and torch.compile."""

import contextlib
import functools
import pickle
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from stoker._capture.background import cases, saved
from stoker._capture.background.cases import Case
from stoker._capture.background.forked import Child
from stoker._capture.background.queue import MAX_CHILDREN, Snapshot, queue
from stoker._capture.background.record import Envelope
from stoker._errors import UnsupportedError, describe
from stoker._log import warn_once
from stoker._protocol import platform
from stoker._runtime.overlap import Mismatch
from stoker._runtime.registry import Entry, registry
from stoker._runtime.stats import State
from stoker._settings import Settings

if TYPE_CHECKING:
    from stoker._capture.background.trace import Trace

# torch.compile's limit of 8 is used up by four ordinary requests to `generate`.
MAX_TRACES = 32
_MAX_REMEMBERED = 256
_eager = threading.local()


class Router(Entry):
    """As an entry of `stats()`, it stands for the traces that are still to come."""

    def __init__(
        self, function: Callable[..., Any], arguments: dict[str, Any], settings: Settings
    ) -> None:
        owner = getattr(function, "__self__", function)
        named = hasattr(function, "__qualname__") and not isinstance(owner, torch.nn.Module)
        name = function.__qualname__ if named else type(owner).__qualname__
        super().__init__(arguments.get("name") or name.rpartition("<locals>.")[2], strict=False)
        self.function, self.arguments, self.settings = function, arguments, settings
        identity = (getattr(function, "__module__", None), name, named, arguments.get("dynamic"))
        self.folder = saved.folder(settings.home, repr(identity))
        # The most recently used first. It is replaced, never changed, so calls need no lock.
        self.traces: tuple[Trace, ...] = ()
        self._made: list[bytes] = []
        self._history: bytes | None = None
        self._attempts = 0
        self._opened = self._opening = False
        # For each structure of arguments: its first case, and the sizes that have varied since.
        self._seen: dict[Hashable, tuple[Case, frozenset[int]]] = {}
        # Structures that take torch.compile's route, and those that stay eager.
        self._in_process: set[Hashable] = set()
        self._given_up: dict[Hashable, Entry] = {}
        # Kinds of call that found the queue full, or are yet to be traced in this process.
        self._untraced: set[Hashable] = set()
        self._graphs: list[Entry] = []
        self._stalls: str | None = None

    @property
    def state(self) -> State:
        states = {graph.state for graph in self._graphs}
        if self._opening or queue.of(self) or "pending" in states:
            return "pending"
        return "eager" if self._untraced or "eager" in states else "native"

    @property
    def listed(self) -> bool:
        return self.state != "native" or self._stalls is not None

    def after_fork(self) -> None:
        if self._opening:
            self._opened = self._opening = False

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, traces = self.function, self.traces
        for trace in traces:
            if trace.holds(function, args, kwargs):
                if trace is not traces[0]:
                    self._put_first(trace)
                try:
                    return trace.run(function, args, kwargs)
                except Mismatch:
                    continue
        if not self._opened:
            self._open_saved()
            return self.call(args, kwargs)
        return self._miss(args, kwargs)

    def _put_first(self, trace: "Trace") -> None:
        with registry.changed:
            self.traces = (trace, *(other for other in self.traces if other is not trace))

    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(_eager, "inside", False) or torch.compiler.is_compiling():
            # The caller is being traced, or is about to be, with this function in it.
            return self.function(*args, **kwargs)
        case = cases.describe(args, kwargs)
        if case.structure not in self._in_process and (reason := self._why_no_fork(case)):
            self._take_in_process(case, reason)
        if case.structure in self._in_process:
            return self._call_in_process(case, args, kwargs)
        if entry := self._given_up.get(case.structure) or self._why_never():
            entry.count_eager()
            return self.function(*args, **kwargs)
        snapshot = None if self._opening else self._snapshot(case, args, kwargs)
        if self.settings.waits:
            return self._wait_and_call(snapshot, args, kwargs)
        self.eager_calls += 1
        try:
            _eager.inside = True
            result = self.function(*args, **kwargs)
        except BaseException:
            # A call that fails is not worth tracing.
            if snapshot is not None and snapshot.child is not None:
                snapshot.child.end()
                queue.drop(snapshot)
            raise
        finally:
            _eager.inside = False
        if snapshot is not None:
            queue.release(snapshot)
        return result

    def _wait_and_call(
        self, snapshot: Snapshot | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if snapshot is not None:
            queue.release(snapshot)
        with registry.changed:
            registry.changed.wait_for(
                lambda: not queue.of(self) and len(queue.snapshots) < MAX_CHILDREN
            )
        return self.call(args, kwargs)

    def _why_never(self) -> Entry | None:
        if self.settings.policy == "off":
            return registry.uncompiled(self.name, "the policy is off", False, failure=False)
        limit = self.arguments.get("recompile_limit") or MAX_TRACES
        reason = platform.why_not_here()
        if reason is None and self._attempts >= limit:
            reason = (
                f"it was traced {limit} times, so new cases run eagerly. Pass a higher"
                " recompile_limit, or keep values that change in tensors"
            )
        return registry.uncompiled(self.name, reason, self.settings.strict) if reason else None

    def _why_no_fork(self, case: Case) -> str | None:
        if self.settings.policy == "off" or platform.why_not_here():
            return None
        model: Any = getattr(self.function, "__self__", self.function)
        trains = isinstance(model, torch.nn.Module) and model.training
        weights = model.parameters() if trains else ()
        if torch.is_grad_enabled() and any(t.requires_grad for t in (*case.tensors, *weights)):
            return "it computes gradients; for inference, use torch.no_grad()"
        if torch.cuda.is_initialized():
            return "a process that uses CUDA cannot fork"
        if any(self.arguments.get(name) for name in ("shapes_spec", "isolate_recompiles")):
            return "shapes_spec and isolate_recompiles need Dynamo in this process"
        return None

    def _take_in_process(self, case: Case, reason: str) -> None:
        with registry.changed:
            self._in_process.add(case.structure)
            self._untraced.add(case.structure)
            self.reason = self._stalls = (
                f"traced in this process, where calls wait for it: {reason}"
            )
        warn_once(f"{self.name}: {reason}", f"{self.name} is {self._stalls}")

    def _call_in_process(self, case: Case, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._untraced.discard(case.structure)
        known = len(registry.entries)
        try:
            return self._torch_compiled(*args, **kwargs)
        finally:
            if len(registry.entries) > known:
                new = list(registry.entries.values())[known:]
                self._graphs += [entry for entry in new if not isinstance(entry, Router)]

    @functools.cached_property
    def _torch_compiled(self) -> Callable[..., Any]:
        arguments = {**self.arguments, "backend": "stoker"}
        if arguments.get("options") and (mode := arguments.pop("mode", None)):
            arguments["options"] = {**arguments["options"], "mode": mode}
        return torch.compile(self.function, **arguments)

    def _snapshot(
        self, case: Case, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Snapshot | None:
        """Fork, unless a trace that is under way should serve this call too."""
        light = Case(case.structure, case.sizes, case.numbers, [])
        with registry.changed:
            if len(self._seen) >= _MAX_REMEMBERED:
                self._seen.clear()
            first, varied = self._seen.get(case.structure, (light, frozenset()))
            self._seen[case.structure] = (first, varied | first.differences(case))
            for other in queue.of(self):
                if other.varying is None and other.case.kind == case.kind:
                    other.calls += 1
                    return None
                if other.varying is not None and other.case.covers(case, other.varying):
                    return None
            if len(queue.snapshots) >= MAX_CHILDREN:
                if len(self._untraced) < _MAX_REMEMBERED:
                    self._untraced.add(case.kind)
                self.reason = (
                    self._stalls or "too many cases came at once; each is traced when it recurs"
                )
                return None
            self._untraced.discard(case.kind)
            snapshot = Snapshot(self, light, self._trace)
            queue.snapshots.append(snapshot)
        try:
            snapshot.child = Child(functools.partial(self._in_child, case, args, kwargs))
        except OSError as error:
            self._take_in_process(case, f"the process cannot fork ({error.strerror})")
            queue.drop(snapshot)
            return None
        return snapshot

    def _in_child(
        self, case: Case, args: tuple[Any, ...], kwargs: dict[str, Any], order: Any
    ) -> tuple[str, Any]:
        varying, history, made = order
        try:
            # A trace that arrived while this child waited may serve its call already.
            for data in made[len(self._made) :]:
                if self._load(pickle.loads(data)).holds(self.function, args, kwargs):
                    return "covered", None
            from stoker._capture.background import child

            call, dynamic = (self.function, args, kwargs), self.arguments.get("dynamic")
            data = child.trace(call, case, varying, history, dynamic)
            if not self._load(pickle.loads(data)).holds(*call):
                raise UnsupportedError("its guards do not hold for the call that was traced")
        except MemoryError:
            return "failed", "the tracing process ran out of memory"
        except Exception as error:
            return "in process", describe(error)
        # Saved here, so that it is kept even if the parent has ended by now.
        try:
            saved.write(self.folder, data)
        except OSError as error:
            return "traced", (data, error.strerror)
        return "traced", (data, None)

    def _trace(self, snapshot: Snapshot) -> None:
        assert snapshot.child is not None
        case = snapshot.case
        with registry.changed:
            snapshot.varying = self._seen.get(case.structure, (case, frozenset()))[1]
            if self.arguments.get("dynamic"):
                snapshot.varying = frozenset(range(len(case.sizes)))
        try:
            outcome, detail = snapshot.child.ask((snapshot.varying, self._history, self._made))
            if outcome == "traced":
                self._take(*detail)
        except Exception as error:
            outcome, detail = "failed", describe(error).removeprefix("ChildProcessError: ")
        if outcome == "in process":
            self._take_in_process(case, detail)
        elif outcome == "failed":
            entry = registry.uncompiled(self.name, detail, self.settings.strict)
            self._given_up[case.structure] = entry

    def _take(self, data: bytes, unsaved: str | None) -> None:
        registry.count("traces")
        self._attempts += 1
        trace = self._load(pickle.loads(data))
        trace.start_build(self.function)
        with registry.changed:
            self.traces, self._history = (trace, *self.traces), trace.record.history
            self._made.append(data)
        if unsaved and self.settings.policy != "offline":
            message = f"traces cannot be saved in {self.settings.home}: {unsaved}"
            registry.failed(message, message)

    def _load(self, envelope: Envelope) -> "Trace":
        # Imported late, so that a first call which has no trace to load does not pay for it.
        from stoker._capture.background.trace import Trace

        return Trace.open(envelope, self.name, self.settings)

    def _open_saved(self) -> None:
        with registry.changed:
            if self._opened:
                return
            registry.entries[id(self)] = self
            self._opened = self._opening = True
        later = []
        try:
            usable = self.settings.policy != "off" and not platform.why_not_here()
            for path in saved.paths(self.folder) if usable else ():
                with _skipping_bad_traces():
                    envelope = saved.read(path)
                    if self.settings.waits or all(name in sys.modules for name in envelope.modules):
                        self._adopt(envelope)
                    else:
                        later.append(envelope)
        finally:
            if later:
                # Their imports may take seconds, as Dynamo's does.
                threading.Thread(target=self._open_later, args=(later,), daemon=True).start()
            else:
                self._open_later([])

    def _open_later(self, envelopes: list[Envelope]) -> None:
        for envelope in envelopes:
            with _skipping_bad_traces():
                self._adopt(envelope)
        with registry.changed:
            self._opening = False
            registry.changed.notify_all()

    def _adopt(self, envelope: Envelope) -> None:
        trace = self._load(envelope)
        with registry.changed:
            self.traces = (*self.traces, trace)
            self._history = self._history or trace.record.history


@contextlib.contextmanager
def _skipping_bad_traces() -> Iterator[None]:
    try:
        yield
    except (UnsupportedError, ImportError, AttributeError, pickle.PickleError):
        # It was made for other code, and this process traces its own.
        pass
    except Exception as error:
        registry.failed("saved trace", f"a saved trace is refused: {describe(error)}")
