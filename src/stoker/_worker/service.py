"""`stoker worker`: takes jobs from the broker until a signal arrives.

It drives Dramatiq's consumers itself. Dramatiq's own worker takes a message from every queue ahead
of time, where idle workers cannot reach it.
"""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from stoker._errors import UnreachableError, describe
from stoker._log import event
from stoker._protocol.messages import decode_request
from stoker._worker.broker import Broker
from stoker._worker.builder import Builder
from stoker._worker.record import Job, Offer

_BEAT_SECONDS, _IDLE_SECONDS = 2, 0.25
# Here a job outlives its client, who would otherwise post it again.
_STORE_PATIENCE = 120


class _Slot:
    """Runs one job at a time."""

    def __init__(
        self, broker: Broker, builder: Builder, offer: Offer, lookout: threading.Lock
    ) -> None:
        self.broker, self.builder, self.offer, self.lookout = broker, builder, offer, lookout
        self.stopping = builder.engine.closed
        self.job: Job | None = None
        self._holding = threading.Lock()
        self._connect()

    def work(self) -> None:
        while not self.stopping.is_set():
            try:
                with self.broker.reached():
                    orphans, queues = self._await_work()
                    # Dramatiq gives a dead worker's message back too, but at the end of the queue.
                    busy = any(map(self._run, orphans)) or self._take_message(queues)
            except Exception as error:
                if not isinstance(error, UnreachableError):
                    event("job unreadable", logging.ERROR, reason=describe(error))
                # A message may have been handed over unheard. It comes back once its owner is gone.
                self._connect()
                busy = False
            if not busy:
                self.stopping.wait(_IDLE_SECONDS)

    def beat(self) -> None:
        with self._holding, self.broker.reached():
            if self.job:
                self.broker.hold(self.job)
                # Any command is a heartbeat to Dramatiq.
                self._queues.do_qsize(self.job.queue)

    def _connect(self) -> None:
        self._queues = self.broker.queues()
        self._consumers = [self._queues.consume(name, 1, 0) for name in self.offer.queues]

    def _await_work(self) -> tuple[list[Job], set[str]]:
        """Orphans, and queues with a message. Of the idle slots, one looks, and it only reads."""
        with self.lookout:
            queues = self.offer.queues
            while not self.stopping.is_set():
                found = self.broker.orphans(queues), self.broker.with_waiting(queues)
                if any(found):
                    return found
                self.stopping.wait(_IDLE_SECONDS)
        return [], set()

    def _take_message(self, queues: set[str]) -> bool:
        for _ in self._consumers:
            # In turn, so that no platform starves another.
            self._consumers.append(consumer := self._consumers.pop(0))
            if consumer.queue_name not in queues or (message := next(consumer)) is None:
                continue
            [job] = self.broker.jobs([message.args[0]])
            if job is None or job.ended or self._run(job):
                consumer.ack(message)
                return True
            consumer.requeue([message])
            consumer.queued_message_ids.clear()
        return False

    def _run(self, waiting: Job) -> bool:
        """Whether this brought the job to its end."""
        job = self.job = self.broker.claim(waiting, self.offer.name)
        if job is None:
            return False
        try:
            if body := self.broker.body(job.id):
                ended = self.builder.run(job, decode_request(body))
            else:
                ended = replace(job, state="failed", reason="its request is lost", cause="storage")
            if self.stopping.is_set() and ended.state == "failed":
                ended = replace(job, state="queued", worker="", attempts=job.attempts - 1)
        finally:
            with self._holding:
                self.job = None
        while True:
            try:
                self.broker.release(ended)
                return ended.ended
            except UnreachableError:
                if self.stopping.wait(1):
                    raise


def work(broker: Broker, builder: Builder, ready: Callable[[Offer], None]) -> None:
    offer, stop = builder.offer(), threading.Event()
    broker.announce(offer)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    builder.patience = _STORE_PATIENCE
    builder.engine.start()
    lookout = threading.Lock()
    slots = [_Slot(broker, builder, offer, lookout) for _ in range(builder.slots)]
    threads = [threading.Thread(target=slot.work, daemon=True) for slot in slots]
    for thread in threads:
        thread.start()
    ready(offer)
    reachable = True
    while not stop.wait(_BEAT_SECONDS if reachable else _IDLE_SECONDS):
        try:
            for slot in slots:
                slot.beat()
            broker.announce(offer)
            broker.reclaim(offer.queues)
        except UnreachableError as error:
            if reachable:
                event("broker lost", logging.WARNING, reason=str(error))
            reachable = False
        else:
            if not reachable:
                event("broker back")
            reachable = True
    builder.engine.close()
    deadline = time.monotonic() + 5
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    with contextlib.suppress(UnreachableError):
        broker.withdraw(offer)
