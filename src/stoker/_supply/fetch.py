"""One attempt to get a variant from a server: look it up, or else have it built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stoker._errors import BuildError, UnreachableError
from stoker._log import count
from stoker._protocol import gpus, messages, signing
from stoker._protocol.messages import BuildRequest, Variant
from stoker._supply.http import Client

_FIRST_POLL, _LONGEST_POLL = 2, 20


@dataclass
class Fetch:
    client: Client
    request: BuildRequest
    # The platforms that would do, the best first.
    platforms: Sequence[str]
    # How often the graph has been called, which decides its place in the queue.
    calls: Callable[[], int]
    submitted: bool = False
    # Is told what is going on, in words.
    report: Callable[[str], object] = len

    def run(self) -> tuple[Variant, dict[str, bytes]]:
        read = self._read(self._look_up() or self._build())
        if not self.submitted:
            count("remote_hits")
        return read

    def tuned(self) -> tuple[Variant, dict[str, bytes]] | None:
        """In the place of an untuned variant. If there is none, a worker with the GPU makes one."""
        if (variant := self._look_up()) and not variant.is_untuned:
            return self._read(variant)
        if gpus.capability_of(self.request.parts.gpu) in self.client.health().tunes:
            self.client.submit(body := messages.encode_request(self.request))
            count("bytes_sent", len(body))
        return None

    def _look_up(self) -> Variant | None:
        found = self.client.lookup(self.request.parts.key)
        fitting = messages.matching(found, self.platforms, self.request.hints)
        trusted = signing.trusted(fitting, self.client.settings.public_keys)
        # One that needs a library which this host lacks is the last resort, for its message.
        return min(trusted, key=lambda v: bool(messages.missing_runtime(v)), default=None)

    def _read(self, variant: Variant) -> tuple[Variant, dict[str, bytes]]:
        key, public_keys = self.request.parts.key, self.client.settings.public_keys
        if variant.parts.key != key or not messages.matching(
            [variant], self.platforms, self.request.hints
        ):
            raise UnreachableError(f"{self.client.name} answered with another graph's artifact")
        blobs = variant.read(self.client.blob)
        signing.check(variant, blobs, public_keys)
        return variant, blobs

    def _build(self) -> Variant:
        body = messages.encode_request(self.request)
        if len(body) > messages.MAX_BODY:
            raise BuildError(f"the graph is larger than {messages.MAX_BODY} bytes, compressed")
        status = self.client.submit(body)
        count("bytes_sent", len(body))
        if not status.stored and not self.submitted:
            self.submitted = True
            count("builds")
        seconds = _FIRST_POLL
        while status.state in ("queued", "running"):
            doing = "building it" if status.state == "running" else "busy, and has queued its build"
            self.report(f"{self.client.name} is {doing}")
            # Short at first, when the count of calls still tells the server something new.
            polled = self.client.poll(status.id, self.calls(), seconds)
            seconds = min(seconds + _FIRST_POLL, _LONGEST_POLL)
            if polled is None:
                raise UnreachableError(f"{self.client.name} lost the job")
            status = polled
        if status.variant is None:
            error = UnreachableError if status.transient else BuildError
            raise error(f"the build failed: {status.reason}")
        return status.variant
