"""Finding and starting this user's own server."""

import socket
import time
from pathlib import Path

from stoker._background import forking
from stoker._errors import UnreachableError
from stoker._paths import runtime_dir, write_atomically
from stoker._protocol import key
from stoker._settings import Settings
from stoker._torch import versions

_START_SECONDS = 30
_started_at: dict[Path, float] = {}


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
    with open(place / "log", "ab") as log:
        streams = (None, log.fileno(), log.fileno())
        forking.detached("stoker._server.embedded", str(place), streams, settings.of_the_store)
