"""A store's files in S3. docs/server.md lists the AWS_* variables that it reads."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from obstore.exceptions import BaseError, NotFoundError
from obstore.store import S3Store

from stoker._choices import switch
from stoker._errors import SettingError, UnreachableError, describe
from stoker._store.files import File

# S3 keeps no time of last use, so a file that is read after this long is written again.
REFRESH_SECONDS = 3600
# A client waits 10 s for its next byte, and should hear of a failure before that.
SILENCE_SECONDS = 7
# An upload hears nothing until it ends, so each part of a larger file than _PIECE has this long.
_PART_SECONDS, _PARTS_AT_ONCE = 120, 2
_PIECE = 256 << 10


class Bucket:
    def __init__(self, url: str) -> None:
        self.url = url
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        if not bucket or "@" in bucket:
            raise SettingError(
                "give the store as s3://BUCKET/PREFIX, and its keys in AWS_* variables"
            )
        names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        endpoint = next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)
        is_plain = str(endpoint).lower().startswith("http://")
        allows_http = switch("AWS_ALLOW_HTTP", os.environ.get("AWS_ALLOW_HTTP", "").strip() or True)
        if is_plain and not allows_http:
            raise SettingError(f"the endpoint of {url} has no TLS, and AWS_ALLOW_HTTP forbids that")

        def opened(silence: int) -> S3Store:
            return S3Store(
                bucket,
                prefix=prefix.strip("/") or None,
                # Not every store has bulk deletes, and each file is removed by itself anyway.
                config={"disable_bulk_delete": True},
                client_options={
                    "allow_http": is_plain or ("AWS_ALLOW_HTTP" in os.environ and allows_http),
                    "connect_timeout": timedelta(seconds=2),
                    "read_timeout": timedelta(seconds=silence),
                    "timeout": timedelta(hours=1),
                },
                # No attempt starts after this, so a request ends before its client gives up.
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=1)},
            )

        try:
            self._s3, self._uploads = opened(SILENCE_SECONDS), opened(_PART_SECONDS)
        except (BaseError, ValueError) as error:
            raise SettingError(f"the store {url} cannot be opened: {describe(error)}") from None
        self._refreshing: dict[str, threading.Thread] = {}

    def __str__(self) -> str:
        return self.url

    def read(self, path: str, use: bool) -> bytes:
        with self._reached():
            found = self._s3.get(path)
            is_due = _is_due(found)
            data = bytes(found.bytes())
        if use and is_due:
            with contextlib.suppress(UnreachableError):
                self.write(path, data)
        return data

    def stream(self, path: str) -> tuple[int, Iterator[bytes]]:
        def pieces() -> Iterator[bytes]:
            with self._reached():
                yield from map(bytes, found.stream(_PIECE))

        with self._reached():
            found = self._s3.get(path)
        # Aside, since a client is waiting, and once, since a fleet may be.
        if _is_due(found):
            thread = threading.Thread(target=self._refresh, args=(path,), daemon=True)
            if self._refreshing.setdefault(path, thread) is thread:
                thread.start()
        return found.meta["size"], pieces()

    def _refresh(self, path: str) -> None:
        with contextlib.suppress(OSError, UnreachableError):
            self.read(path, use=True)
        del self._refreshing[path]

    def write(self, path: str, data: bytes) -> None:
        s3 = self._uploads if len(data) > _PIECE else self._s3
        with self._reached(may_lack=False):
            s3.put(path, data, max_concurrency=_PARTS_AT_ONCE)

    def exists(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError), self._reached():
            self._s3.head(path)
            return True
        return False

    def names(self, folder: str) -> list[str]:
        with self._reached(may_lack=False):
            found = self._s3.list_with_delimiter(folder)
        paths = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        return sorted(path.rpartition("/")[2] for path in paths)

    def walk(self, folder: str = "") -> Iterator[File]:
        with self._reached(may_lack=False):
            for page in self._s3.list(folder or None, chunk_size=1000):
                for each in page:
                    yield File(each["last_modified"].timestamp(), each["size"], each["path"])

    def remove(self, path: str) -> str | None:
        try:
            with contextlib.suppress(FileNotFoundError), self._reached():
                self._s3.delete(path)
        except UnreachableError as error:
            return f"a file cannot be removed, which needs s3:DeleteObject; {error}"
        return None

    @contextlib.contextmanager
    def _reached(self, may_lack: bool = True) -> Iterator[None]:
        """An outage is no miss, or it would set off a build of everything."""
        try:
            yield
        except (BaseError, OSError) as error:
            if may_lack and isinstance(error, NotFoundError | FileNotFoundError):
                raise FileNotFoundError(2, "No such object") from None
            raise UnreachableError(f"the store {self.url} failed: {describe(error)}") from None


def _is_due(found: Any) -> bool:
    return bool(found.meta["last_modified"].timestamp() < time.time() - REFRESH_SECONDS)
