"""A job from start to end: built unless stored, tried again if unlucky, signed and published.

Nothing else writes artifacts to a server's store.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec import UNSET
from msgspec.structs import replace

from stoker import _cgroups
from stoker._errors import (
    BuildError,
    CorruptError,
    SettingError,
    StokerError,
    UnreachableError,
    describe,
)
from stoker._log import event
from stoker._protocol import messages, options, signing
from stoker._protocol.messages import BuildRequest, Variant
from stoker._store import Store
from stoker._store.files import Folder
from stoker._targets import Built
from stoker._worker import kernel, sandbox
from stoker._worker.engine import Engine
from stoker._worker.limits import Limits
from stoker._worker.record import TRANSIENT, Job, Offer

ATTEMPTS = 3
_T = TypeVar("_T")


def default_slots(memory: int = Limits.memory) -> int:
    """One a core, but no more than a container's limit can give this much memory each."""
    cores, most = _cgroups.cores(), _cgroups.memory()
    return cores if most is None else max(min(cores, most // max(memory, 1)), 1)


class Builder:
    def __init__(
        self,
        store: Store,
        slots: int,
        limits: Limits,
        signer: signing.Signer | None = None,
        platforms: Sequence[str] = (),
        sandboxed: bool = True,
        secrets: Sequence[Path] = (),
        gpus: Sequence[str] = (),
    ) -> None:
        """`gpus` has the capabilities to build for beside those of this machine's GPUs."""
        self.gpus = gpus
        self.store, self.slots, self.signer, self.platforms = store, slots, signer, platforms
        self.engine = Engine(limits, self._sandbox(secrets) if sandboxed else None)
        # Seconds that a job waits for a store that is full or down, over all its attempts.
        self.patience = 0

    def offer(self) -> Offer:
        public_key = self.signer.public_key if self.signer else None
        offer = Offer.here(self.slots, public_key, self.platforms, self.gpus)
        return replace(offer, sandboxed=self.engine.sandbox is not None)

    def _sandbox(self, secrets: Sequence[Path]) -> sandbox.Sandbox | None:
        if (lack := sandbox.lack()) and self.signer:
            raise SettingError(
                f"jobs can have no sandbox here ({lack}), so a flaw in a compiler would expose the"
                " signing key; use a newer kernel, or accept that with --no-sandbox"
            )
        secrets = (*secrets, *sandbox.named_secrets())
        if isinstance(files := self.store.files, Folder):
            secrets = (*secrets, files.root, files.root.with_name("traces"))
        return None if lack else sandbox.Sandbox(kernel.landlock_version(), tuple(secrets))

    def run(self, job: Job, request: BuildRequest) -> Job:
        """The job as it ended. Its `attempts` count those of workers that died with it."""
        began = time.monotonic()
        failure = BuildError(f"{ATTEMPTS} workers died while building it", cause="crash")
        while job.attempts <= ATTEMPTS:
            event("build started", **_facts(job))
            try:
                return self._done(job, request)
            except BuildError as error:
                failure = error
            except (OSError, UnreachableError) as error:
                reason = f"the result cannot be stored: {getattr(error, 'strerror', error)}"
                failure = BuildError(reason, cause="storage")
            except Exception as error:
                failure = BuildError(describe(error), cause="crash")
            final = failure.cause not in TRANSIENT or job.attempts == ATTEMPTS
            if final or self.engine.closed.wait(job.attempts):
                break
            event("build retried", logging.WARNING, **_facts(job), reason=str(failure))
            job = replace(job, attempts=job.attempts + 1)
        return self._failed(replace(job, seconds=time.monotonic() - began), request, failure)

    def _done(self, job: Job, request: BuildRequest) -> Job:
        keys = [self.signer.public_key] if self.signer else []
        found = self._patiently(job, lambda: self.store.variants(request.parts.key))
        stored = signing.trusted(found, keys)
        is_served = bool(messages.matching(stored, [request.platform], request.hints))
        stored = [variant for variant in stored if not (job.tunes and variant.is_untuned)]
        for variant in messages.matching(stored, [request.platform], request.hints):
            try:
                variant.read(self.store.get)
                return replace(job, state="done", variant=variant, notes=variant.notes)
            except CorruptError:
                stored.remove(variant)
        cap = options.TARGETS[request.parts.target]
        if sum(variant.platform == request.platform for variant in stored) >= cap:
            reason = f"the graph has its {cap} variants, and none fits these sizes"
            raise BuildError(reason, cause="variants")
        variant = self._build(job, request, is_served)
        event("build done", **_facts(job), seconds=variant.seconds)
        result = {"variant": variant, "notes": variant.notes, "seconds": variant.seconds}
        return replace(job, state="done", built=True, **result)

    def _build(self, job: Job, request: BuildRequest, is_served: bool) -> Variant:
        on_gpu = self.offer().can_tune(request.parts)
        try:
            made = self.engine.build(request, on_gpu)
        except BuildError as error:
            # The GPU may be full, or closed to the sandbox. Untuned code is better than none.
            if not on_gpu or is_served or error.cause not in ("compiler", "crash"):
                raise
            event("tuning failed", logging.WARNING, **_facts(job), reason=describe(error))
            made = self.engine.build(request, on_gpu := False)
        is_untuned = bool(request.parts.gpu) and not on_gpu
        return self._patiently(job, lambda: self._publish(request, *made, is_untuned))

    def _patiently(self, job: Job, use_store: Callable[[], _T]) -> _T:
        deadline, pause = time.monotonic() + self.patience / ATTEMPTS, 1
        while True:
            try:
                return use_store()
            except (OSError, UnreachableError) as error:
                if time.monotonic() >= deadline:
                    raise
                event("store awaited", logging.WARNING, **_facts(job), reason=describe(error))
                if self.engine.closed.wait(pause):
                    raise
                pause = min(2 * pause, 8)

    def _publish(
        self, request: BuildRequest, built: Built, seconds: float, log: bytes, is_untuned: bool
    ) -> Variant:
        notes = {**built.notes, "graph": request.graph, "log": log}
        variant = Variant(
            request.parts,
            request.platform,
            built.needs,
            built.guards,
            notes={name: self.store.put(data) for name, data in notes.items()},
            blobs={name: self.store.put(data) for name, data in built.blobs.items()},
            seconds=round(seconds, 2),
            hints=request.hints,
            more={"untuned": True} if is_untuned else UNSET,
        )
        variant = self.signer.sign(variant) if self.signer else variant
        self.store.add(variant)
        return variant

    def _failed(self, job: Job, request: BuildRequest, error: BuildError) -> Job:
        notes = {}
        with contextlib.suppress(OSError, StokerError):
            for name, data in (("graph", request.graph), ("log", error.log.encode())):
                notes[name] = self.store.put(data)
        job = replace(job, state="failed", reason=describe(error), cause=error.cause, notes=notes)
        why = {"cause": job.cause, "reason": job.reason, "log": error.log[-4000:]}
        event("build failed", logging.WARNING, **_facts(job), **why)
        return job


def _facts(job: Job) -> dict[str, object]:
    names = {"job": job.id, "key": job.parts.key, "attempt": job.attempts}
    return names | {"target": job.parts.target, "platform": job.platform}
