"""Answers of bytes. A large blob is passed on as it arrives, since the store may be slow."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator

from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from stoker._errors import StokerError
from stoker._store import Store

_HEADERS = {"Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"}


def whole(data: bytes) -> Response:
    return Response(data, headers=_HEADERS)


def response(store: Store, name: str, on_fault: Callable[[], None]) -> Response:
    """Waits for the first piece. `on_fault` hears of a fault that shows only later."""
    size, pieces = store.stream(name)
    first = next(pieces)
    return whole(first) if len(first) == size else _Pieces(size, first, pieces, on_fault)


class _Pieces(StreamingResponse):
    def __init__(
        self, size: int, first: bytes, rest: Iterator[bytes], on_fault: Callable[[], None]
    ) -> None:
        async def pieces() -> AsyncIterator[bytes]:
            piece: bytes | None = first
            while piece is not None:
                yield piece
                piece = await asyncio.to_thread(next, rest, None)

        super().__init__(pieces(), headers=_HEADERS | {"Content-Length": str(size)})
        self.on_fault = on_fault

    async def stream_response(self, send: Send) -> None:
        try:
            await super().stream_response(send)
        except StokerError:
            # It is too late for a status. The connection is closed, short of its length.
            self.on_fault()
