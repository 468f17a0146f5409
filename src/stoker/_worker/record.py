"""What is known of a job, and what a worker can build."""

import os
import socket
import time
from collections.abc import Sequence
from typing import Literal

import msgspec

from stoker import _targets
from stoker._errors import BuildError, StokerError, UnreachableError
from stoker._protocol import gpus, key, options, platform
from stoker._protocol.messages import BuildRequest, BuildStatus, Variant, no_worker_has
from stoker._torch import versions

# Why a job can fail. These are a metric's labels, so the list is closed.
CAUSES = ("compiler", "crash", "timeout", "memory", "output", "variants", "killed", "storage")
# These say nothing about the graph, so the job is tried again.
TRANSIENT = ("killed", "storage")
# The upper ends of the histogram of build seconds.
BUCKETS = (1, 2, 5, 10, 20, 60, 120, 300, 900)
RECENT = 50
_TUNED = " tuned"


class QueueFullError(StokerError):
    def __init__(self, most: int) -> None:
        super().__init__(f"the queue is full, with {most} jobs")


class Job(msgspec.Struct, frozen=True):
    id: str
    parts: key.Parts
    platform: str
    submitted: float
    state: Literal["queued", "running", "done", "failed"] = "queued"
    worker: str = ""
    attempts: int = 0
    seconds: float = 0
    variant: Variant | None = None
    # Whether the variant was made for this job, and not found in the store.
    built: bool = False
    reason: str | None = None
    cause: str = ""
    # The graph, the log and generated source, by digest.
    notes: dict[str, str] = {}
    # Whether it is for a worker that has the GPU, and is done only with a tuned variant.
    tunes: bool = False

    @property
    def ended(self) -> bool:
        return self.state in ("done", "failed")

    @property
    def line(self) -> str:
        """One job of a line runs at a time: its result usually serves the other sizes too."""
        return f"{self.parts.key}/{self.platform}"

    @property
    def queue(self) -> str:
        parts, gpu = self.parts, gpus.capability_of(self.parts.gpu) + _TUNED * self.tunes
        return _queue(self.platform, parts.target, gpu, parts.torch, parts.codegen)

    @property
    def kept_seconds(self) -> int:
        """How long it stays known once ended: long enough to spare a fleet from repeating a costly
        failure, but short enough that a mended worker is soon tried again."""
        lasting = self.state == "failed" and self.cause not in TRANSIENT
        return max(60, round(10 * self.seconds)) if lasting else 10 if self.cause else 60

    @property
    def status(self) -> BuildStatus:
        transient = self.cause in TRANSIENT
        return BuildStatus(self.id, self.state, self.reason, self.variant, transient=transient)

    def tally(self) -> dict[str, float]:
        """What it adds to the totals, once ended."""
        if not self.built:
            return {f"failures/{self.cause}": 1} if self.cause else {}
        bucket = next((str(end) for end in BUCKETS if self.seconds <= end), "+Inf")
        return {f"builds/{self.parts.target}": 1, f"within/{bucket}": 1, "seconds": self.seconds}


