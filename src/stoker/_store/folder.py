"""The store: `blobs/<xx>/<digest>`, `keys/<key>/<digest>` and `requests/<key>/<digest>`.

Every file is named by the digest of its contents, written atomically and verified when read, so
any number of processes can share a store without locks.
"""

import contextlib
import os
import time
from pathlib import Path

from stoker._errors import CorruptError, FormatError
from stoker._graph.key import digest
from stoker._graph.protocol import (
    BuildRequest,
    Variant,
    decode_request,
    encode_request,
    from_json,
    to_json,
)
from stoker._paths import write_atomically

_ABANDONED_SECONDS = 3600


class Store:
    def __init__(self, home: Path, max_size: int) -> None:
        self.root = home / "store"
        self.max_size = max_size
        # Bytes that may be written before the size is measured again.
        self._room = 0

    def put(self, data: bytes) -> str:
        name = digest(data)
        self._write(self._blob(name), data)
        return name

    def get(self, name: str) -> bytes:
        try:
            return _read(self._blob(name))
        except OSError as error:
            raise CorruptError(f"blob {name[:12]} cannot be read: {error.strerror}") from None

    def add(self, variant: Variant) -> None:
        """Publish a variant, whose blobs are stored already."""
        record = to_json(variant)
        self._write(self.root / "keys" / variant.parts.key / digest(record), record)
        if self._room < 0:
            self.trim()

    def variants(self, key: str) -> list[Variant]:
        """The whole variants of a key. One that has lost a blob is a miss, and is removed."""
        try:
            paths = sorted((self.root / "keys" / key).iterdir())
        except OSError:
            return []
        found = []
        for path in paths:
            if path.name.startswith("."):
                continue
            try:
                variant = from_json(_read(path), Variant)
            except (OSError, CorruptError, FormatError):
                continue
            if not all(os.path.exists(self._blob(name)) for name in variant.blobs.values()):
                _remove(path)
            elif variant.parts.key == key:
                found.append(variant)
        return found

    def remember(self, request: BuildRequest) -> None:
        """Keep a key's first request, so that a miss can be explained even if no build follows."""
        folder = self.root / "requests" / request.parts.key
        if not folder.exists():
            data = encode_request(request, level=1)
            with contextlib.suppress(OSError):
                self._write(folder / digest(data), data)

    def request(self, key: str) -> BuildRequest | None:
        for path in (self.root / "requests" / key).glob("[0-9a-f]*"):
            with contextlib.suppress(OSError, CorruptError, FormatError):
                return decode_request(_read(path))
        return None

    def known_keys(self, prefix: str = "") -> list[str]:
        """Those that were built or asked for. The prefix is hexadecimal."""
        folders = (self.root / kind for kind in ("keys", "requests"))
        return sorted({path.name for folder in folders for path in folder.glob(f"{prefix}*")})

    def size(self) -> int:
        return sum(size for _, size, _ in self._files())

    def count(self) -> int:
        return sum(1 for _ in self.root.glob("keys/*/[0-9a-f]*"))

    def trim(self) -> None:
        """Remove the least recently used files until the store is within its cap."""
        files = sorted(self._files())
        total = sum(size for _, size, _ in files)
        goal = self.max_size if total <= self.max_size else self.max_size * 9 // 10
        for used, size, path in files:
            partial = path.name.startswith(".")
            if used < time.time() - _ABANDONED_SECONDS if partial else total > goal:
                _remove(path)
                total -= size
        # Other processes write too, so look again well before this one alone would fill it.
        self._room = min(self.max_size - total, self.max_size // 20)

    def _blob(self, name: str) -> Path:
        return self.root / "blobs" / name[:2] / name

    def _write(self, path: Path, data: bytes) -> None:
        try:
            write_atomically(path, data)
        except FileNotFoundError:
            # Another process removed the folder when it became empty.
            write_atomically(path, data)
        self._room -= len(data)

    def _files(self) -> list[tuple[float, int, Path]]:
        files = []
        for folder, _, names in os.walk(self.root):
            for name in names:
                with contextlib.suppress(OSError):
                    path = Path(folder, name)
                    info = path.stat()
                    files.append((info.st_mtime, info.st_size, path))
        return files


def _read(path: Path) -> bytes:
    data = path.read_bytes()
    if digest(data) != path.name:
        _remove(path)
        raise CorruptError(f"the stored file {path.name[:12]} is corrupt or truncated")
    with contextlib.suppress(OSError):
        os.utime(path)
    return data


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
        path.parent.rmdir()
