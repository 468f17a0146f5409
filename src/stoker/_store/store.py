"""The store: `blobs/<xx>/<digest>`, `keys/<key>/<digest>`, `requests/<key>/<digest>` and
`traces/<name>/<time>-<digest>`.

Every file is named by the digest of its contents, written atomically and verified when read, so
any number of processes can share a store without locks.
"""

import contextlib
import hashlib
import time
from collections.abc import Iterator
from pathlib import Path

from stoker._errors import CorruptError, FormatError, SettingError, needs_extra
from stoker._log import failed
from stoker._paths import typed
from stoker._protocol.key import digest
from stoker._protocol.messages import (
    BuildRequest,
    Variant,
    decode_request,
    encode_request,
    from_json,
    to_json,
)
from stoker._store.files import File, Files, Folder

# No writer takes this long between starting a variant's files and publishing it.
ABANDONED_SECONDS = 3600
# After this many, the rest will not be removed either.
_MAX_REFUSALS = 8
_KINDS = ("blobs", "keys", "requests", "traces")
# What else a home holds. All of it counts towards the cap, but a profile is the user's own work.
_CACHES, _KEPT = ("traces", "checks"), ("profiles",)


def open_store(place: str | Path, max_size: int) -> "Store":
    """From a folder like STOKER_HOME, or s3://BUCKET/PREFIX."""
    if isinstance(place, str) and place.startswith("s3://"):
        with needs_extra("cluster", "a store in S3"):
            from stoker._store.bucket import Bucket
        return Store(Bucket(place), max_size)
    if isinstance(place, str) and "://" in place:
        raise SettingError("the store must be a folder or s3://BUCKET/PREFIX")
    return Store(typed(place).absolute(), max_size)


def blob_path(name: str) -> str:
    return f"blobs/{name[:2]}/{name}"


def digest_in(path: str) -> str:
    return path[-64:]


class Store:
    def __init__(self, place: Path | Files, max_size: int) -> None:
        self.files = Folder(place / "store") if isinstance(place, Path) else place
        self._home = Folder(place) if isinstance(place, Path) else None
        self.max_size = max_size
        # Bytes that may be written before the size is measured again.
        self._room = 0

    def put(self, data: bytes) -> str:
        name = digest(data)
        self._write(blob_path(name), data)
        return name

    def get(self, name: str, use: bool = True) -> bytes:
        with _reading(name):
            return self.read(blob_path(name), use)

    def stream(self, name: str) -> tuple[int, Iterator[bytes]]:
        """A blob's size and pieces. The last piece comes only if all of them match the name."""

        def checked() -> Iterator[bytes]:
            hashed, left, piece = hashlib.sha256(), size, b""
            with _reading(name):
                for piece in pieces:
                    hashed.update(piece)
                    if (left := left - len(piece)) > 0:
                        yield piece
            self._check(blob_path(name), hashed.hexdigest())
            yield piece

        with _reading(name):
            size, pieces = self.files.stream(blob_path(name))
        return size, checked()

    def add(self, variant: Variant) -> None:
        """Publish a variant, whose blobs are stored already."""
        record = to_json(variant)
        self.keep(f"keys/{variant.parts.key}/{digest(record)}", record)

    def keep(self, path: str, data: bytes) -> None:
        """Write a file that is of use at once, and keep to the cap."""
        self._write(path, data)
        if self._room < 0:
            self.trim()

    def variants(self, key: str, use: bool = True) -> list[Variant]:
        """The whole variants of a key. One that has lost a blob is a miss, and is removed."""
        found = []
        for path in (f"keys/{key}/{name}" for name in self.files.names(f"keys/{key}")):
            try:
                variant = from_json(self.read(path, use), Variant)
            except (OSError, CorruptError, FormatError):
                continue
            if not all(self.files.exists(blob_path(name)) for name in variant.blobs.values()):
                self.files.remove(path)
            elif variant.parts.key == key:
                found.append(variant)
        return found

    def remember(self, request: BuildRequest) -> None:
        """Keep a key's first request, so that a miss can be explained even if no build follows."""
        folder = f"requests/{request.parts.key}"
        if not self.files.names(folder):
            data = encode_request(request, level=1)
            with contextlib.suppress(OSError):
                self._write(f"{folder}/{digest(data)}", data)

    def request(self, key: str) -> BuildRequest | None:
        for name in self.files.names(f"requests/{key}"):
            with contextlib.suppress(OSError, CorruptError, FormatError):
                return decode_request(self.read(f"requests/{key}/{name}"))
        return None

    def known_keys(self, prefix: str = "") -> list[str]:
        """Those that were built or asked for."""
        names = {name for kind in ("keys", "requests") for name in self.files.names(kind)}
        return sorted(name for name in names if name.startswith(prefix))

    def walk(self) -> Iterator[File]:
        """Only its own files, since a bucket may hold others."""
        for kind in _KINDS:
            yield from self.files.walk(kind)

    def size(self) -> int:
        return sum(file.size for file in (*self.walk(), *self._beside(_CACHES + _KEPT)))

    def count(self) -> int:
        return sum(not file.is_partial for file in self.files.walk("keys"))

    def trim(self) -> str | None:
        """Remove the least recently used files until the store and its home are within the cap.
        Gives the reason if that fails."""
        caches = set(self._beside(_CACHES))
        files = sorted((*self.walk(), *caches))
        total = sum(file.size for file in (*files, *self._beside(_KEPT)))
        goal = self.max_size if total <= self.max_size else self.max_size * 9 // 10
        refusals: list[str] = []
        for file in files:
            due = file.used < time.time() - ABANDONED_SECONDS if file.is_partial else total > goal
            if due and len(refusals) < _MAX_REFUSALS:
                holder = self._home if self._home and file in caches else self.files
                refusal = holder.remove(file.path)
                refusals += [refusal] if refusal else []
                total -= 0 if refusal else file.size
        # Other processes write too, so look again well before this one alone would fill it.
        is_over = bool(refusals) and total > self.max_size
        self._room = min(self.max_size if is_over else self.max_size - total, self.max_size // 20)
        if not is_over:
            return None
        reason = f"the store {self.files} stays over its cap: {refusals[0]}"
        failed(f"{self.files} is over its cap", reason)
        return reason

    def read(self, path: str, use: bool = True) -> bytes:
        """A file's bytes. One that does not match its name is removed."""
        self._check(path, digest(data := self.files.read(path, use)))
        return data

    def _check(self, path: str, found: str) -> None:
        if found != (name := digest_in(path)):
            self.files.remove(path)
            raise CorruptError(f"the stored file {name[:12]} is corrupt or truncated")

    def _beside(self, folders: tuple[str, ...]) -> Iterator[File]:
        for folder in folders:
            yield from self._home.walk(folder) if self._home else ()

    def _write(self, path: str, data: bytes) -> None:
        self.files.write(path, data)
        self._room -= len(data)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CorruptError(f"blob {name[:12]} cannot be read: {error.strerror}") from None
