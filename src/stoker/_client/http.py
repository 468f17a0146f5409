"""The server's routes, as methods.

It uses http.client, which torch has imported already. Importing another library would hold the
GIL for a tenth of a second, beside the caller's first request.
"""

# The first connection would import this on its own thread, and a fork then could hang the child.
import encodings.idna  # noqa: F401
import http.client
import ssl
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from stoker._client import embedded
from stoker._errors import BuildError, CorruptError, FormatError, UnreachableError, describe
from stoker._graph import protocol
from stoker._graph.key import digest
from stoker._graph.protocol import BuildStatus, Health, Lookup, Variant
from stoker._settings import Settings

TIMEOUT = 10
POLL_SECONDS = 2
T = TypeVar("T")


class _Refusal(msgspec.Struct):
    error: str


class Client:
    def __init__(self, settings: Settings, start: bool = True) -> None:
        self.settings = settings
        self.start = start
        self.name = f"the server at {settings.server}" if settings.server else "the embedded server"

    def health(self) -> Health:
        return self._parse(self._request("GET", "/healthz"), Health)

    def lookup(self, key: str) -> tuple[Variant, ...]:
        return self._parse(self._request("GET", f"/v1/keys/{key}"), Lookup).variants

    def submit(self, body: bytes) -> BuildStatus:
        return self._parse(self._request("POST", "/v1/builds", body), BuildStatus)

    def poll(self, job: str, calls: int) -> BuildStatus | None:
        """None if the server has forgotten the job, as it has after a restart."""
        data = self._request("GET", f"/v1/builds/{job}?wait={POLL_SECONDS}&calls={calls}")
        return None if data is None else self._parse(data, BuildStatus)

    def blob(self, name: str) -> bytes:
        data = self._request("GET", f"/v1/blobs/{name}")
        if data is None or digest(data) != name:
            raise CorruptError(f"an artifact from {self.name} is corrupt, truncated or gone")
        return data

    def _parse(self, data: bytes | None, kind: type[T]) -> T:
        try:
            return protocol.from_json(data or b"", kind)
        except FormatError:
            raise UnreachableError(f"{self.name} does not answer as a stoker server") from None

    def _request(self, method: str, path: str, body: bytes | None = None) -> bytes | None:
        token = self.settings.token if self.settings.server else None
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            connection, prefix = self._connect()
            try:
                connection.request(method, prefix + path, body, headers)
                response = connection.getresponse()
                status, data = response.status, response.read(protocol.MAX_BLOB)
            finally:
                connection.close()
        except (OSError, http.client.HTTPException) as error:
            raise UnreachableError(f"{self.name} cannot be reached ({describe(error)})") from None
        if status in (200, 202):
            return data
        if status == 404:
            return None
        try:
            cause = protocol.from_json(data, _Refusal).error
        except FormatError:
            cause = http.client.responses.get(status, "no reason given")
        final = status in (400, 413, 422)
        raise (BuildError if final else UnreachableError)(f"{self.name} answered {status}: {cause}")

    def _connect(self) -> tuple[http.client.HTTPConnection, str]:
        if self.settings.server is None:
            connection = http.client.HTTPConnection("localhost")
            connection.sock = embedded.connect(self.settings, TIMEOUT, self.start)
            return connection, ""
        url = urlsplit(self.settings.server)
        if url.scheme == "http":
            return http.client.HTTPConnection(url.netloc, timeout=TIMEOUT), url.path
        context = ssl.create_default_context(cafile=self.settings.ca_file)
        return http.client.HTTPSConnection(url.netloc, timeout=TIMEOUT, context=context), url.path
