"""One build, in a process of its own. It works in its scratch folder, and never sees the store.

A job in a sandbox cannot write what jobs share. Its maker does: a second process, which is started
if the job asks for something, and never sees the graph.
"""

import contextlib
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from stoker import _targets
from stoker._errors import describe
from stoker._graph import codec
from stoker._paths import runtime_dir
from stoker._protocol.messages import BuildRequest
from stoker._targets import shared
from stoker._worker.sandbox import Sandbox

# The exit status when not even the outcome can be written.
NO_ROOM = os.EX_IOERR


class Outcome(msgspec.Struct, frozen=True):
    built: _targets.Built | None
    reason: str | None


def run(folder: Path, sandbox: Sandbox | None, maker: Connection, on_gpu: bool) -> None:
    _settle(folder)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    log = os.open("log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if sandbox:
        worker = multiprocessing.parent_process()
        assert worker is not None
        os.set_inheritable(maker.fileno(), False)
        sandbox.enter(folder, (maker.fileno(), worker.sentinel), on_gpu)
        shared.maker = maker
    threading.Thread(target=_end_with_the_worker, args=(folder,), daemon=True).start()
    try:
        Path("outcome").write_bytes(codec.pack(_build()))
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        os._exit(NO_ROOM)
    os._exit(0)


def run_maker(folder: Path, job: Connection) -> None:
    _settle(folder)
    threading.Thread(target=_end_with_the_worker, args=(folder,), daemon=True).start()
    shared.serve(job)
    os._exit(0)


def _settle(folder: Path) -> None:
    # Its own group, so that a kill reaches the compiler too. In a session of its own, it would get
    # as much of the CPU as the user's whole program, whatever its priority.
    os.setpgid(0, 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        # If the machine runs out of memory, the kernel takes a job and spares the worker.
        Path("/proc/self/oom_score_adj").write_text("1000")
    # Found while TMPDIR is still the worker's.
    runtime_dir()
    os.chdir(folder)
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)


def _build() -> Outcome:
    try:
        request = codec.unpack(Path("request").read_bytes(), BuildRequest, "request")
        return Outcome(_targets.build(codec.decode(request.graph), request), None)
    except Exception as error:
        traceback.print_exc()
        return Outcome(None, describe(getattr(error, "inner_exception", error)))


def _end_with_the_worker(folder: Path) -> None:
    """Nobody would hold the job to its limits, or take its result."""
    if worker := multiprocessing.parent_process():
        worker.join()
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)
