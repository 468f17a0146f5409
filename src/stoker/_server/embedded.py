"""The server that a client starts for its user: python -m stoker._server.embedded FOLDER."""

import asyncio
import contextlib
import fcntl
import os
import socket
import sys
from pathlib import Path

from stoker import _settings
from stoker._errors import StokerError
from stoker._server import serve
from stoker._server.admission import admit
from stoker._server.jobs import Jobs
from stoker._store import Store

IDLE_SECONDS = 600


def main(folder: Path) -> None:
    lock = os.open(folder / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    address = folder / "socket"
    address.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(address))
    listener.listen()

    async def take_spool_until_idle(jobs: Jobs) -> None:
        while serve.idle_seconds(jobs) < IDLE_SECONDS and address.exists():
            # Requests left by scripts that ended before they could send them.
            for path in folder.glob("*.request"):
                with contextlib.suppress(StokerError, OSError):
                    body = path.read_bytes()
                    path.unlink()
                    jobs.submit(await asyncio.to_thread(admit, body))
            await asyncio.sleep(0.5)

    settings = _settings.read()
    store = Store(settings.home if _is_writable(settings.home) else folder, settings.max_size)
    serve.serve(listener, store, serve.default_jobs(), serve.DEFAULT_TIMEOUT, take_spool_until_idle)


def _is_writable(home: Path) -> bool:
    with contextlib.suppress(OSError):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    return home.is_dir() and os.access(home, os.W_OK)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
