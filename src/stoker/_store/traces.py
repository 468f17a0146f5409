"""Shared traces, as bytes that nothing here opens.

A file's own time is that of its last use, so the time of its arrival is in its name.
"""

import contextlib
import re
import time

from stoker._errors import CorruptError
from stoker._protocol.key import digest
from stoker._protocol.messages import DIGEST, MAX_TRACES
from stoker._store.files import File
from stoker._store.store import Store, digest_in

PATH = re.compile(rf"traces/{DIGEST}/[0-9a-f]{{16}}-{DIGEST}")


def publish(store: Store, name: str, data: bytes) -> None:
    """One that is there already is written again, which repairs it and counts as a use."""
    id = digest(data)
    known = (path for path in _paths(store, name) if digest_in(path) == id)
    store.keep(path := next(known, f"traces/{name}/{time.time_ns():016x}-{id}"), data)
    others = [file for file in files(store, name) if file.path != path]
    for file in sorted(others, reverse=True)[MAX_TRACES - 1 :]:
        store.files.remove(file.path)


def ids(store: Store, name: str) -> list[str]:
    """The newest first. Two servers that got one trace at once may each have written it."""
    return list(dict.fromkeys(map(digest_in, _paths(store, name))))[:MAX_TRACES]


def read(store: Store, name: str, id: str) -> bytes | None:
    for path in _paths(store, name):
        if digest_in(path) == id:
            with contextlib.suppress(OSError, CorruptError):
                return store.read(path)
    return None


def files(store: Store, name: str = "") -> list[File]:
    """Of one name, or of all."""
    found = store.files.walk(f"traces/{name}".rstrip("/"))
    return [file for file in found if PATH.fullmatch(file.path)]


def name_in(path: str) -> str:
    return path.split("/")[1]


def _paths(store: Store, name: str) -> list[str]:
    paths = (f"traces/{name}/{each}" for each in reversed(store.files.names(f"traces/{name}")))
    return [path for path in paths if PATH.fullmatch(path)]
