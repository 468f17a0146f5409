"""Finding code for sizes that a graph's table lacks: in the local store, and then on the server."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stoker import _targets
from stoker._background.tasks import PATIENCE, Again, Task, runner
from stoker._errors import CorruptError, StokerError, UnreachableError, describe
from stoker._graph import codec, expr, model
from stoker._graph.model import Graph
from stoker._log import count, failed
from stoker._native.variants import MAX_REMEMBERED, Loaded, Symbols, Variants
from stoker._protocol import key, messages, platform, signing
from stoker._protocol.messages import BuildRequest, Variant
from stoker._report.ledger import Label
from stoker._settings import Settings
from stoker._store import Store
from stoker._supply import embedded, predictions
from stoker._supply.checks import vouched
from stoker._supply.checks.checker import Checker
from stoker._supply.fetch import Fetch
from stoker._supply.http import Client

# Gives a blob by its digest.
Blob = Callable[[str], bytes]
_MAX_DOWNLOADS = 16
# After this many refusals in a row, the server is unlikely to build the graph at any size.
_MAX_REFUSALS = 16
_NOT_WARMED = (
    "the policy is offline, and the local store has no build of it; make such a call under"
    " `stoker run`, with this STOKER_HOME"
)
_shared: "weakref.WeakValueDictionary[Hashable, Resolver]" = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=16)
def store_at(home: Path, max_size: int) -> Store:
    return Store(home, max_size)


def keep(settings: Settings, variant: Variant, blobs: Mapping[str, bytes]) -> None:
    """Save a variant in the local store, if that can be written."""
    store = store_at(settings.home, settings.max_size)
    try:
        for blob in blobs.values():
            store.put(blob)
        store.add(variant)
    except OSError as error:
        message = f"native code cannot be saved in {settings.home}: {error.strerror}"
        failed(message, message)


def _keep_tuned(settings: Settings, request: BuildRequest) -> None:
    """For the next process. The code that runs now is right, so a failure is not worth a word."""
    with contextlib.suppress(StokerError):
        fetch = Fetch(Client(settings), request, [request.platform], int)
        with runner.unforkable():
            _ = fetch.client.transport
        with runner.blocked():
            found = fetch.tuned()
        if found:
            keep(settings, *found)


def resolver_for(label: Label, graph: Graph, settings: Settings, gpu: str) -> "Resolver":
    """Equal graphs share one resolver and one table, however often they are traced."""
    encoded = codec.pack(graph)
    parts = key.local_parts(encoded, settings.target, dict(settings.build), gpu)
    identity = (parts.key, settings)
    found = _shared.get(identity) or _shared.setdefault(
        identity, Resolver(Variants(label, graph, parts.key, settings), encoded, parts)
    )
    found.row.origin = found.row.origin or label.origin
    if label.whole is not None:
        label.whole.add_part(found.row)
    return found


class Resolver:
    def __init__(self, variants: Variants, encoded: bytes, parts: key.Parts) -> None:
        self.variants, self.encoded, self.parts = variants, encoded, parts
        self.settings, self.row = variants.settings, variants.row
        self.store = store_at(self.settings.home, self.settings.max_size)
        self.checker = Checker(variants, self._step_up)
        # The same graph at the next precision, once this one's error has proved too large.
        self.successor: Resolver | None = None
        # What the latest bundle has brought for this graph, at any precision.
        self._bundled: tuple[Sequence[Variant], Blob] | None = None
        # Those who call this graph. Without any, a server that is down is not asked for ever.
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self._lookups: dict[Symbols, Task] = {}
        # By sizes and platform. A platform of None is this host's, whose code is then loaded.
        self.downloads: dict[tuple[Symbols, str | None], Task] = {}
        # The sizes that stay uncompiled, and how many were refused in a row.
        self._refused: set[Symbols] = set()
        self._refusals = 0
        self._predicted = not self.settings.predict
        if reason := _targets.missing(self.settings.target):
            variants.set_aside(reason)

    def find(self, symbols: Symbols, wait: bool) -> Loaded | None:
        """The code for these sizes. If there is none yet, it is asked for."""
        if not self._predicted:
            self._predicted = True
            predictions.ask(self.row, self.encoded, symbols, self.settings)
        table = self.variants.table
        if (loaded := table.serving(symbols)) or table.closed or symbols in self._refused:
            return loaded
        if (symbols, None) not in self.downloads and not self.checker.has_code_for(symbols):
            work = functools.partial(self._look_up, symbols)
            lookup = Task("lookup", self.row, work, "it is being looked for in the local store")
            try:
                runner.finish(self._lookups.setdefault(symbols, lookup))
            finally:
                self._lookups.pop(symbols, None)
        if wait and (symbols, None) in self.downloads:
            asked = [task for (sizes, _), task in self.downloads.copy().items() if sizes == symbols]
            runner.wait(lambda: all(task.done or task.stalled for task in asked))
        return self.variants.table.serving(symbols)

    def take_bundle(self, variants: Sequence[Variant], blob: Blob) -> bool:
        """Load those of a bundle's variants that suit this host best. False if none does."""
        if self.settings.rounding != "full":
            self._bundled = variants, blob
        own = [variant for variant in variants if variant.parts.key == self.parts.key]
        return any(
            sum(self.adopt(variant, blob) for variant in own if variant.platform == here)
            for here in platform.host_platforms()
        )

    def adopt(self, variant: Variant, blob: Blob) -> bool:
        """Load a variant that the local store or a bundle has."""
        try:
            if not self.variants.table.closed and not self.variants.table.has(variant):
                blobs = variant.read(blob)
                signing.check(variant, blobs, self.settings.public_keys)
                self.install(variant, blobs)
        except (StokerError, MemoryError) as error:
            message = f"the stored build of {self.row.name} cannot be used: {describe(error)}"
            failed(type(error).__name__, message)
            return False
        return True

    def install(self, variant: Variant, blobs: Mapping[str, bytes]) -> None:
        self.checker.admit(self.variants.load(variant, blobs))
        self._refusals = 0
        if variant.is_untuned and self.settings.server and self.settings.policy != "offline":
            request = BuildRequest(self.parts, self.encoded, variant.hints, variant.platform)
            work = functools.partial(_keep_tuned, self.settings, request)
            runner.add(Task(self.row, None, work, "the server is being asked for tuned code"))
        for symbols in [each for each in self._refused.copy() if expr.hold(variant.guards, each)]:
            self._refused.discard(symbols)
            self.row.reasons.pop(symbols, None)

    def refuse(self, symbols: Symbols, reason: str) -> None:
        """These sizes stay uncompiled. Others are still asked for."""
        self._refusals += 1
        if has_room := len(self._refused) < MAX_REMEMBERED:
            self._refused.add(symbols)
        self.row.fail(symbols if has_room else "sizes", reason)

    def _step_up(self, reason: str, symbols: Symbols, args: list[Any]) -> None:
        label, graph = self.variants.label, self.variants.graph
        new = resolver_for(label, graph, self.settings.stepped_up(), self.parts.gpu)
        new.row.note, new.users = reason, new.users | self.users
        self.successor = new
        self.row.withdraw()
        new.variants.offer({place: args[place] for place in model.lasting_places(graph)})
        new.checker.expect(symbols, args)
        if self._bundled:
            new.take_bundle(*self._bundled)
        new.find(symbols, wait=False)
        if (symbols, None) not in new.downloads:
            new.checker.forget(symbols)
        runner.start()

    def _look_up(self, symbols: Symbols) -> None:
        here, found = platform.host_platforms(), self.store.variants(self.parts.key)
        stored = signing.trusted(found, self.settings.public_keys)
        # Trying the untrusted ones too makes the warning that says why they are refused.
        fitting = messages.matching(stored or found, here, symbols)
        if hit := any(self.adopt(variant, self.store.get) for variant in fitting):
            count("local_hits")
        if not stored:
            self.store.remember(BuildRequest(self.parts, self.encoded, symbols, here[0]))
        if self.settings.policy == "offline":
            if not hit:
                self.refuse(symbols, _NOT_WARMED)
        elif self._refusals < _MAX_REFUSALS and len(self.downloads) < _MAX_DOWNLOADS:
            others = self.settings.platforms
            lacking = [other for other in others if not messages.matching(stored, [other], symbols)]
            for other in lacking if hit else [None, *lacking]:
                if (symbols, other) not in self.downloads:
                    self.downloads[symbols, other] = runner.add(_Download(self, symbols, other))


