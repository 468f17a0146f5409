"""Runs jobs on this machine, each forked from a warm parent. This process imports no torch."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import tempfile
import threading
from pathlib import Path

from stoker._errors import BuildError
from stoker._graph import codec
from stoker._graph.protocol import BuildRequest, Variant
from stoker._paths import runtime_dir
from stoker._store import Store
from stoker._worker import job

_MAX_LOG = 1 << 20


class Engine:
    def __init__(self, store: Store, timeout: float) -> None:
        self.store = store
        self.timeout = timeout
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["stoker._worker.warm"])
        self._running: set[int] = set()
        self._starting = threading.Lock()
        self._closed = False

    def start(self) -> None:
        multiprocessing.forkserver.ensure_running()

    def close(self) -> None:
        self._closed = True
        # Left alone, the warm parent would first finish warming up.
        parent = multiprocessing.forkserver._forkserver._forkserver_pid  # type: ignore[attr-defined]
        for pid in [*self._running, *([parent] if parent else [])]:
            _kill(pid)

    def build(self, request: BuildRequest) -> Variant:
        """Blocks until the variant is in the store."""
        with tempfile.TemporaryDirectory(prefix="job-", dir=runtime_dir()) as name:
            folder = Path(name)
            (folder / "request").write_bytes(codec.pack(request))
            self._run(folder)
            outcome = codec.unpack((folder / "outcome").read_bytes(), job.Outcome, "outcome")
            log = (folder / "log").read_bytes()[-_MAX_LOG:]
        if outcome.built is None:
            raise BuildError(outcome.reason, log.decode(errors="replace"))
        notes = {**outcome.built.notes, "graph": request.graph, "log": log}
        variant = Variant(
            request.parts,
            request.platform,
            outcome.built.needs,
            outcome.built.guards,
            notes={name: self.store.put(data) for name, data in notes.items()},
            blobs={name: self.store.put(data) for name, data in outcome.built.blobs.items()},
            seconds=round(outcome.seconds, 2),
            hints=request.hints,
        )
        self.store.add(variant)
        return variant

    def _run(self, folder: Path) -> None:
        process = self._context.Process(target=job.run, args=(str(folder), self.timeout))
        with self._starting:
            if self._closed:
                raise BuildError("the server is stopping")
            process.start()
        assert process.pid is not None
        self._running.add(process.pid)
        try:
            process.join(self.timeout)
            status = process.exitcode
        finally:
            _kill(process.pid)
            process.join()
            self._running.discard(process.pid)
        if status is None:
            raise BuildError(f"the build timed out after {self.timeout:g} s")
        if status:
            how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise BuildError(f"the build crashed ({how})")


def _kill(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
