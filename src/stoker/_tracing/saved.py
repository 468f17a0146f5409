"""Traces on disk, in `STOKER_HOME/traces`. They hold code, so only this user's own are read."""

import contextlib
import hashlib
import os
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path

from stoker import _settings
from stoker._errors import CorruptError, StokerError
from stoker._paths import write_atomically
from stoker._settings import Settings
from stoker._torch import versions
from stoker._tracing import record
from stoker._tracing.record import Envelope

# For one function. The least recently used go first.
MAX_FILES = 64


def folder(home: Path, identity: str) -> Path:
    parts = (identity, sys.version, versions.build(), record.VERSION)
    return home / "traces" / hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def paths(place: Path, suffix: str = ".trace") -> list[Path]:
    """The most recently used first."""
    try:
        return sorted(place.glob(f"*{suffix}"), key=lambda path: -path.stat().st_mtime)
    except OSError:
        return []


def read(path: Path) -> Envelope:
    with open(path, "rb") as file:
        for each, info in [(path, os.fstat(file.fileno())), *_folders(path)]:
            if info.st_uid not in (os.geteuid(), 0):
                raise StokerError(f"{each} belongs to another user")
            if info.st_mode & 0o022:
                raise StokerError(f"{each} can be written by others; run chmod go-w on it")
        data = file.read()
    if _name(data) != path.name:
        with contextlib.suppress(OSError):
            path.unlink()
        raise CorruptError(f"{path} is corrupt")
    envelope: Envelope = pickle.loads(data)
    return envelope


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
