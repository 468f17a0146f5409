"""The routes."""

import asyncio
import contextlib
import os
import re

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from stoker._errors import (
    BuildError,
    CorruptError,
    FormatError,
    StokerError,
    TooLargeError,
    UnreachableError,
)
from stoker._protocol import key, messages, platform, signing
from stoker._protocol.messages import BuildRequest, BuildStatus, Variant
from stoker._server import blobs, metrics, openapi, page
from stoker._server.access import Gate, Tokens
from stoker._server.admission import admit
from stoker._server.jobs import Jobs
from stoker._server.lookups import Lookups
from stoker._store import Store, traces
from stoker._torch import versions
from stoker._worker.record import Offer, QueueFullError, job_for

_MAX_POLL_SECONDS, _MAX_UPLOAD_SECONDS, _RETRY_SECONDS = 30, 60, 5
_STATUSES = {
    FormatError: 400,
    ClientDisconnect: 400,
    CorruptError: 404,
    TooLargeError: 413,
    BuildError: 422,
    QueueFullError: 429,
    UnreachableError: 503,
}
_AS_DECLARED = {"X-Content-Type-Options": "nosniff"}


def create_app(jobs: Jobs, store: Store, tokens: Tokens) -> ASGIApp:
    lookups = Lookups(store)

    async def lookup(request: Request) -> Response:
        answer = await lookups.find(_digest_in(request))
        jobs.counts["misses" if answer.seconds is None else "hits"] += 1
        jobs.counts["saved"] += answer.seconds or 0
        return Response(answer.body, media_type="application/json")

    async def build(request: Request) -> Response:
        status = await submit(jobs, store, await _body(request, messages.MAX_BODY))
        # The client saw no fitting variant, so what is remembered may be out of date.
        lookups.forget()
        return _json(status, 202 if status.state in ("queued", "running") else 200)

    async def poll(request: Request) -> Response:
        seconds = min(_number(request, "wait"), _MAX_POLL_SECONDS)
        job = await jobs.poll(_digest_in(request), seconds, _number(request, "calls"))
        if job is None:
            raise HTTPException(404, "no such job; submit it again")
        return _json(job.status)

    async def blob(request: Request) -> Response:
        try:
            return await asyncio.to_thread(
                blobs.response, store, _digest_in(request), lookups.forget
            )
        except CorruptError:
            lookups.forget()
            raise

    async def list_traces(request: Request) -> Response:
        found = await asyncio.to_thread(traces.ids, store, _digest_in(request, "name"))
        jobs.counts["trace misses"] += not found
        return _json(messages.Traces(found))

    async def trace(request: Request) -> Response:
        name, id = _digest_in(request, "name"), _digest_in(request)
        if request.method == "PUT":
            await asyncio.to_thread(
                _publish, store, name, id, await _body(request, messages.MAX_TRACE)
            )
            jobs.counts["traces published"] += 1
            return Response(status_code=204)
        if (data := await asyncio.to_thread(traces.read, store, name, id)) is None:
            raise HTTPException(404, "no such trace")
        jobs.counts["traces served"] += 1
        return blobs.whole(data)

    async def health(_: Request) -> Response:
        now = await jobs.overview()
        first = next(iter(now.workers), None)
        return _json(
            messages.Health(
                pid=os.getpid(),
                torch=first.torch if first else versions.build(),
                system=first.system if first else platform.system(),
                compiler=any(offer.targets.get("inductor", "") is None for offer in now.workers),
                queued=now.count("queued"),
                running=now.count("running"),
                builds=int(now.total("builds")),
                failures=int(now.total("failures")),
                hits=int(now.total("hits")),
                misses=int(now.total("misses")),
                workers=len(now.workers),
                broker=now.broker,
                torches=tuple(sorted({offer.torch for offer in now.workers})),
                sandboxed=all(offer.sandboxed for offer in now.workers),
                gpus=tuple(sorted({gpu for offer in now.workers for gpu in offer.gpus})),
                tunes=tuple(sorted({gpu for offer in now.workers for gpu in offer.tunes})),
            )
        )

    async def scrape(_: Request) -> Response:
        return Response(metrics.render(await jobs.overview()), media_type=metrics.MEDIA_TYPE)

    async def front_page(_: Request) -> Response:
        return _html(await asyncio.to_thread(page.front, await jobs.overview()))

    async def job_page(request: Request) -> Response:
        name, now = _digest_in(request), await jobs.overview()
        job = next((job for job in (*now.active, *now.recent) if job.id == name), None)
        if job is None:
            raise HTTPException(404, "no recent job has this id")
        return _html(await page.job(job, None if job.ended else await jobs.body(name), store))

    async def description(_: Request) -> Response:
        return _json(openapi.document())

    routes = [
        Route("/v1/keys/{digest}", lookup),
        Route("/v1/blobs/{digest}", blob),
        Route("/v1/builds/{digest}", poll),
        Route("/v1/builds", build, methods=["POST"]),
        Route("/v1/traces/{name}", list_traces),
        Route("/v1/traces/{name}/{digest}", trace, methods=["GET", "PUT"]),
        Route("/healthz", health),
        Route("/metrics", scrape),
        Route("/openapi.json", description),
        Route("/", front_page),
        Route("/builds/{digest}", job_page),
    ]
    handlers = dict.fromkeys((*_STATUSES, HTTPException), _refuse)
    return Gate(Starlette(routes=routes, exception_handlers=handlers), tokens)


