"""The server that a client starts for its user: python -m stoker._server.embedded FOLDER."""

import asyncio
import contextlib
import fcntl
import os
import socket
import sys
from pathlib import Path

from stoker import _log, _settings
from stoker._errors import StokerError
from stoker._server import serve
from stoker._server.access import Tokens
from stoker._server.app import submit
from stoker._server.jobs import LocalJobs
from stoker._store import Store
from stoker._worker.builder import Builder, default_slots
from stoker._worker.limits import Limits

IDLE_SECONDS = 600


def main(folder: Path) -> None:
    os.chdir("/")
    lock = os.open(folder / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    address = folder / "socket"
    address.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(address))
    address.chmod(0o600)
    listener.listen()
    settings = _settings.read()
    _log.as_events()
    store = Store(settings.home if _is_writable(settings.home) else folder, settings.max_size)
    jobs = LocalJobs(Builder(store, default_slots(), Limits()))

    async def take_spool_until_idle() -> None:
        while jobs.idle_seconds() < IDLE_SECONDS and address.exists():
            # Requests left by scripts that ended before they could send them.
            for path in folder.glob("*.request"):
                with contextlib.suppress(StokerError, OSError):
                    body = path.read_bytes()
                    path.unlink()
                    await submit(jobs, store, body)
            await asyncio.sleep(0.5)

    # No token: only this user can enter the socket's folder.
    serve.serve(listener, jobs, store, Tokens(), until=take_spool_until_idle)


def _is_writable(home: Path) -> bool:
    with contextlib.suppress(OSError):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    return home.is_dir() and os.access(home, os.W_OK)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
