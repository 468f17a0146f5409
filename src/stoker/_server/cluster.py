"""The queue of a server that leaves jobs to workers. All that it knows is in the broker."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from dataclasses import dataclass, field

from stoker._errors import BuildError, UnreachableError
from stoker._log import event
from stoker._server.jobs import Overview, wait
from stoker._worker.broker import Broker
from stoker._worker.record import Job, Offer, able

_TICK_SECONDS = 0.1


@dataclass
class _Watch:
    job: Job | None
    waiters: int = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class ClusterJobs:
    def __init__(self, broker: Broker, most: int) -> None:
        self.broker, self.most = broker, most
        # Those that the broker has not been told of yet.
        self.counts: dict[str, float] = Counter()  # type: ignore[assignment]
        self._totals: dict[str, float] = {}
        self._offers = broker.offers()
        self._outage: str | None = None
        self._watched: dict[str, _Watch] = {}

    def start(self) -> None:
        self._ticking = asyncio.create_task(self._tick())

    def close(self) -> None:
        self._ticking.cancel()
        with contextlib.suppress(UnreachableError):
            self.broker.totals(self.counts)

    async def offers(self) -> list[Offer]:
        self._offers = await asyncio.to_thread(self.broker.offers)
        return self._offers

    async def submit(self, job: Job, body: bytes) -> Job:
        return await asyncio.to_thread(self.broker.submit, job, body, self.most)

    async def poll(self, name: str, seconds: float, calls: int) -> Job | None:
        if name not in self._watched or self._watched[name].ended.is_set():
            [job] = await asyncio.to_thread(self.broker.jobs, [name])
            if job is None or job.ended:
                return job
            if name not in self._watched or self._watched[name].ended.is_set():
                self._watched[name] = _Watch(job)
        watch = self._watched[name]
        watch.waiters += 1
        try:
            await wait(watch.ended, seconds)
        finally:
            watch.waiters -= 1
            if not watch.waiters and self._watched.get(name) is watch:
                del self._watched[name]
        if watch.job and not watch.job.ended:
            self._check_progress(watch.job)
        return watch.job

    async def body(self, name: str) -> bytes | None:
        return await asyncio.to_thread(self.broker.body, name)

    async def overview(self) -> Overview:
        def read() -> Overview:
            jobs = self.broker.active(), self.broker.recent()
            return Overview(*jobs, self.broker.offers(live=True), self._totals, broker=True)

        try:
            await self._share_counts()
            return await asyncio.to_thread(read)
        except UnreachableError:
            return Overview([], [], [], self._totals, broker=False)

    def _check_progress(self, job: Job) -> None:
        """A client is told when its wait has no end in sight. The job stays in the queue."""
        if self._outage:
            raise UnreachableError(self._outage)
        try:
            able(self._offers, job)
        except BuildError as error:
            raise UnreachableError(f"the job's workers are gone: {error}") from None

    async def _share_counts(self) -> None:
        more = dict(self.counts)
        self.counts.clear()
        try:
            self._totals = await asyncio.to_thread(self.broker.totals, more)
        except UnreachableError:
            self.counts.update(more)
            raise

    async def _tick(self) -> None:
        """One question to the broker serves every waiter."""
        shared = 0.0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                if self._outage or time.monotonic() > shared + 1:
                    shared = time.monotonic()
                    await self._share_counts()
                    await self.offers()
                await self._look()
            except Exception as error:
                if not self._outage:
                    event("broker lost", logging.WARNING, reason=str(error))
                self._outage = str(error)
            else:
                if self._outage:
                    event("broker back")
                self._outage = None

    async def _look(self) -> None:
        if watched := {n: w for n, w in self._watched.items() if not w.ended.is_set()}:
            jobs = await asyncio.to_thread(self.broker.jobs, list(watched))
            for watch, job in zip(watched.values(), jobs):
                watch.job = job
                if job is None or job.ended:
                    watch.ended.set()
