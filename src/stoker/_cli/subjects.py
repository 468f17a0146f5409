"""What `show` and `diff` look at: a key in the store or on the server, or a bundle."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from stoker._bundle import file
from stoker._bundle.manifest import Manifest
from stoker._errors import CorruptError, SettingError, StokerError, UnreachableError
from stoker._graph import codec
from stoker._paths import typed
from stoker._protocol import key, messages
from stoker._protocol.messages import BuildRequest, Variant
from stoker._settings import Settings
from stoker._store import Store
from stoker._supply.http import Client


@dataclass
class Subject:
    parts: key.Parts
    variants: list[Variant]
    # A blob by its digest. Raises StokerError if it is out of reach.
    blob: Callable[[str], bytes]
    # What this machine asked for, if it did.
    request: BuildRequest | None = None
    manifest: Manifest | None = None

    def encoded(self) -> bytes:
        return self.request.graph if self.request else self.blob(self.parts.graph)


def find(name: str, settings: Settings) -> Subject:
    if (path := typed(name)).is_file():
        return _bundle(path)
    if not re.fullmatch("[0-9a-f]{1,64}", name := name.strip().lower()):
        state = "is a folder" if path.is_dir() else "is missing"
        raise SettingError(f"{path} {state}, so it is neither a bundle nor the start of a key")
    keys = Store(settings.home, settings.max_size).known_keys(name)
    if len(keys) > 1:
        listed = ", ".join(each[:12] for each in keys[:8])
        raise SettingError(f"{len(keys)} keys start with {name}, such as {listed}")
    subject = stored(keys[0] if keys else name, settings, ask_server=bool(keys) or len(name) == 64)
    if subject is None:
        raise StokerError(f"no key in {settings.home} starts with {name}; a server needs it whole")
    return subject


def stored(name: str, settings: Settings, ask_server: bool = False) -> Subject | None:
    store, client = Store(settings.home, settings.max_size), Client(settings, start=False)
    variants, request = store.variants(name), store.request(name)
    if ask_server and settings.server:
        with contextlib.suppress(UnreachableError):
            variants += [variant for variant in client.lookup(name) if variant not in variants]

    def blob(digest: str) -> bytes:
        try:
            return store.get(digest)
        except CorruptError:
            # A client keeps only what it loads. The log and the IR stay on the server.
            return client.blob(digest)

    known = request or next(iter(variants), None)
    return Subject(known.parts, variants, blob, request) if known else None


def _bundle(path: Path) -> Subject:
    contents = file.read(path)
    manifest, entries = contents.manifest, contents.entries
    if file.GRAPH not in entries:
        raise CorruptError(f"{path} has no graph")
    graph = messages.decompress(bytes(entries[file.GRAPH]), codec.MAX_BYTES)
    variants = list(manifest.variants)
    parts = (
        variants[0].parts if variants else key.local_parts(graph, manifest.target, manifest.options)
    )
    return Subject(
        parts,
        variants,
        lambda name: graph if name == parts.graph else file.blob(entries, name),
        None,
        manifest,
    )
