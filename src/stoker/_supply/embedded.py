"""Finding and starting this user's own server."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from stoker._errors import UnreachableError
from stoker._paths import runtime_dir, write_atomically
from stoker._protocol import key
from stoker._settings import Settings
from stoker._torch import versions

_START_SECONDS = 30
_started_at: dict[Path, float] = {}
# Runs in a short-lived child, so the server is nobody's zombie and holds none of our pipes.
_DETACH = """
import contextlib, os, sys
if os.fork() == 0:
    os.nice(19)
    # Linux may share the CPU out among sessions first, each by a priority of its own.
    with contextlib.suppress(OSError), open("/proc/self/autogroup", "w") as session:
        session.write("19")
    os.execv(sys.executable, [sys.executable, "-P", "-m", "stoker._server.embedded", sys.argv[1]])
"""


def folder(settings: Settings) -> Path:
    """One server for each store and installation. It is not in STOKER_HOME, which may be read-only
    or too deep for a socket's path."""
    identity = repr((str(settings.home), __file__, versions.build(), key.CODEGEN))
    path = runtime_dir() / key.digest(identity.encode())[:16]
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def connect(settings: Settings, timeout: float, start: bool) -> socket.socket:
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            return _connect(settings, timeout)
        except (FileNotFoundError, ConnectionRefusedError):
            if not start:
                raise UnreachableError("the embedded server is not running") from None
            if time.monotonic() > deadline:
                log = folder(settings) / "log"
                raise UnreachableError(f"the embedded server did not start; see {log}") from None
        _spawn(settings)
        time.sleep(0.05)


def leave_request(settings: Settings, job: str, body: bytes) -> None:
    """Hand a request over without waiting for the server, so that the next run is warm."""
    write_atomically(folder(settings) / f"{job}.request", body)
    try:
        _connect(settings, 0.1).close()
    except OSError:
        _spawn(settings)


def _connect(settings: Settings, timeout: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        connection.connect(str(folder(settings) / "socket"))
    except BaseException:
        connection.close()
        raise
    return connection


def _spawn(settings: Settings) -> None:
    """Starting one too many is harmless: it finds the lock held, and ends."""
    place = folder(settings)
    if time.monotonic() < _started_at.get(place, -1e9) + 5:
        return
    _started_at[place] = time.monotonic()
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("STOKER_")},
        "STOKER_HOME": str(settings.home),
        "STOKER_MAX_SIZE": f"{settings.max_size}B",
    }
    with open(place / "log", "ab") as log:
        subprocess.run(
            [sys.executable, "-I", "-S", "-c", _DETACH, str(place)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=environment,
            start_new_session=True,
        )
