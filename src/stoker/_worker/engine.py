"""Runs jobs on this machine, each in a process of its own. This process imports no torch."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import re
import shutil
import signal
import tempfile
import threading
import time
from pathlib import Path

from stoker._errors import BuildError
from stoker._graph import codec
from stoker._paths import runtime_dir
from stoker._protocol.messages import BuildRequest
from stoker._targets import Built
from stoker._worker import job
from stoker._worker.limits import Limits, scrub_environment

_MAX_LOG = 1 << 20
_WATCH_SECONDS = 0.25
# This many toolchains are kept for a week after their last use, and any others for an hour.
_TOOLCHAINS, _WEEK, _HOUR = 4, 7 * 86400, 3600
# How a compiler reports that the machine, and not the graph, was at fault.
_MACHINE = {
    "storage": re.compile("No space left on device|Disk quota exceeded"),
    "killed": re.compile("Killed signal terminated|exit status -9"),
}


class Engine:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.closed = threading.Event()
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["stoker._worker.warm"])
        self._running: set[int] = set()
        self._starting = threading.Lock()

    def start(self) -> None:
        scrub_environment()
        multiprocessing.forkserver.ensure_running()

    def close(self) -> None:
        self.closed.set()
        # Left alone, the warm parent would first finish warming up.
        parent = multiprocessing.forkserver._forkserver._forkserver_pid  # type: ignore[attr-defined]
        for pid in [*self._running, *([parent] if parent else [])]:
            _kill(pid)

    def build(self, request: BuildRequest) -> tuple[Built, float, bytes]:
        """The result, its seconds and its log."""
        with tempfile.TemporaryDirectory(prefix="job-", dir=runtime_dir()) as name:
            folder = Path(name)
            (folder / "request").write_bytes(codec.pack(request))
            (folder / "log").touch()
            try:
                self._run(folder, on_gpu=bool(request.parts.gpu))
                outcome = codec.unpack((folder / "outcome").read_bytes(), job.Outcome, "outcome")
                if outcome.built is None:
                    raise BuildError(outcome.reason)
            except BuildError as error:
                error.log = _tail(folder / "log").decode(errors="replace")
                if error.cause in ("compiler", "crash"):
                    told = (
                        c for c, words in _MACHINE.items() if words.search(f"{error}{error.log}")
                    )
                    error.cause = next(told, error.cause)
                raise
            finally:
                _remove_old_toolchains()
            return outcome.built, outcome.seconds, _tail(folder / "log")

    def _run(self, folder: Path, on_gpu: bool) -> None:
        # The warm parent sees no GPU, and neither does a process that is forked from it.
        context = multiprocessing.get_context("spawn") if on_gpu else self._context
        process = context.Process(target=job.run, args=(str(folder),))
        with self._starting:
            if self.closed.is_set():
                raise BuildError("the worker is stopping", cause="killed")
            try:
                process.start()
            except EOFError:
                raise BuildError("the worker's warm parent died", cause="killed") from None
        assert process.pid is not None
        self._running.add(process.pid)
        began = time.monotonic()
        try:
            while (status := process.exitcode) is None:
                self.limits.check(process.pid, folder, time.monotonic() - began)
                process.join(_WATCH_SECONDS)
        finally:
            _kill(process.pid)
            process.join()
            self._running.discard(process.pid)
        self.limits.check(None, folder, 0)
        # 255 stands for a status that was lost with the warm parent.
        if status in (-signal.SIGKILL, -signal.SIGTERM, 255):
            raise BuildError("the build was killed", cause="killed")
        if status == job.NO_ROOM:
            raise BuildError("the worker's scratch folder cannot be written", cause="storage")
        if status:
            how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise BuildError(f"the build crashed ({how})", cause="crash")


def _remove_old_toolchains() -> None:
    """Each compiler, CPU level and release has a folder of precompiled headers, of about 150 MB."""
    with contextlib.suppress(OSError):
        folders = (runtime_dir() / "toolchain").iterdir()
        used = {f: max(path.stat().st_mtime for path in (f, *f.iterdir())) for f in folders}
        for rank, folder in enumerate(sorted(used, key=used.__getitem__, reverse=True)):
            if time.time() - used[folder] > (_WEEK if rank < _TOOLCHAINS else _HOUR):
                shutil.rmtree(folder, ignore_errors=True)


def _tail(path: Path) -> bytes:
    with open(path, "rb") as file:
        file.seek(max(path.stat().st_size - _MAX_LOG, 0))
        return file.read()


def _kill(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
