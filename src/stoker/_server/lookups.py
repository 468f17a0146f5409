"""Answers to `GET /v1/keys`, which a fleet asks for the same few keys all at once."""

import asyncio
import time
from typing import NamedTuple

from stoker._protocol import messages
from stoker._store import Store

# A client that is given too few variants posts its job, which looks again.
_FRESH_SECONDS = 1
_MOST = 4096


class Answer(NamedTuple):
    body: bytes
    # What a build would have taken, or None for a miss.
    seconds: float | None


class Lookups:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._hits: dict[str, Answer] = {}
        self._since = 0.0

    async def find(self, key: str) -> Answer:
        if time.monotonic() > self._since + _FRESH_SECONDS or len(self._hits) >= _MOST:
            self.forget()
        answer = self._hits.get(key)
        if answer is None:
            hits, variants = self._hits, await asyncio.to_thread(self.store.variants, key)
            seconds = min((variant.seconds for variant in variants), default=None)
            answer = Answer(messages.to_json(messages.Lookup(tuple(variants))), seconds)
            if variants:
                hits[key] = answer
        return answer

    def forget(self) -> None:
        self._hits, self._since = {}, time.monotonic()
