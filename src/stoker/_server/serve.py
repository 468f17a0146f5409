"""Running the server on a socket that is already bound."""

import asyncio
import contextlib
import ctypes
import resource
import socket
import ssl
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvicorn
import uvloop

from stoker._errors import SettingError
from stoker._server.access import Tokens
from stoker._server.app import create_app
from stoker._server.framing import Bounded
from stoker._server.jobs import Jobs
from stoker._store import Store

# For the store and the broker, which mostly wait.
_THREADS = 16
_M_MMAP_THRESHOLD = -3


def check_certificate(certificate: Path, key: Path | None) -> None:
    for path in (certificate, key):
        if path and not path.exists():
            raise SettingError(f"the file {path} is missing")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise SettingError(
            f"{certificate} and {key or 'its key'} are not a certificate and key in PEM: {error}"
        ) from None


def serve(
    listener: socket.socket,
    jobs: Jobs,
    store: Store,
    tokens: Tokens,
    tls: tuple[Path | None, Path | None] = (None, None),
    until: Callable[[], Coroutine[None, None, None]] | None = None,
) -> None:
    """Serve until a signal arrives, or `until` returns."""
    # Each waiting client holds a socket, and the usual limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    # Left to choose, glibc keeps what large requests have freed, for each thread apart.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await super().shutdown(sockets)
            # Here, because uvicorn then raises the signal again. Waiters have been cut off by
            # now, so they retry and do not take the killed jobs for failures.
            jobs.close()

    server = Server(
        uvicorn.Config(
            create_app(jobs, store, tokens),
            log_config=None,
            log_level="error",
            access_log=False,
            lifespan="off",
            http=Bounded,
            ws="none",
            proxy_headers=False,
            backlog=4096,
            timeout_graceful_shutdown=0,
            ssl_certfile=tls[0],
            ssl_keyfile=tls[1],
        )
    )

    async def main() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        jobs.start()
        if until is not None:
            chore = asyncio.create_task(until())
            chore.add_done_callback(lambda _: setattr(server, "should_exit", True))
        await server.serve([listener])

    with contextlib.suppress(KeyboardInterrupt):
        uvloop.run(main())
