"""Running the server on a socket that is already bound."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from stoker._server.app import create_app
from stoker._server.jobs import Jobs
from stoker._store import Store
from stoker._worker.engine import Engine

DEFAULT_TIMEOUT = 900
Chore = Callable[[Jobs], Coroutine[None, None, None]]


def default_jobs() -> int:
    return len(os.sched_getaffinity(0))


def serve(
    listener: socket.socket, store: Store, slots: int, timeout: float, until: Chore | None = None
) -> None:
    """Serve until a signal arrives, or `until` returns."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    engine = Engine(store, timeout)
    jobs = Jobs(engine, slots)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await super().shutdown(sockets)
            # Here, because uvicorn then raises the signal again. Waiters have been cut off by
            # now, so they retry and do not take the killed jobs for failures.
            engine.close()

    config = uvicorn.Config(
        create_app(jobs), log_level="error", lifespan="off", timeout_graceful_shutdown=0
    )
    server = Server(config)

    async def main() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(slots + 8))
        engine.start()
        if until is not None:
            chore = asyncio.create_task(until(jobs))
            chore.add_done_callback(lambda _: setattr(server, "should_exit", True))
        await server.serve([listener])

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())


def idle_seconds(jobs: Jobs) -> float:
    return 0 if jobs.running or jobs.queued else time.monotonic() - jobs.last_used
