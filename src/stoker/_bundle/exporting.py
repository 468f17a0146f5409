"""From a model to a Bundle."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from stoker import _settings
from stoker._bundle import file
from stoker._bundle.bundle import Bundle
from stoker._bundle.manifest import Manifest
from stoker._bundle.runner import Runner
from stoker._errors import BuildError, CorruptError, StokerError, UnreachableError, UnsupportedError
from stoker._graph import codec, expr
from stoker._log import count
from stoker._protocol import key, messages, platform, signing
from stoker._protocol.messages import BuildRequest, Variant
from stoker._protocol.options import Value
from stoker._settings import Settings
from stoker._supply.fetch import Fetch
from stoker._supply.http import Client
from stoker._supply.resolver import keep, store_at


def export(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    platforms: Sequence[str] | None,
    options: Mapping[str, object] | None,
) -> Bundle:
    settings = _settings.read(options)
    if reason := platform.why_not_here():
        raise UnsupportedError(reason)
    if platforms is None:
        platforms = (platform.host_platforms()[0], *settings.platforms)
    levels = sorted(set(_settings.platforms("platforms", platforms)))
    # This uses torch's private API, so it waits for the check of its version.
    from stoker._bundle import tracing

    traced = tracing.trace(model, args, kwargs, dynamic_shapes, settings)
    count("traces")
    encoded = codec.pack(traced.graph)
    entries = {file.GRAPH: encoded}
    variants: list[Variant] = []
    for build, level in itertools.product(_builds(settings), levels):
        parts = key.local_parts(encoded, settings.target, dict(build))
        for hints in _telling_sizes(traced.manifest, traced.hints):
            if messages.matching((v for v in variants if v.parts == parts), [level], hints):
                continue
            variant, blobs = _obtain(BuildRequest(parts, encoded, hints, level), settings)
            notes = _code_of(variant, settings)
            entries |= {
                file.blob_name(key.digest(b)): b for b in (*blobs.values(), *notes.values())
            }
            # A signature covers the whole record, also the notes that the bundle leaves out.
            listed = variant.notes if variant.signature else {n: variant.notes[n] for n in notes}
            variants.append(msgspec.structs.replace(variant, notes=listed))
    manifest = msgspec.structs.replace(traced.manifest, variants=tuple(variants))
    code = {name: memoryview(messages.compress(data)) for name, data in entries.items()}
    return Bundle(Runner(manifest, traced.graph, code, traced.weights, settings))


def _builds(settings: Settings) -> Iterator[tuple[tuple[str, Value], ...]]:
    """With each precision that the graph may step up to, since its host may have no server."""
    if settings.policy != "off":
        yield settings.build
        if settings.rounding != "full":
            yield from _builds(settings.stepped_up())


def _telling_sizes(manifest: Manifest, hints: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The example's sizes, and those across 1, where a compiler's guards tend to cut."""
    yield hints
    # XLA needs a variant for every size, so no one size tells more than another.
    if manifest.target == "xla":
        return
    for place, symbol in enumerate(manifest.symbols):
        size = 2 if hints[place] == 1 else 1
        other = (*hints[:place], size, *hints[place + 1 :])
        if (symbol.least or 0) <= size <= (symbol.most or size) and expr.hold(
            manifest.rules, other
        ):
            yield other


def _code_of(variant: Variant, settings: Settings) -> dict[str, bytes]:
    """The generated source, for `stoker show`. The log stays out: it names the worker's files."""
    store, found = store_at(settings.home, settings.max_size), {}
    for name in variant.notes.keys() - {"graph", "log"}:
        with contextlib.suppress(StokerError, OSError):
            try:
                found[name] = store.get(variant.notes[name])
            except CorruptError:
                if settings.policy != "offline":
                    found[name] = Client(settings).blob(variant.notes[name])
                    store.put(found[name])
    return found


def _obtain(request: BuildRequest, settings: Settings) -> tuple[Variant, dict[str, bytes]]:
    store, levels = store_at(settings.home, settings.max_size), [request.platform]
    stored = signing.trusted(store.variants(request.parts.key), settings.public_keys)
    for variant in messages.matching(stored, levels, request.hints):
        try:
            blobs = variant.read(store.get)
        except CorruptError:
            continue
        count("local_hits")
        return variant, blobs
    if settings.policy == "offline":
        raise BuildError(f"the policy is offline, and the local store has no {levels[0]} build")
    fetch = Fetch(Client(settings), request, levels, calls=lambda: 1)
    try:
        variant, blobs = fetch.run()
    except (UnreachableError, CorruptError):
        variant, blobs = fetch.run()
    keep(settings, variant, blobs)
    store.remember(request)
    return variant, blobs
