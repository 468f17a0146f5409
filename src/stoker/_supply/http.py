"""The server's routes, as methods."""

import functools
import http.client
import time
from typing import TYPE_CHECKING, TypeVar

from stoker._errors import BuildError, CorruptError, FormatError, UnreachableError
from stoker._protocol import messages
from stoker._protocol.key import digest
from stoker._protocol.messages import BuildStatus, Health, Lookup, Refusal, Traces, Variant
from stoker._settings import Settings

if TYPE_CHECKING:
    from stoker._supply.transport import Transport

TIMEOUT = 10
_LONGEST_RETRY_AFTER = 300
T = TypeVar("T")
# When each server may be asked again by any graph of this process, after a 429 or a 503.
_not_before: dict[tuple[str | None, int], float] = {}
_ADVICE = {
    401: "set STOKER_TOKEN to one of its tokens. A token follows no redirect to another host",
    407: "put the proxy's user and password in its URL, as in http://USER:PASSWORD@proxy:3128",
}


class Client:
    def __init__(self, settings: Settings, start: bool = True) -> None:
        self.settings, self.start = settings, start
        self.name = f"the server at {settings.server}" if settings.server else "the embedded server"

    @functools.cached_property
    def transport(self) -> "Transport":
        """Its import takes a twentieth of a second, which a warm process never pays."""
        from stoker._supply.transport import Transport

        return Transport(self.settings, self.name, self.start)

    def health(self) -> Health:
        data = self._request("GET", "/healthz")
        if data == b'{"ok":true}':
            raise UnreachableError(f"{self.name} is up, and needs STOKER_TOKEN")
        return self._parse(data, Health)

    def lookup(self, key: str) -> tuple[Variant, ...]:
        return self._parse(self._request("GET", f"/v1/keys/{key}"), Lookup).variants

    def submit(self, body: bytes) -> BuildStatus:
        while (left := self._pause(429)) > 0:
            time.sleep(left)
        return self._parse(self._request("POST", "/v1/builds", body), BuildStatus)

    def poll(self, job: str, calls: int, seconds: int) -> BuildStatus | None:
        """None if the server has forgotten the job, as it has after a restart."""
        data = self._request("GET", f"/v1/builds/{job}?wait={seconds}&calls={calls}", wait=seconds)
        return None if data is None else self._parse(data, BuildStatus)

    def blob(self, name: str) -> bytes:
        data = self._request("GET", f"/v1/blobs/{name}")
        if data is None or digest(data) != name:
            raise CorruptError(f"an artifact from {self.name} is corrupt, truncated or gone")
        return data

    def traces(self, name: str) -> list[str]:
        return self._parse(self._request("GET", f"/v1/traces/{name}"), Traces).traces

    def trace(self, name: str, id: str) -> bytes | None:
        data = self._request("GET", f"/v1/traces/{name}/{id}")
        if data is not None and digest(data) != id:
            raise CorruptError(f"a trace from {self.name} is corrupt or truncated")
        return data

    def publish(self, name: str, data: bytes) -> None:
        if self._request("PUT", f"/v1/traces/{name}/{digest(data)}", data) is None:
            raise BuildError(f"{self.name} does not keep traces; upgrade it")

    def _parse(self, data: bytes | None, kind: type[T]) -> T:
        try:
            return messages.from_json(data or b"", kind)
        except FormatError:
            raise UnreachableError(f"{self.name} does not answer as a stoker server") from None

    def _request(
        self, method: str, path: str, body: bytes | None = None, wait: int = 0
    ) -> bytes | None:
        if (left := self._pause(503)) > TIMEOUT:
            # Sleeping would hold up `wait`, and the request is made again anyway.
            raise UnreachableError(f"{self.name} answered 503, and asked to be left alone for now")
        time.sleep(max(left, 0))
        status, data, seconds, _ = self.transport.exchange(method, path, body, TIMEOUT + wait)
        if status in (200, 202, 204):
            return data
        if status == 404:
            return None
        if status in (429, 503):
            until = time.monotonic() + min(seconds, _LONGEST_RETRY_AFTER)
            _not_before[self.settings.server, status] = until
        try:
            cause = messages.from_json(data, Refusal).error
        except FormatError:
            cause = http.client.responses.get(status, "no reason given")
            if status == 413:
                cause = (
                    f"a proxy in front of it limits the size of a request. Allow"
                    f" {messages.MAX_TRACE >> 20} MiB there, which for nginx is"
                    f" `client_max_body_size {messages.MAX_TRACE >> 20}m`"
                )
        cause += f"; {_ADVICE[status]}" if status in _ADVICE else ""
        final = status in (400, 413, 422)
        raise (BuildError if final else UnreachableError)(f"{self.name} answered {status}: {cause}")

    def _pause(self, status: int) -> float:
        return _not_before.get((self.settings.server, status), 0) - time.monotonic()
