"""The server's routes, as methods.

It uses http.client, which torch has imported already. Importing another library would hold the
GIL for a tenth of a second, beside the caller's first request.
"""

# The first connection would import this on its own thread, and a fork then could hang the child.
import encodings.idna  # noqa: F401
import functools
import http.client
import ssl
import time
from typing import TypeVar
from urllib.parse import urlsplit

from stoker._client import embedded
from stoker._errors import BuildError, CorruptError, FormatError, UnreachableError, describe
from stoker._protocol import messages
from stoker._protocol.key import digest
from stoker._protocol.messages import BuildStatus, Health, Lookup, Refusal, Variant
from stoker._settings import Settings

TIMEOUT = 10
_LONGEST_RETRY_AFTER = 300
T = TypeVar("T")
# When each server with a full queue may be asked again, by any graph of this process.
_busy_until: dict[str | None, float] = {}


class Client:
    def __init__(self, settings: Settings, start: bool = True) -> None:
        self.settings = settings
        self.start = start
        self.name = f"the server at {settings.server}" if settings.server else "the embedded server"

    def health(self) -> Health:
        data = self._request("GET", "/healthz")
        if data == b'{"ok":true}':
            raise UnreachableError(f"{self.name} is up, and needs STOKER_TOKEN")
        return self._parse(data, Health)

    def lookup(self, key: str) -> tuple[Variant, ...]:
        return self._parse(self._request("GET", f"/v1/keys/{key}"), Lookup).variants

    def submit(self, body: bytes) -> BuildStatus:
        while (left := _busy_until.get(self.settings.server, 0) - time.monotonic()) > 0:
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

    def _parse(self, data: bytes | None, kind: type[T]) -> T:
        try:
            return messages.from_json(data or b"", kind)
        except FormatError:
            raise UnreachableError(f"{self.name} does not answer as a stoker server") from None

    def _request(
        self, method: str, path: str, body: bytes | None = None, wait: int = 0
    ) -> bytes | None:
        token = self.settings.token if self.settings.server else None
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            connection, prefix = self._connect(TIMEOUT + wait)
            try:
                connection.request(method, prefix + path, body, headers)
                response = connection.getresponse()
                status, data = response.status, response.read(messages.MAX_BLOB)
            finally:
                connection.close()
        except (OSError, http.client.HTTPException) as error:
            raise UnreachableError(f"{self.name} cannot be reached ({describe(error)})") from None
        if status in (200, 202):
            return data
        if status == 404:
            return None
        if status == 429 and (after := response.getheader("Retry-After", "")).isdecimal():
            seconds = min(int(after[:9]), _LONGEST_RETRY_AFTER)
            _busy_until[self.settings.server] = time.monotonic() + seconds
        try:
            cause = messages.from_json(data, Refusal).error
        except FormatError:
            cause = http.client.responses.get(status, "no reason given")
        final = status in (400, 413, 422)
        raise (BuildError if final else UnreachableError)(f"{self.name} answered {status}: {cause}")

    def _connect(self, timeout: float) -> tuple[http.client.HTTPConnection, str]:
        if self.settings.server is None:
            connection = http.client.HTTPConnection("localhost")
            connection.sock = embedded.connect(self.settings, timeout, self.start)
            return connection, ""
        url = urlsplit(self.settings.server)
        if url.scheme == "http":
            return http.client.HTTPConnection(url.netloc, timeout=timeout), url.path
        context = _tls(self.settings.ca_file)
        return http.client.HTTPSConnection(url.netloc, timeout=timeout, context=context), url.path


@functools.cache
def _tls(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise UnreachableError(f"STOKER_CA_FILE {ca_file} cannot be read: {error}") from None
