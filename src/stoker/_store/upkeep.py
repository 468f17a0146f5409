"""Looking after a whole store. None of it counts as a use, and all of it is safe beside clients,
to which a file that has gone is a miss."""

import contextlib
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from stoker._errors import FormatError, StokerError
from stoker._protocol import signing
from stoker._protocol.key import digest
from stoker._protocol.messages import Variant, from_json
from stoker._store.files import File
from stoker._store.store import ABANDONED_SECONDS, Store, blob_path, digest_in


class Record(NamedTuple):
    file: File
    variant: Variant

    @property
    def paths(self) -> set[str]:
        """Of its blobs and notes."""
        return {*map(blob_path, (*self.variant.blobs.values(), *self.variant.notes.values()))}


def records(store: Store) -> Iterator[Record]:
    """The readable ones."""
    for file in store.files.walk("keys"):
        with contextlib.suppress(OSError, FormatError):
            data = store.files.read(file.path, use=False)
            if digest(data) == file.name:
                yield Record(file, from_json(data, Variant))


def faults(store: Store, public_keys: Collection[str]) -> dict[str, str]:
    """What is wrong with each bad file. Nothing is changed."""
    found, files = {}, [file for file in store.walk() if not file.is_partial]
    for file in files:
        try:
            data = store.files.read(file.path, use=False)
            if digest(data) != digest_in(file.path):
                found[file.path] = "corrupt or truncated"
            elif file.path.startswith("keys/"):
                from_json(data, Variant)
        except FileNotFoundError:
            continue
        except (OSError, FormatError):
            found[file.path] = "unreadable"
    for file, variant in records(store):
        blobs = [blob_path(name) for name in variant.blobs.values()]
        if any(path in found or not store.files.exists(path) for path in blobs):
            found[file.path] = "a blob is damaged or gone"
        elif file.path.split("/")[1] != variant.parts.key:
            found[file.path] = "filed under another key"
        elif not signing.is_trusted(variant, public_keys):
            found[file.path] = "not signed with STOKER_PUBLIC_KEY"
    return found


def collect(store: Store) -> None:
    """Keep to the cap, and remove what can never be a hit."""
    if reason := store.trim():
        raise StokerError(reason)
    blobs = {file.path: file for file in store.files.walk("blobs")}
    # Reading a key's variants drops those that have lost a blob.
    kept = [v for key in store.files.names("keys") for v in store.variants(key, use=False)]
    used = {blob_path(name) for v in kept for name in (*v.blobs.values(), *v.notes.values())}
    for path in blobs.keys() - used:
        if blobs[path].used < time.time() - ABANDONED_SECONDS:
            discard(store, path)


def remove(store: Store, keys: Collection[str]) -> None:
    """With the blobs that no other key uses."""
    theirs: set[str] = set()
    others: set[str] = set()
    for record in records(store):
        (theirs if record.variant.parts.key in keys else others).update(record.paths)
    folders = [f"{kind}/{key}" for key in keys for kind in ("keys", "requests")]
    entries = [f"{folder}/{name}" for folder in folders for name in store.files.names(folder)]
    for path in (*entries, *(theirs - others)):
        discard(store, path)


def discard(store: Store, path: str) -> None:
    if reason := store.files.remove(path):
        raise StokerError(reason)
