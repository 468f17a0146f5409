"""One build, in a process of its own. It works in its scratch folder, and never sees the store."""

import contextlib
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import msgspec

from stoker import _targets
from stoker._errors import describe
from stoker._graph import codec
from stoker._protocol.messages import BuildRequest

# The exit status when not even the outcome can be written.
NO_ROOM = os.EX_IOERR


class Outcome(msgspec.Struct, frozen=True):
    built: _targets.Built | None
    reason: str | None
    seconds: float


def run(folder: str) -> None:
    # Its own group, so that a kill reaches the compiler too. In a session of its own, it would get
    # as much of the CPU as the user's whole program, whatever its priority.
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_the_worker, args=(folder,), daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        # If the machine runs out of memory, the kernel takes a job and spares the worker.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.chdir(folder)
    os.environ["TMPDIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.tempdir = folder
    log = os.open("log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        Path("outcome").write_bytes(codec.pack(_build()))
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        os._exit(NO_ROOM)
    os._exit(0)


def _build() -> Outcome:
    started = time.monotonic()
    built = reason = None
    try:
        request = codec.unpack(Path("request").read_bytes(), BuildRequest, "request")
        built = _targets.build(codec.decode(request.graph), request)
    except Exception as error:
        traceback.print_exc()
        reason = describe(getattr(error, "inner_exception", error))
    return Outcome(built, reason, time.monotonic() - started)


def _end_with_the_worker(folder: str) -> None:
    """Nobody would hold the job to its limits, or take its result."""
    if worker := multiprocessing.parent_process():
        worker.join()
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)
