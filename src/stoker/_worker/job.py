"""One build, in a process of its own. It reads and writes only its scratch folder."""

import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import msgspec

from stoker import _targets
from stoker._errors import describe
from stoker._graph import codec
from stoker._graph.protocol import BuildRequest


class Outcome(msgspec.Struct, frozen=True):
    built: _targets.Built | None
    reason: str | None
    seconds: float


def run(folder: str, timeout: float) -> None:
    # Its own group, so that a kill reaches the compiler too.
    os.setsid()
    # The server enforces the timeout. This ends a job whose server was killed.
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))
    signal.alarm(int(timeout) + 5)
    os.chdir(folder)
    os.environ["TMPDIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.tempdir = folder
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(log, 1)
    os.dup2(log, 2)
    started = time.monotonic()
    built = reason = None
    try:
        request = codec.unpack(Path("request").read_bytes(), BuildRequest, "request")
        built = _targets.build(codec.decode(request.graph), request)
    except Exception as error:
        traceback.print_exc()
        reason = describe(getattr(error, "inner_exception", error))
    Path("outcome").write_bytes(codec.pack(Outcome(built, reason, time.monotonic() - started)))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
