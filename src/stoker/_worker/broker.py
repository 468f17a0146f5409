"""What a cluster shares in Valkey: Dramatiq's queues, and beside them the jobs and the workers.

A message only names a job. The job's record is the truth, so a repeated message is harmless.
"""

import contextlib
import itertools
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import redis
from dramatiq import Message
from dramatiq.brokers.redis import MAINTENANCE_SCALE, RedisBroker
from dramatiq.errors import BrokerConnectionError
from msgspec.structs import replace
from redis.backoff import NoBackoff
from redis.retry import Retry

from stoker._errors import SettingError, UnreachableError, describe
from stoker._protocol.messages import from_json, to_json
from stoker._worker.record import RECENT, Job, Offer, QueueFullError

# A worker that has been silent this long has lost its jobs.
LEASE_SECONDS = 10
# Its platforms are still accepted for this long, since it is probably being restarted.
_OFFER_SECONDS = 60
# A job that no worker takes is dropped in the end.
_JOB_SECONDS = 24 * 3600
_ACTIVE, _RUNNING, _RECENT, _TOTALS, _WORKERS, _QUEUES = (
    f"stoker:{name}" for name in ("active", "running", "recent", "totals", "workers", "queue")
)


class Broker:
    def __init__(self, url: str) -> None:
        try:
            # A command is never sent twice, since its first answer may be all that was lost.
            self._valkey: Any = redis.Redis.from_url(
                url, socket_timeout=5, socket_connect_timeout=5, retry=Retry(NoBackoff(), 0)
            )
        except ValueError:
            raise SettingError(
                "give the broker as redis://HOST:PORT, or rediss:// for TLS"
            ) from None
        # Without its password.
        self.name = f"the broker at {urlsplit(url).netloc.rpartition('@')[2] or 'a local socket'}"
        self._own_queues = self._for_sending(self._valkey)

    def check(self) -> None:
        """Raises SettingError if this Valkey could never serve. One that is down may yet come."""
        try:
            self._valkey.mget(_ACTIVE, _RUNNING, _RECENT)
        except redis.exceptions.NoPermissionError as error:
            raise SettingError(f"{self.name} must allow the keys stoker:*: {error}") from None
        except redis.ResponseError as error:
            if re.search("(?i)slot|cluster|moved", f"{type(error).__name__} {error}"):
                raise SettingError(
                    f"{self.name} is in cluster mode, where a job cannot be queued in one"
                    " transaction; use a Valkey with `cluster-enabled no`"
                ) from None
        except redis.RedisError:
            return
        try:
            self._valkey.keys(_WORKERS)
        except redis.ResponseError:
            raise SettingError(
                f"{self.name} refuses KEYS, which hands a dead worker's jobs to another;"
                " allow that command, with `+keys` in the user's ACL"
            ) from None

    @contextlib.contextmanager
    def reached(self) -> Iterator[Any]:
        try:
            yield self._valkey
        except (redis.RedisError, BrokerConnectionError) as error:
            raise UnreachableError(f"{self.name} failed: {describe(error)}") from None

    def queues(self, client: Any = None) -> Any:
        """Each is one worker to Dramatiq, which gives its messages back if it is silent."""
        return RedisBroker(  # type: ignore[no-untyped-call]
            client=client or self._valkey,
            middleware=[],
            namespace=_QUEUES,
            heartbeat_timeout=LEASE_SECONDS * 1000,
            maintenance_chance=MAINTENANCE_SCALE,
        )

    def _for_sending(self, client: Any) -> Any:
        """Dramatiq lists every sender among its workers, so all senders have one name."""
        queues = self.queues(client)
        queues.broker_id = "servers"
        return queues

    def with_waiting(self, queues: Sequence[str]) -> set[str]:
        """The queues in which a message waits. To ask Dramatiq would write, and so sync a disk."""
        with self.reached() as valkey, valkey.pipeline(transaction=False) as pipe:
            for name in queues:
                pipe.llen(f"{_QUEUES}:{name}")
            return set(itertools.compress(queues, pipe.execute()))

    def reclaim(self, queues: Sequence[str]) -> None:
        """Dramatiq gives back a dead worker's messages only when asked about their queue."""
        with self.reached() as valkey, valkey.pipeline(transaction=False) as pipe:
            for name in queues:
                pipe.hlen(f"{_QUEUES}:{name}.msgs")
            for name in itertools.compress(queues, pipe.execute()):
                self._own_queues.do_qsize(name)

    def submit(self, job: Job, body: bytes, most: int) -> Job:
        """An equal job that is known already, or else this one. Its record and its message are
        written in one transaction, so no accepted job is without a message."""

        def admit(pipe: Any) -> Job:
            known = _job(pipe.get(f"stoker:job:{job.id}"))
            # A job that is done, but whose result is not stored, lost it to eviction or corruption.
            if known and known.state != "done":
                return known
            pipe.zremrangebyscore(_ACTIVE, 0, time.time() - _JOB_SECONDS)
            if pipe.zcard(_ACTIVE) - pipe.scard(_RUNNING) >= most:
                raise QueueFullError(most)
            # Dramatiq's first command asks Valkey a question, which a transaction cannot answer.
            self._own_queues.do_qsize(job.queue)
            pipe.multi()
            pipe.set(f"stoker:job:{job.id}", to_json(job), ex=_JOB_SECONDS)
            pipe.set(f"stoker:request:{job.id}", body, ex=_JOB_SECONDS)
            pipe.zadd(_ACTIVE, {job.id: job.submitted})
            self._for_sending(pipe).enqueue(Message(job.queue, "build", (job.id,), {}, {}))
            return job

        with self.reached() as valkey:
            found: Job = valkey.transaction(admit, f"stoker:job:{job.id}", value_from_callable=True)
            return found

    def jobs(self, names: Sequence[str]) -> list[Job | None]:
        with self.reached() as valkey:
            return [*map(_job, valkey.mget([f"stoker:job:{n}" for n in names]))] if names else []

    def body(self, name: str) -> bytes | None:
        """A job's request, as its client sent it."""
        with self.reached() as valkey:
            body: bytes | None = valkey.get(f"stoker:request:{name}")
            return body

    def active(self) -> list[Job]:
        with self.reached() as valkey:
            return [*filter(None, self.jobs([n.decode() for n in valkey.zrange(_ACTIVE, 0, -1)]))]

    def running(self) -> list[Job]:
        """Those of dead workers too."""
        with self.reached() as valkey:
            return [*filter(None, self.jobs([n.decode() for n in valkey.smembers(_RUNNING)]))]

    def orphans(self, queues: Sequence[str]) -> list[Job]:
        """The jobs of these queues that were begun, and that no worker holds now."""
        jobs = [job for job in self.running() if job.queue in queues]
        with self.reached() as valkey:
            holders = valkey.mget([f"stoker:line:{job.line}" for job in jobs]) if jobs else []
        return [job for job, holder in zip(jobs, holders) if holder is None]

    def recent(self) -> list[Job]:
        with self.reached() as valkey:
            return [from_json(data, Job) for data in valkey.lrange(_RECENT, 0, -1)]

    def totals(self, more: Mapping[str, float]) -> dict[str, float]:
        with self.reached() as valkey, valkey.pipeline() as pipe:
            _add(pipe, more)
            return {n.decode(): float(v) for n, v in pipe.hgetall(_TOTALS).execute()[-1].items()}

    def claim(self, job: Job, worker: str) -> Job | None:
        """The job, now this worker's. None if it has ended, or if its line is taken."""
        with self.reached() as valkey:
            if not valkey.set(f"stoker:line:{job.line}", worker, nx=True, ex=LEASE_SECONDS):
                return None
            [now] = self.jobs([job.id])
            if now is None or now.ended:
                valkey.delete(f"stoker:line:{job.line}")
                return None
            now = replace(now, state="running", worker=worker, attempts=now.attempts + 1)
            pipe = valkey.pipeline().set(f"stoker:job:{job.id}", to_json(now), ex=_JOB_SECONDS)
            pipe.sadd(_RUNNING, job.id).execute()
            return now

    def hold(self, job: Job) -> None:
        with self.reached() as valkey:
            valkey.set(f"stoker:line:{job.line}", job.worker, ex=LEASE_SECONDS)

    def release(self, job: Job) -> None:
        """Record how it ended or, if it has not, leave it for another worker."""
        with self.reached() as valkey, valkey.pipeline() as pipe:
            pipe.delete(f"stoker:line:{job.line}")
            seconds = job.kept_seconds if job.ended else _JOB_SECONDS
            pipe.set(f"stoker:job:{job.id}", to_json(job), ex=seconds)
            if job.ended:
                pipe.delete(f"stoker:request:{job.id}").zrem(_ACTIVE, job.id).srem(_RUNNING, job.id)
            if tally := job.tally():
                _add(pipe, tally)
                pipe.lpush(_RECENT, to_json(job)).ltrim(_RECENT, 0, RECENT - 1)
            pipe.execute()

    def announce(self, offer: Offer) -> None:
        with self.reached() as valkey, valkey.pipeline() as pipe:
            pipe.set(f"stoker:worker:{offer.name}", to_json(offer), ex=_OFFER_SECONDS)
            pipe.sadd(_WORKERS, offer.name).execute()

    def withdraw(self, offer: Offer) -> None:
        with self.reached() as valkey:
            valkey.expire(f"stoker:worker:{offer.name}", _OFFER_SECONDS - LEASE_SECONDS - 1)

    def offers(self, live: bool = False) -> list[Offer]:
        with self.reached() as valkey, valkey.pipeline() as pipe:
            names = sorted(name.decode() for name in valkey.smembers(_WORKERS))
            for name in names:
                pipe.get(f"stoker:worker:{name}").ttl(f"stoker:worker:{name}")
            answers, found = pipe.execute(), []
            for name, data, left in zip(names, answers[::2], answers[1::2]):
                if data is None:
                    valkey.srem(_WORKERS, name)
                elif not live or left >= _OFFER_SECONDS - LEASE_SECONDS:
                    found.append(from_json(data, Offer))
            return found


def _job(data: bytes | None) -> Job | None:
    return from_json(data, Job) if data else None


def _add(pipe: Any, amounts: Mapping[str, float]) -> None:
    for name, amount in amounts.items():
        pipe.hincrbyfloat(_TOTALS, name, amount)