class _Download(Task):
    """One variant from the server, for this host or else for the platform `other`."""

    def __init__(self, resolver: Resolver, symbols: Symbols, other: str | None) -> None:
        row = resolver.row
        super().__init__(
            row, None if other else row, self._attempt, "the server is being asked for it"
        )
        self.resolver, self.symbols, self.other = resolver, symbols, other
        platforms = (other,) if other else platform.host_platforms()
        request = BuildRequest(resolver.parts, resolver.encoded, symbols, platforms[0])
        client, own = Client(resolver.settings), weakref.proxy(self)
        self.fetch = Fetch(client, request, platforms, lambda: row.eager_calls)
        self.fetch.report = functools.partial(setattr, own, "doing")

    def at_exit(self) -> None:
        settings, request = self.resolver.settings, self.fetch.request
        if settings.server is None and not self.fetch.submitted:
            with contextlib.suppress(OSError, StokerError):
                embedded.leave_request(settings, request.job, messages.encode_request(request))

    def _attempt(self) -> None:
        try:
            self._obtain()
            self.resolver.row.reasons.pop("server", None)
        except (UnreachableError, CorruptError, MemoryError) as error:
            if isinstance(error, CorruptError) and self.attempts == 1:
                failed(type(error).__name__, f"{error}; asking for it again")
            if self.attempts >= PATIENCE:
                self._report("server", describe(error))
            if self.attempts < PATIENCE or self.resolver.users:
                raise Again from None
        except Exception as error:
            self._report(self.symbols, describe(error))
        del self.resolver.downloads[self.symbols, self.other]
        self.resolver.checker.forget(self.symbols)

    def _obtain(self) -> None:
        table = self.resolver.variants.table
        loaded = [each.variant for each in (*self.resolver.checker.waiting, *table.loaded)]
        if table.closed or messages.matching(loaded, self.fetch.platforms, self.symbols):
            return
        runner.give_way()
        with runner.unforkable():
            _ = self.fetch.client.transport
        runner.give_way()
        with runner.blocked():
            variant, blobs = self.fetch.run()
            if not (self.other or self.fetch.submitted):
                vouched.fetch(self.fetch.client, variant, self.resolver.variants.graph)
        runner.give_way()
        keep(self.resolver.settings, variant, blobs)
        if self.other is None:
            runner.give_way()
            self.resolver.install(variant, blobs)
            runner.start()

    def _report(self, cause: Symbols | str, reason: str) -> None:
        row = self.resolver.row
        if self.other is not None:
            if row.note != (note := f"it has no build for {self.other}: {reason}"):
                row.note = note
                count("missing_platforms")
                failed(note, f"{row.name} is not affected here, but {note}")
        elif isinstance(cause, str):
            row.fail(cause, reason)
        else:
            row.reasons.pop("server", None)
            self.resolver.refuse(cause, reason)
