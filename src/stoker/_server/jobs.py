"""What the routes need of a queue, and the queue of a server that builds by itself."""

import asyncio
import contextlib
import gc
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from stoker._protocol import messages
from stoker._worker.builder import Builder
from stoker._worker.record import RECENT, Job, Offer, QueueFullError, worker_name

MAX_QUEUE = 1000


@dataclass
class Overview:
    active: list[Job]
    # The last first.
    recent: list[Job]
    workers: list[Offer]
    totals: dict[str, float]
    # None where there is no broker.
    broker: bool | None = None

    def count(self, state: str) -> int:
        return sum(job.state == state for job in self.active)

    def total(self, kind: str) -> float:
        return sum(n for name, n in self.totals.items() if name.partition("/")[0] == kind)


class Jobs(Protocol):
    # The routes add to these.
    counts: dict[str, float]

    def start(self) -> None: ...

    def close(self) -> None: ...

    async def offers(self) -> list[Offer]: ...

    async def submit(self, job: Job, body: bytes) -> Job:
        """An equal job that is known already, or else this one. Its request waits compressed."""

    async def poll(self, name: str, seconds: float, calls: int) -> Job | None: ...

    async def body(self, name: str) -> bytes | None:
        """Of a job that has not ended."""

    async def overview(self) -> Overview: ...


@dataclass
class _Entry:
    job: Job
    body: bytes | None
    calls: int = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class LocalJobs:
    """Equal jobs are merged, and the graph that is called most is built first."""

    def __init__(self, builder: Builder, most: int = MAX_QUEUE) -> None:
        self.builder, self.most = builder, most
        self.counts: dict[str, float] = Counter()  # type: ignore[assignment]
        self._last_busy, self._last_counts = time.monotonic(), 0.0
        self._queued: dict[str, _Entry] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._known: dict[str, _Entry] = {}
        self._recent: deque[Job] = deque(maxlen=RECENT)
        self._threads = ThreadPoolExecutor(builder.slots)

    def start(self) -> None:
        self.builder.engine.start()

    def close(self) -> None:
        self.builder.engine.close()

    def idle_seconds(self) -> float:
        """As seen by a caller that asks often."""
        counts = sum(self.counts.values())
        if self._running or self._queued or counts != self._last_counts:
            self._last_busy, self._last_counts = time.monotonic(), counts
        return time.monotonic() - self._last_busy

    async def offers(self) -> list[Offer]:
        return [self.builder.offer()]

    async def submit(self, job: Job, body: bytes) -> Job:
        entry = self._known.get(job.id)
        # A job that is done, but whose result is not stored, lost it to eviction or corruption.
        if entry is None or entry.job.state == "done":
            if len(self._queued) >= self.most:
                raise QueueFullError(self.most)
            entry = self._known[job.id] = self._queued[job.id] = _Entry(job, body)
            self._advance()
        return entry.job

    async def poll(self, name: str, seconds: float, calls: int) -> Job | None:
        entry = self._known.get(name)
        if entry is None:
            return None
        entry.calls = max(entry.calls, calls)
        await wait(entry.ended, seconds)
        return entry.job

    async def body(self, name: str) -> bytes | None:
        return self._known[name].body if name in self._known else None

    async def overview(self) -> Overview:
        active = [entry.job for entry in self._known.values() if not entry.job.ended]
        return Overview(active, list(self._recent), await self.offers(), dict(self.counts))

    def _advance(self) -> None:
        while len(self._running) < self.builder.slots:
            ready = [e for e in self._queued.values() if e.job.line not in self._running]
            if not ready:
                return
            entry = max(ready, key=lambda entry: entry.calls)
            del self._queued[entry.job.id]
            entry.job = replace(entry.job, state="running", worker=worker_name(), attempts=1)
            self._running[entry.job.line] = asyncio.create_task(self._run(entry))

    async def _run(self, entry: _Entry) -> None:
        def build() -> Job:
            assert entry.body is not None
            ended = self.builder.run(entry.job, messages.decode_request(entry.body))
            if ended.cause:
                # The failure's traceback is in a cycle that holds the whole request.
                gc.collect()
            return ended

        loop = asyncio.get_running_loop()
        job = entry.job = await loop.run_in_executor(self._threads, build)
        entry.body = None
        entry.ended.set()
        if tally := job.tally():
            self.counts.update(tally)
            self._recent.appendleft(job)
        del self._running[job.line]
        loop.call_later(job.kept_seconds, self._forget, entry)
        self._advance()

    def _forget(self, entry: _Entry) -> None:
        if self._known.get(entry.job.id) is entry:
            del self._known[entry.job.id]


async def wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
