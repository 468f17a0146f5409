"""The queue. Equal jobs are merged, and the graph that is called most is built first."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from dataclasses import dataclass, field

from stoker._errors import BuildError, StokerError, describe
from stoker._graph import options, protocol
from stoker._graph.protocol import BuildRequest, BuildStatus, Variant
from stoker._worker.engine import Engine

log = logging.getLogger("stoker.server")
MAX_QUEUE = 1000
# How long an ended job stays known: long enough for its waiters, and to spare a fleet from
# repeating a failure, but short enough that a mended server is soon tried again.
_KEEP_SECONDS = 30


class QueueFullError(StokerError):
    pass


@dataclass
class Job:
    request: BuildRequest
    status: BuildStatus
    calls: int = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Jobs:
    def __init__(self, engine: Engine, slots: int) -> None:
        self.engine = engine
        self.slots = slots
        self.counts: Counter[str] = Counter()
        self.last_used = time.monotonic()
        self.queued: dict[str, Job] = {}
        self.running: dict[str, asyncio.Task[None]] = {}
        self._known: dict[str, Job] = {}

    def submit(self, request: BuildRequest) -> BuildStatus:
        name = request.job
        if variant := self._stored(request):
            self.counts["hits"] += 1
            return BuildStatus(name, "done", variant=variant, stored=True)
        job = self._known.get(name)
        # A job that is done, but whose result is not stored, lost it to eviction or corruption.
        if job is None or job.status.state == "done":
            if len(self.queued) >= MAX_QUEUE:
                raise QueueFullError(f"the queue is full, with {MAX_QUEUE} jobs")
            job = self._known[name] = self.queued[name] = Job(request, BuildStatus(name, "queued"))
            self._advance()
        return job.status

    async def poll(self, name: str, seconds: float, calls: int) -> BuildStatus | None:
        job = self._known.get(name)
        if job is None:
            return None
        job.calls = max(job.calls, calls)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(job.ended.wait(), seconds)
        return job.status

    def _stored(self, request: BuildRequest) -> Variant | None:
        variants = self.engine.store.variants(request.parts.key)
        return next(iter(protocol.matching(variants, [request.platform], request.hints)), None)

    def _advance(self) -> None:
        while len(self.running) < self.slots:
            # One build of a key at a time: its result usually serves the other sizes too.
            ready = [job for job in self.queued.values() if _line(job) not in self.running]
            if not ready:
                return
            job = max(ready, key=lambda job: job.calls)
            del self.queued[job.status.id]
            job.status = BuildStatus(job.status.id, "running")
            self.running[_line(job)] = asyncio.create_task(self._run(job))

    async def _run(self, job: Job) -> None:
        name, key = job.status.id, job.request.parts.key[:12]
        try:
            variant = self._stored(job.request) or await self._build(job.request)
            job.status = BuildStatus(name, "done", variant=variant)
        except Exception as error:
            self.counts["failures"] += 1
            job.status = BuildStatus(name, "failed", reason=describe(error))
            log.warning("%s failed: %s\n%s", key, job.status.reason, getattr(error, "log", ""))
        job.ended.set()
        del self.running[_line(job)]
        self.last_used = time.monotonic()
        asyncio.get_running_loop().call_later(_KEEP_SECONDS, self._forget, job)
        self._advance()

    async def _build(self, request: BuildRequest) -> Variant:
        cap, key = options.TARGETS[request.parts.target], request.parts.key
        if sum(v.platform == request.platform for v in self.engine.store.variants(key)) >= cap:
            raise BuildError(f"the graph has its {cap} variants, and none fits these sizes")
        variant = await asyncio.to_thread(self.engine.build, request)
        self.counts["builds"] += 1
        log.info("%s built for %s in %.1f s", key[:12], variant.platform, variant.seconds)
        return variant

    def _forget(self, job: Job) -> None:
        if self._known.get(job.status.id) is job:
            del self._known[job.status.id]


def _line(job: Job) -> str:
    return f"{job.request.parts.key}/{job.request.platform}"