async def submit(jobs: Jobs, store: Store, body: bytes) -> BuildStatus:
    request, offers = await admit(body), await jobs.offers()
    if variant := await asyncio.to_thread(_stored, store, request, offers):
        jobs.counts["hits"] += 1
        jobs.counts["saved"] += variant.seconds
        # Nobody waits for the tuned variant, which later clients get in the place of this one.
        with contextlib.suppress(StokerError):
            if variant.is_untuned and (job := job_for(request, offers)).tunes:
                await jobs.submit(job, body)
        return BuildStatus(request.job, "done", variant=variant, stored=True)
    job = job_for(request, offers)
    try:
        known = await jobs.submit(job, body)
    except QueueFullError:
        jobs.counts["refused"] += 1
        raise
    jobs.counts["merged"] += known.submitted != job.submitted
    return known.status


def _stored(store: Store, request: BuildRequest, offers: list[Offer]) -> Variant | None:
    """Where workers sign, what they did not sign is built again, since clients would refuse it."""
    keys = {offer.public_key for offer in offers if offer.public_key}
    fit = messages.matching(store.variants(request.parts.key), [request.platform], request.hints)
    return next(iter(signing.trusted(fit, keys)), None)


def _publish(store: Store, name: str, id: str, data: bytes) -> None:
    if key.digest(data) != id:
        raise HTTPException(422, "a trace's id must be the SHA-256 of its bytes")
    try:
        traces.publish(store, name, data)
    except OSError as error:
        raise UnreachableError(f"the store cannot be written: {error.strerror}") from None


def _json(value: object, status: int = 200) -> Response:
    return Response(messages.to_json(value), status, media_type="application/json")


def _html(text: str) -> Response:
    return HTMLResponse(text, headers={"Content-Security-Policy": page.POLICY, **_AS_DECLARED})


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = _json({"error": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    response = _json({"error": str(error)}, _STATUSES[type(error)])
    if isinstance(error, QueueFullError):
        response.headers["Retry-After"] = str(_RETRY_SECONDS)
    return response


def _digest_in(request: Request, parameter: str = "digest") -> str:
    name: str = request.path_params[parameter]
    if not re.fullmatch(messages.DIGEST, name):
        raise FormatError("a key, job, blob or trace is named by 64 hexadecimal digits")
    return name


def _number(request: Request, name: str) -> int:
    text = request.query_params.get(name, "0")
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise FormatError(f"{name} must be a whole number")
    return int(text)


async def _body(request: Request, most: int) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_MAX_UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise TooLargeError(f"the body is larger than {most} bytes")
    except TimeoutError:
        raise HTTPException(408, "the body took too long to arrive") from None
    return bytes(body)
