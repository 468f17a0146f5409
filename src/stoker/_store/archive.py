"""A store as one file: a tar of a version mark, each variant's blobs and then its record, an end
mark, and any traces with an end mark of their own. A reader that knows no traces stops at the
first."""

import contextlib
import io
import re
import tarfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from stoker._errors import CorruptError, FormatError
from stoker._paths import atomic_file
from stoker._protocol import signing
from stoker._protocol.key import digest
from stoker._protocol.messages import DIGEST, MAX_BLOB, MAX_TRACE, Variant, from_json
from stoker._store import traces, upkeep
from stoker._store.store import Store, blob_path

VERSION = b"1"
_FIRST, _LAST = "stoker-store", "end"
# In an end mark that is not the last.
_MORE = b"traces follow"
_PATH = re.compile(rf"blobs/[0-9a-f]{{2}}/{DIGEST}|keys/{DIGEST}/{DIGEST}|{traces.PATH.pattern}")


class Counts(NamedTuple):
    variants: int
    traces: int


def write(store: Store, path: Path, keys: Collection[str] | None = None) -> Counts:
    """Some keys, or else all of them and the traces. Equal contents give equal bytes."""
    chosen = [r for r in upkeep.records(store) if keys is None or r.variant.parts.key in keys]
    written: set[str] = set()
    with atomic_file(path, durable=True) as file, tarfile.open(fileobj=file, mode="w") as tar:

        def add(name: str, data: bytes) -> None:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
            written.add(name)

        add(_FIRST, VERSION)
        for record in sorted(chosen, key=lambda record: record.file.path):
            for name in sorted(record.paths - written):
                # Notes may have been evicted, and a client keeps none.
                with contextlib.suppress(FileNotFoundError, CorruptError):
                    add(name, store.read(name, use=False))
            if written.issuperset(map(blob_path, record.variant.blobs.values())):
                with contextlib.suppress(FileNotFoundError, CorruptError):
                    add(record.file.path, store.read(record.file.path, use=False))
        if shared := sorted(file.path for file in traces.files(store) if keys is None):
            add(_LAST, _MORE)
        for name in shared:
            with contextlib.suppress(FileNotFoundError, CorruptError):
                add(name, store.read(name, use=False))
        add(_LAST, b"")
    return Counts(*(sum(n.startswith(kind) for n in written) for kind in ("keys/", "traces/")))


def read(store: Store, path: Path, public_keys: Collection[str]) -> Counts:
    """A file with any fault adds nothing. A trace's signature is for its clients to check."""
    blobs, variants, shared = set(), [], 0
    for name, data in _members(path):
        if name.startswith("traces/"):
            shared += 1
            continue
        if name.startswith("blobs/"):
            blobs.add(digest(data))
            continue
        variants.append(variant := from_json(data, Variant))
        if not blobs.issuperset(variant.blobs.values()):
            raise FormatError(f"{path} lacks a blob of {variant.parts.key[:12]}")
        if not signing.is_trusted(variant, public_keys):
            raise FormatError(f"{variant.parts.key[:12]} is not signed with STOKER_PUBLIC_KEY")
    for name, data in _members(path):
        if name.startswith("blobs/"):
            store.put(data)
        elif name.startswith("traces/"):
            traces.publish(store, traces.name_in(name), data)
    for variant in variants:
        store.add(variant)
    return Counts(len(variants), shared)


def _members(path: Path) -> Iterator[tuple[str, bytes]]:
    """Nothing is extracted, so no name in the file becomes a path."""
    try:
        with tarfile.open(path) as tar:
            for place, member in enumerate(tar):
                file = tar.extractfile(member) if member.isreg() else None
                most = MAX_TRACE if member.name.startswith("traces/") else MAX_BLOB
                if file is None or not 0 <= member.size <= most:
                    raise FormatError(f"{path} holds {member.name!r:.80}, which no store does")
                data = file.read()
                if place == 0:
                    _check_version(path, member.name, data)
                elif member.name == _LAST and data in (b"", _MORE):
                    if not data:
                        return
                elif _PATH.fullmatch(member.name) and member.name.endswith(digest(data)):
                    yield member.name, data
                else:
                    raise FormatError(f"{path} is damaged at {member.name!r:.80}")
    except (tarfile.TarError, EOFError, ValueError):
        raise FormatError(f"{path} is damaged, or was not made by `stoker store export`") from None
    raise FormatError(f"{path} is truncated or damaged")


def _check_version(path: Path, name: str, version: bytes) -> None:
    if name != _FIRST:
        raise FormatError(f"{path} was not made by `stoker store export`")
    if version != VERSION:
        raise FormatError(f"{path} has the format {version[:8]!r}; a newer stoker may read it")