class Offer(msgspec.Struct, frozen=True):
    name: str
    slots: int
    torch: str
    system: str
    codegen: int
    platforms: tuple[str, ...]
    # Each target, with what the worker lacks for it.
    targets: dict[str, str | None]
    # The capabilities that it builds for.
    gpus: tuple[str, ...]
    public_key: str | None
    # What keeps it from building for the GPUs that it has.
    gpu_lack: str | None = None
    sandboxed: bool = False
    # Those of `gpus` that it can run kernels on.
    tunes: tuple[str, ...] = ()

    @classmethod
    def here(
        cls,
        slots: int,
        public_key: str | None,
        levels: Sequence[str] = (),
        absent: Sequence[str] = (),
    ) -> "Offer":
        """The compiler targets any level of its architecture, whatever this CPU runs. `absent` has
        the capabilities to build for beside those of its own GPUs."""
        lacks = {target: _targets.missing(target, to_build=True) for target in options.TARGETS}
        try:
            platform.compiler()
        except BuildError as error:
            lacks["inductor"] = str(error)
        wanted = sorted({*gpus.present(), *absent})
        gpu_lack = gpus.lack(tunes=False) if wanted else None
        built = () if gpu_lack else tuple(wanted)
        tunes = () if gpus.lack(tunes=True) else gpus.present()
        if gpus.rehearsing:
            built = tunes = (gpus.REHEARSAL,)
        return cls(
            worker_name(),
            slots,
            versions.build(),
            platform.system(),
            key.CODEGEN,
            tuple(filter(platform.same_architecture, levels or platform.PLATFORMS)),
            lacks,
            built,
            public_key,
            gpu_lack,
            tunes=() if gpus.are_hidden() else tunes,
        )

    @property
    def queues(self) -> list[str]:
        return [
            _queue(level, target, gpu, self.torch, self.codegen)
            for level in reversed(self.platforms)
            for target, lack in self.targets.items()
            for gpu in ("", *self.gpus, *(each + _TUNED for each in self.tunes))
            if lack is None
        ]

    def can_tune(self, parts: key.Parts) -> bool:
        return gpus.capability_of(parts.gpu) in self.tunes

    def objection(self, parts: key.Parts, level: str) -> str | None:
        if parts.codegen != self.codegen:
            older = "the client" if parts.codegen < self.codegen else "the server"
            return f"the client and the server have different releases of stoker; upgrade {older}"
        if parts.system != self.system:
            return f"the client's system is {parts.system[:80]}, the server's is {self.system}"
        if level not in self.platforms:
            only = ", ".join(self.platforms)
            return f"a {self.system} worker cannot build for {level[:80]!r}, only for {only}"
        if parts.gpu and self.gpu_lack:
            return f"the worker has a GPU, but to build for it, it needs {self.gpu_lack}"
        if parts.gpu and (wanted := gpus.capability_of(parts.gpu)) not in self.gpus:
            flag = f"--gpu {gpus.dotted(wanted[:16])}"
            return f"no worker builds for this GPU; give `stoker serve` or `stoker worker` {flag}"
        return self.targets.get(parts.target, f"no worker knows the target {parts.target}")


def worker_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def able(offers: Sequence[Offer], job: Job | BuildRequest) -> list[Offer]:
    """Those that can build it. Raises, with the reason, if there are none."""
    if not offers:
        raise UnreachableError("no worker is running; start `stoker worker`")
    builds = sorted({offer.torch for offer in offers})
    if job.parts.torch not in builds:
        raise BuildError(no_worker_has(job.parts.torch, builds))
    offers = [offer for offer in offers if offer.torch == job.parts.torch]
    objections = [offer.objection(job.parts, job.platform) for offer in offers]
    if all(objections):
        raise BuildError("; ".join(list(dict.fromkeys(map(str, objections)))[:3]))
    offers = [offer for offer, objection in zip(offers, objections) if not objection]
    if isinstance(job, Job) and job.tunes and not any(o.can_tune(job.parts) for o in offers):
        raise BuildError("no worker has the GPU to tune on")
    return offers


def job_for(request: BuildRequest, offers: Sequence[Offer]) -> Job:
    """It goes to a worker that has the GPU, if there is one. Such a job has a name of its own, so
    that the others can take the request once that worker has gone."""
    tunes = any(offer.can_tune(request.parts) for offer in able(offers, request))
    name = key.digest((request.job + _TUNED).encode()) if tunes else request.job
    return Job(name, request.parts, request.platform, time.time(), tunes=tunes)


def _queue(level: str, target: str, gpu: str, torch: str, codegen: int) -> str:
    return f"{level}_{target}_{key.digest(repr((gpu, torch, codegen)).encode())[:12]}"
