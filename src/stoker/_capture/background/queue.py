"""The snapshots that wait to be traced. One is traced at a time, the most called first."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass

from stoker._capture.background.cases import Case
from stoker._capture.background.forked import Child
from stoker._runtime.registry import registry

# A waiting child costs only the pages that its parent has changed since the fork.
MAX_CHILDREN = 6


@dataclass(eq=False)
class Snapshot:
    owner: object
    case: Case
    # Has the child trace, and takes in the result.
    trace: Callable[["Snapshot"], None]
    child: Child | None = None
    calls: int = 1
    # Whether the call that it copied has returned. The child does not compete with that call.
    ready: bool = False
    # The sizes that it is being traced with as symbols. None until it starts.
    varying: frozenset[int] | None = None


class _Queue:
    """Guarded by `registry.changed`."""

    def __init__(self) -> None:
        self.snapshots: list[Snapshot] = []
        self._thread: threading.Thread | None = None

    def of(self, owner: object) -> list[Snapshot]:
        return [snapshot for snapshot in self.snapshots if snapshot.owner is owner]

    def release(self, snapshot: Snapshot) -> None:
        with registry.changed:
            snapshot.ready = True
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="stoker-trace", daemon=True)
                self._thread.start()

    def drop(self, snapshot: Snapshot) -> None:
        with registry.changed:
            if snapshot in self.snapshots:
                self.snapshots.remove(snapshot)
            registry.changed.notify_all()

    def after_fork(self) -> None:
        for snapshot in self.snapshots:
            if snapshot.child is not None:
                snapshot.child.channel.close()
        self.snapshots, self._thread = [], None

    def _work(self) -> None:
        while True:
            with registry.changed:
                ready = [snapshot for snapshot in self.snapshots if snapshot.ready]
                if not ready:
                    self._thread = None
                    return
                snapshot = max(ready, key=lambda snapshot: snapshot.calls)
            try:
                snapshot.trace(snapshot)
            finally:
                self.drop(snapshot)


queue = _Queue()
os.register_at_fork(after_in_child=queue.after_fork)
