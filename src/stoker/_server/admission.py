"""Whether a build request is valid. Of a valid one, the routes need all but the graph."""

import asyncio
import contextlib
import functools

from stoker._errors import TooLargeError
from stoker._graph import codec
from stoker._protocol import key, messages
from stoker._protocol.messages import BuildRequest
from stoker._server import apart, inspection
from stoker._worker.record import QueueFullError

_REMEMBERED = 64
# By the digest of a large body. A fleet posts the same one all at once, and so does a client that
# gave up waiting.
_verdicts: dict[str, asyncio.Task[bytes]] = {}


async def admit(body: bytes) -> BuildRequest:
    """The request without its graph."""
    if await asyncio.to_thread(_is_small, body):
        return await asyncio.to_thread(inspection.check, body)
    if (name := await asyncio.to_thread(key.digest, body)) not in _verdicts:
        if len(_verdicts) >= _REMEMBERED:
            oldest = next((each for each, task in _verdicts.items() if task.done()), None)
            if oldest is None:
                raise QueueFullError(_REMEMBERED)
            del _verdicts[oldest]
        _verdicts[name] = asyncio.create_task(apart.run("check", body))
        _verdicts[name].add_done_callback(functools.partial(_forget_failure, name))
    return codec.unpack(await asyncio.shield(_verdicts[name]), BuildRequest, "request")


def _forget_failure(name: str, task: asyncio.Task[bytes]) -> None:
    """Its traceback holds the body, and it may have been an accident."""
    if task.cancelled() or task.exception():
        _verdicts.pop(name, None)


def _is_small(body: bytes) -> bool:
    with contextlib.suppress(TooLargeError):
        if len(body) <= apart.SMALL:
            messages.decompress(body, apart.SMALL)
            return True
    return False
