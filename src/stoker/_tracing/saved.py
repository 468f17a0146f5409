"""Traces on disk, in `STOKER_HOME/traces`. They hold code, so one is read only if it is this user's
own, or if a key of the user's has signed it."""

import contextlib
import hashlib
import os
import pickle
import platform
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from stoker import _settings
from stoker._errors import CorruptError, StokerError
from stoker._paths import write_atomically
from stoker._protocol import signing
from stoker._settings import Settings
from stoker._torch import versions
from stoker._tracing import record
from stoker._tracing.record import Envelope

# For one function. The least recently used go first.
MAX_FILES = 64
# The suffix of a trace from a server, which keeps its signature.
SHARED = ".shared"


def folder(home: Path, identity: str) -> Path:
    python = (platform.python_version(), sys.implementation.cache_tag, platform.machine())
    parts = (identity, python, versions.build(), record.VERSION)
    return home / "traces" / hashlib.sha256(repr(parts).encode()).hexdigest()


def paths(place: Path, *suffixes: str) -> list[Path]:
    """The most recently used first."""
    try:
        found = (path for path in place.iterdir() if path.suffix in suffixes)
        return sorted(found, key=lambda path: -path.stat().st_mtime)
    except OSError:
        return []


def read(path: Path, keys: Collection[str]) -> Envelope | None:
    """None for a server's trace that none of the keys vouches for any longer."""
    if path.suffix != SHARED:
        data = own_bytes(path)
    elif opened := unsealed(path.parent, path.read_bytes(), keys):
        data = opened[1]
    else:
        return None
    envelope: Envelope = pickle.loads(data)
    return envelope


def own_bytes(path: Path) -> bytes:
    with open(path, "rb") as file:
        for each, info in [(path, os.fstat(file.fileno())), *_folders(path)]:
            if info.st_uid not in (os.geteuid(), 0):
                raise StokerError(f"{each} belongs to another user")
            if info.st_mode & 0o022:
                raise StokerError(f"{each} can be written by others; run chmod go-w on it")
        data = file.read()
    if path.suffix == ".trace" and _name(data) != path.name:
        with contextlib.suppress(OSError):
            path.unlink()
        raise CorruptError(f"{path} is corrupt")
    return data


def sealed(path: Path, data: bytes, key: signing.Signer) -> bytes:
    """A signature, the file's name, a newline and its bytes. The folder's name is signed too."""
    body = f"{path.name}\n".encode() + data
    return key.vouch("trace", path.parent.name.encode() + body) + body


def unsealed(place: Path, data: bytes, keys: Collection[str]) -> tuple[str, bytes] | None:
    """The file's name and bytes, if one of the keys signed them for this folder."""
    signature, body = data[: signing.SIGNATURE_BYTES], data[signing.SIGNATURE_BYTES :]
    if not keys or not signing.is_vouched("trace", place.name.encode() + body, signature, keys):
        return None
    name, _, content = body.partition(b"\n")
    return name.decode(), content


def mark_used(path: Path) -> None:
    """The least recently used files are evicted first."""
    with contextlib.suppress(OSError):
        os.utime(path)


def file_of(place: Path, envelope: Envelope) -> tuple[Path, bytes]:
    data = pickle.dumps(envelope)
    return place / _name(data), data


def put(file: Path, data: bytes, settings: Settings) -> None:
    place = file.parent
    for each in (place.parent.parent, place.parent, place):
        each.mkdir(mode=0o755, parents=True, exist_ok=True)
    write_atomically(file, data)
    for path in paths(place, file.suffix)[MAX_FILES:]:
        path.unlink(missing_ok=True)
    # Imported late, so that a first call does not pay for it.
    from stoker._store import Store

    Store(settings.home, settings.max_size).trim()


def _name(data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()}.trace"


def _folders(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """The function's folder, `traces`, and STOKER_HOME."""
    return ((each, each.stat()) for each in path.parents[:3])


if __name__ == "__main__":
    # Standard input is the channel of a tracing child whose parent has ended.
    os.set_blocking(0, True)
    if found := getattr(pickle.load(sys.stdin.buffer), "file", None):
        put(found[0], found[1], _settings.read())
