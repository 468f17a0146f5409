"""The routes."""

import asyncio
import os
import re
import time

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from stoker._errors import BuildError, CorruptError, FormatError, TooLargeError
from stoker._graph import platform, protocol
from stoker._server.admission import admit
from stoker._server.jobs import Jobs, QueueFullError

_MAX_POLL_SECONDS = 30
_STATUSES = {
    FormatError: 400,
    ClientDisconnect: 400,
    CorruptError: 404,
    TooLargeError: 413,
    BuildError: 422,
    QueueFullError: 429,
}


def create_app(jobs: Jobs) -> Starlette:
    store = jobs.engine.store

    def digest_in(request: Request) -> str:
        jobs.last_used = time.monotonic()
        name: str = request.path_params["digest"]
        if not re.fullmatch(protocol.DIGEST, name):
            raise FormatError("a key, job or blob is named by 64 hexadecimal digits")
        return name

    async def lookup(request: Request) -> Response:
        variants = store.variants(digest_in(request))
        jobs.counts["hits" if variants else "misses"] += 1
        return _json(protocol.Lookup(tuple(variants)))

    async def submit(request: Request) -> Response:
        jobs.last_used = time.monotonic()
        status = jobs.submit(await asyncio.to_thread(admit, await _body(request)))
        return _json(status, 202 if status.state in ("queued", "running") else 200)

    async def poll(request: Request) -> Response:
        seconds = min(_number(request, "wait"), _MAX_POLL_SECONDS)
        status = await jobs.poll(digest_in(request), seconds, _number(request, "calls"))
        if status is None:
            raise HTTPException(404, "no such job; submit it again")
        return _json(status)

    async def blob(request: Request) -> Response:
        data = await asyncio.to_thread(store.get, digest_in(request))
        return Response(data, media_type="application/octet-stream")

    async def health(_: Request) -> Response:
        try:
            has_compiler = bool(platform.compiler())
        except BuildError:
            has_compiler = False
        return _json(
            protocol.Health(
                pid=os.getpid(),
                torch=platform.torch_build(),
                system=platform.system(),
                compiler=has_compiler,
                queued=len(jobs.queued),
                running=len(jobs.running),
                **{name: jobs.counts[name] for name in ("builds", "failures", "hits", "misses")},
            )
        )

    return Starlette(
        routes=[
            Route("/v1/keys/{digest}", lookup),
            Route("/v1/builds", submit, methods=["POST"]),
            Route("/v1/builds/{digest}", poll),
            Route("/v1/blobs/{digest}", blob),
            Route("/healthz", health),
        ],
        exception_handlers=dict.fromkeys((*_STATUSES, HTTPException), _refuse),
    )


def _json(value: object, status: int = 200) -> Response:
    return Response(protocol.to_json(value), status, media_type="application/json")


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json({"error": error.detail}, error.status_code)
    return _json({"error": str(error)}, _STATUSES[type(error)])


def _number(request: Request, name: str) -> int:
    text = request.query_params.get(name, "0")
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise FormatError(f"{name} must be a whole number")
    return int(text)


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > protocol.MAX_BODY:
            raise TooLargeError(f"the body is larger than {protocol.MAX_BODY} bytes")
    return bytes(body)
