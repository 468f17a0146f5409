"""Runs jobs on this machine, each in a process of its own. This process imports no torch."""

import contextlib
import logging
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import re
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec

from stoker._errors import BuildError, FormatError
from stoker._graph import codec, expr
from stoker._log import event
from stoker._paths import runtime_dir, toolchains_dir
from stoker._protocol.messages import BuildRequest
from stoker._targets import Built
from stoker._worker import job, sandbox
from stoker._worker.limits import Limits, scrub_environment
from stoker._worker.sandbox import Sandbox

_MAX_LOG = 1 << 20
# Both are far above any real result.
_MAX_RECORD = 1 << 20
_Files = Annotated[dict[str, msgspec.Raw], msgspec.Meta(max_length=32)]
_WATCH_SECONDS = 0.25
# This many toolchains are kept for a week after their last use, and any others for an hour.
_TOOLCHAINS, _WEEK, _HOUR = 4, 7 * 86400, 3600
# How a compiler reports that the machine, and not the graph, was at fault.
_MACHINE = {
    "storage": re.compile("No space left on device|Disk quota exceeded"),
    "killed": re.compile("Killed signal terminated|exit status -9"),
}
_REFUSAL = re.compile("Permission denied|Operation not permitted|Function not implemented")


class _Parts(msgspec.Struct):
    blobs: _Files
    notes: _Files
    guards: msgspec.Raw
    needs: msgspec.Raw


class _Outline(msgspec.Struct):
    built: _Parts | None


class Engine:
    def __init__(self, limits: Limits, box: Sandbox | None) -> None:
        self.limits, self.sandbox = limits, box
        self.closed = threading.Event()
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["stoker._worker.warm"])
        self._running: set[int] = set()
        self._starting = threading.Lock()

    def start(self) -> None:
        if self.sandbox:
            event("sandbox", landlock=self.sandbox.landlock, seccomp=True)
        else:
            event("no sandbox", logging.WARNING, reason=sandbox.lack() or "--no-sandbox")
        scrub_environment()
        multiprocessing.forkserver.ensure_running()

    def close(self) -> None:
        self.closed.set()
        # Left alone, the warm parent would first finish warming up.
        parent = multiprocessing.forkserver._forkserver._forkserver_pid  # type: ignore[attr-defined]
        for pid in [*self._running, *([parent] if parent else [])]:
            _kill(pid)

    def build(self, request: BuildRequest, on_gpu: bool = False) -> tuple[Built, float, bytes]:
        """The result, its seconds and its log. Only a job that is `on_gpu` can reach one."""
        with contextlib.ExitStack() as stack:
            stack.callback(_remove_old_toolchains)
            folder = _scratch(stack)
            (folder / "request").write_bytes(codec.pack(request))
            # Opened now, since the job can put anything in their places.
            log, outcome = (
                stack.enter_context(open(folder / n, "x+b")) for n in ("log", "outcome")
            )
            try:
                seconds = self._run(folder, on_gpu)
                return _checked(_tail(outcome, self.limits.output), request), seconds, _tail(log)
            except BuildError as error:
                raise self._explained(error, _tail(log).decode(errors="replace")) from None

    def _explained(self, error: BuildError, log: str) -> BuildError:
        reason, cause = str(error), error.cause
        if cause in ("compiler", "crash"):
            cause = next((c for c, words in _MACHINE.items() if words.search(reason + log)), cause)
            if self.sandbox and _REFUSAL.search(reason + log):
                reason += "; the sandbox may have refused what the compiler needs (docs/trust.md)"
        return BuildError(reason, log, cause)

    def _start(
        self, stack: contextlib.ExitStack, fresh: bool, run: Callable[..., None], *args: object
    ) -> BaseProcess:
        """Its whole group ends with the stack."""
        context = multiprocessing.get_context("spawn") if fresh else self._context
        process = context.Process(target=run, args=args)
        with self._starting:
            if self.closed.is_set():
                raise BuildError("the worker is stopping", cause="killed")
            try:
                process.start()
            except EOFError:
                raise BuildError("the worker's warm parent died", cause="killed") from None
        assert process.pid is not None
        self._running.add(process.pid)
        stack.callback(self._running.discard, process.pid)
        stack.callback(process.join)
        stack.callback(_kill, process.pid)
        return process

    def _run(self, folder: Path, on_gpu: bool) -> float:
        orders, way = multiprocessing.Pipe()
        with orders, way, contextlib.ExitStack() as stack:
            # The warm parent sees no GPU, and neither does a process that is forked from it.
            process = self._start(stack, on_gpu, job.run, folder, self.sandbox, way, on_gpu)
            began, started = time.monotonic(), [process]
            # A fresh process holds its own sentinel, so that says nothing of its end.
            watched = [orders.fileno(), *[process.sentinel] * (not on_gpu)]
            while (status := process.exitcode) is None:
                pids = [each.pid for each in started if each.pid]
                self.limits.check(pids, folder, time.monotonic() - began)
                ready = multiprocessing.connection.wait(watched, _WATCH_SECONDS)
                if not orders.closed and orders.fileno() in ready:
                    watched.remove(orders.fileno())
                    started.append(
                        self._start(stack, False, job.run_maker, _scratch(stack), orders)
                    )
                    orders.close()
            seconds = time.monotonic() - began
        self.limits.check((), folder, 0)
        # 255 stands for a status that was lost with the warm parent.
        if status in (-signal.SIGKILL, -signal.SIGTERM, 255):
            raise BuildError("the build was killed", cause="killed")
        if status == job.NO_ROOM:
            raise BuildError("the worker's scratch folder cannot be written", cause="storage")
        if status:
            how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise BuildError(f"the build crashed ({how})", cause="crash")
        return seconds


def _scratch(stack: contextlib.ExitStack) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="job-", dir=runtime_dir())).resolve()
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _checked(data: bytes, request: BuildRequest) -> Built:
    """A job may be in an attacker's hands, and its record is read at each lookup of its key."""
    try:
        # Its sizes come first, since decoding can take many times their memory.
        if parts := codec.unpack(data, _Outline, "job's outcome").built:
            names = "".join([*parts.blobs, *parts.notes])
            if len(names) + len(parts.guards) + len(parts.needs) > _MAX_RECORD:
                raise FormatError("the job's outcome has too large a record")
        outcome = codec.unpack(data, job.Outcome, "job's outcome")
        if (built := outcome.built) is None:
            raise BuildError((outcome.reason or "")[:600])
        for guard in built.guards:
            expr.validate(guard, len(request.hints))
    except FormatError as error:
        raise BuildError(str(error), cause="crash") from None
    return built


def _remove_old_toolchains() -> None:
    """Each compiler, CPU level and release has a folder of precompiled headers, of about 150 MB."""
    with contextlib.suppress(OSError):
        folders = toolchains_dir().iterdir()
        used = {f: max(path.stat().st_mtime for path in (f, *f.iterdir())) for f in folders}
        for rank, folder in enumerate(sorted(used, key=used.__getitem__, reverse=True)):
            if time.time() - used[folder] > (_WEEK if rank < _TOOLCHAINS else _HOUR):
                shutil.rmtree(folder, ignore_errors=True)


def _tail(file: BinaryIO, most: int = _MAX_LOG) -> bytes:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - most, 0))
    return file.read(min(size, most))


def _kill(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
