"""The native code of one key in this process: what is loaded, and what is still wanted."""

import contextlib
import random
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, cast

import msgspec

from stoker import _targets
from stoker._client import embedded
from stoker._client.fetch import Fetch
from stoker._client.http import Client
from stoker._errors import BuildError, CorruptError, StokerError, UnreachableError, describe
from stoker._graph import codec, expr
from stoker._graph.model import Graph
from stoker._log import log
from stoker._protocol import key, messages, platform, signing
from stoker._protocol.messages import BuildRequest, Variant
from stoker._runtime import predictions
from stoker._runtime.frozen import Frozen
from stoker._runtime.registry import Entry, registry
from stoker._runtime.stats import State
from stoker._settings import Settings
from stoker._store import Store
from stoker._targets import Artifact, Run

Symbols = tuple[int, ...]
# Bounds on what a stream of new sizes can make a process remember.
_MAX_ROUTES = 1024
_MAX_WANTED = 16
# After this many refusals, other sizes are unlikely to fare better.
_MAX_REFUSED = 4
# Attempts before a server counts as unreachable, and the range of pauses between attempts.
_ATTEMPTS = 2
_FIRST_PAUSE, _LAST_PAUSE = 0.5, 30.0
_stores: dict[object, Store] = {}


def store_of(settings: Settings) -> Store:
    place = (settings.home, settings.max_size)
    return _stores.setdefault(place, Store(*place))


def keep(settings: Settings, variant: Variant, blobs: Mapping[str, bytes]) -> None:
    """Save a variant in the local store, if that can be written."""
    store = store_of(settings)
    try:
        for blob in blobs.values():
            store.put(blob)
        store.add(variant)
    except OSError as error:
        message = f"native code cannot be saved in {settings.home}: {error.strerror}"
        registry.failed(message, message)


class Slot(Entry):
    def __init__(
        self, name: str, graph: Graph, encoded: bytes, parts: key.Parts, settings: Settings
    ) -> None:
        super().__init__(name, settings.strict)
        self.graph, self.encoded, self.parts, self.settings = graph, encoded, parts, settings
        self.key: str = parts.key
        self.store = store_of(settings)
        # Native code by the values of the symbols. The hot path reads this without a lock.
        self.routes: dict[Symbols, Run] = {}
        self._loaded: list[tuple[Variant, Artifact]] = []
        # Builds still to fetch. A platform of None is this host's, which is then loaded.
        self._wanted: dict[tuple[Symbols, str | None], Fetch] = {}
        self._refused: set[Symbols] = set()
        # Under `freeze`: each variant's prepared weights, and the weights seen before any variant.
        self._frozen: list[Frozen] = []
        self._offered: dict[tuple[int, ...], dict[int, weakref.ref[Any]]] = {}
        self._set_aside = False
        self._backing_off = False
        self._unpredicted = bool(settings.predict)
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()

    @classmethod
    def shared(
        cls, name: str, graph: Graph, encoded: bytes, settings: Settings, gpu: str
    ) -> "Slot":
        """Equal graphs share one slot, however often they are traced."""
        parts = key.local_parts(encoded, settings.target, dict(settings.build), gpu)
        with registry.changed:
            slot = registry.entries.get((parts.key, settings))
            if not isinstance(slot, Slot):
                slot = cls(name, graph, encoded, parts, settings)
                registry.entries[slot.key, settings] = slot
                if reason := _targets.missing(settings.target):
                    slot.set_aside(reason)
            return slot

    @property
    def state(self) -> State:
        if self._wanted:
            return "eager" if self._backing_off else "pending"
        if any(frozen.waiting for frozen in self._frozen):
            return "pending"
        return "eager" if self.reason else "native" if self._loaded else "pending"

    def route(self, symbols: Symbols, wait: bool = True) -> Run | None:
        """Native code for sizes that `routes` lacks. If there is none yet, ask for it."""
        with registry.changed:
            if self._unpredicted:
                self._unpredicted = False
                predictions.ask(self, self.encoded, symbols, self.settings)
            if self._set_aside:
                return None
            run = self._from_loaded(symbols)
            if (symbols, None) not in self._wanted and symbols not in self._refused:
                run = run or self._find(symbols)
            blocks = wait and self.settings.policy == "sync"
            # Otherwise the caller runs uncompiled next, and a build here would slow that call.
            if run or blocks or not wait:
                self._start()
            if run is None and blocks:
                registry.changed.wait_for(lambda: self.state != "pending")
                run = self._from_loaded(symbols)
            registry.changed.notify_all()
            return run

    def after_eager_call(self) -> None:
        if self._wanted and self._thread is None:
            with registry.changed:
                self._start()

    def adopt(self, variant: Variant, blob: Callable[[str], bytes]) -> bool:
        """Load a variant that the local store or a bundle has."""
        with registry.changed:
            try:
                if not self._set_aside and all(variant != other for other, _ in self._loaded):
                    blobs = variant.read(blob)
                    signing.check(variant, blobs, self.settings.public_keys)
                    self._loaded.append((variant, self._load(variant, blobs)))
            except StokerError as error:
                message = f"the stored build of {self.name} cannot be used: {error}"
                registry.failed(type(error).__name__, message)
                return False
        return True

    def offer(self, weights: Mapping[int, Any]) -> None:
        """A model's weights by their places, to be prepared as soon as a frozen variant comes."""
        identity = tuple(map(id, weights.values()))
        with registry.changed:
            if len(self._offered) >= _MAX_ROUTES:
                self._offered.clear()
            self._offered[identity] = {at: weakref.ref(w) for at, w in weights.items()}
            for frozen in self._frozen:
                self._prepare_offered(frozen, identity)

    def set_aside(self, reason: str) -> None:
        """Never run this graph's native code again."""
        with registry.changed:
            self._set_aside = True
            self.routes.clear()
            self._wanted.clear()
            self.fail(reason)

    def fail(self, reason: str) -> None:
        with registry.changed:
            if reason != self.reason:
                self.reason = reason
                registry.failed(reason, f"{self.name} runs uncompiled: {reason}")
            registry.changed.notify_all()

    def resume(self) -> None:
        if self._backing_off:
            self._backing_off = False
            self._wake.set()
        self._start()
        for frozen in self._frozen:
            frozen.resume()

    def after_fork(self) -> None:
        self._thread = None
        self._wake = threading.Event()
        for frozen in self._frozen:
            frozen.after_fork()

    def at_exit(self) -> None:
        for frozen in self._frozen:
            frozen.at_exit()
        for fetch in list(self._wanted.values()):
            if self.settings.server is None and not fetch.submitted:
                with contextlib.suppress(OSError, StokerError):
                    body = messages.encode_request(fetch.request)
                    embedded.leave_request(self.settings, fetch.request.job, body)

    def _from_loaded(self, symbols: Symbols) -> Run | None:
        for variant, artifact in () if self._set_aside else self._loaded:
            if expr.hold(variant.guards, symbols):
                if len(self.routes) >= _MAX_ROUTES:
                    self.routes.clear()
                run = self.routes[symbols] = artifact(symbols)
                return run
        return None

    def _find(self, symbols: Symbols) -> Run | None:
        offline = self.settings.policy == "offline"
        gave_up = len(self._refused) >= (_MAX_ROUTES if offline else _MAX_REFUSED)
        if gave_up or len(self._wanted) >= _MAX_WANTED:
            return None
        found = self.store.variants(self.key)
        stored = signing.trusted(found, self.settings.public_keys)
        # Trying the others too makes the warning that says why they are refused.
        run = self._from_store(stored or found, symbols)
        if not stored:
            here = platform.host_platforms()[0]
            self.store.remember(BuildRequest(self.parts, self.encoded, symbols, here))
        if offline:
            if run is None:
                self._refused.add(symbols)
                self.fail("the policy is offline, and the local store has no build of it")
            return run
        others = [p for p in self.settings.platforms if not messages.matching(stored, [p], symbols)]
        for other in others if run else [None, *others]:
            platforms = platform.host_platforms() if other is None else (other,)
            self._wanted[symbols, other] = Fetch(
                Client(self.settings),
                BuildRequest(self.parts, self.encoded, symbols, platforms[0]),
                platforms,
                calls=lambda: self.eager_calls,
                count=registry.count,
            )
        return run

    def _from_store(self, stored: list[Variant], symbols: Symbols) -> Run | None:
        for variant in messages.matching(stored, platform.host_platforms(), symbols):
            if self.adopt(variant, self.store.get):
                registry.count("local_hits")
                return self._from_loaded(symbols)
        return None

    def _load(self, variant: Variant, blobs: Mapping[str, bytes]) -> Artifact:
        if missing := messages.missing_runtime(variant):
            raise BuildError(
                f"the artifact needs {', '.join(missing)}, which this host lacks;"
                " run the server on a system as old as its clients'"
            )
        try:
            if "prepare" in blobs:
                artifact = self._load_frozen(codec.decode(blobs["prepare"]), blobs)
            else:
                artifact = _targets.load(self.settings.target, self.graph, blobs)
        except Exception as error:
            raise BuildError(f"the artifact does not load: {describe(error)}") from error
        log.info("stoker: %s is native (%s)", self.name, self.key[:12])
        return artifact

    def _load_frozen(self, prepare: Graph, blobs: Mapping[str, bytes]) -> Artifact:
        graph = msgspec.structs.replace(self.graph, inputs=self.graph.inputs + prepare.outputs)
        artifact = _targets.load(self.settings.target, graph, blobs)
        frozen = Frozen(prepare, self.settings.waits, self.set_aside)
        with registry.changed:
            self._frozen.append(frozen)
            for identity in self._offered:
                self._prepare_offered(frozen, identity)
        return frozen.around(artifact)

    def _prepare_offered(self, frozen: Frozen, identity: tuple[int, ...]) -> None:
        weights = [self._offered[identity][place]() for place in frozen.places]
        if not frozen.waits and all(weight is not None for weight in weights):
            frozen.ask(cast(list[Any], weights))

    def _start(self) -> None:
        if self._wanted and self._thread is None:
            # A daemon, so that exit is never held up.
            self._thread = threading.Thread(target=self._work, name="stoker-fetch", daemon=True)
            self._thread.start()

    def _work(self) -> None:
        failures = 0
        while True:
            with registry.changed:
                if not self._wanted:
                    self._thread = None
                    return
                (symbols, other), fetch = next(iter(self._wanted.items()))
            try:
                self._obtain(fetch, load=other is None)
                failures, refusal = 0, None
            except (UnreachableError, CorruptError) as error:
                failures += 1
                self._pause(error, failures)
                continue
            except Exception as error:
                refusal = describe(error)
            self._settle(symbols, other, refusal)

    def _obtain(self, fetch: Fetch, load: bool) -> None:
        if messages.matching([v for v, _ in self._loaded], fetch.platforms, fetch.request.hints):
            return
        variant, blobs = fetch.run()
        keep(self.settings, variant, blobs)
        if load:
            self._loaded.append((variant, self._load(variant, blobs)))

    def _settle(self, symbols: Symbols, other: str | None, refusal: str | None) -> None:
        with registry.changed:
            self._wanted.pop((symbols, other), None)
            self._backing_off = False
            if refusal is not None:
                self._refused.add(symbols)
                self.fail(refusal if other is None else f"for {other}, {refusal}")
            elif not self._refused and not self._set_aside:
                self.reason = None
            registry.changed.notify_all()

    def _pause(self, error: StokerError, failures: int) -> None:
        if isinstance(error, CorruptError) and failures == 1:
            registry.failed(type(error).__name__, f"{error}; asking for it again")
        with registry.changed:
            self._wake.clear()
            if failures >= _ATTEMPTS:
                self._backing_off = True
                # One outage is one failure, whatever each attempt says.
                if failures == _ATTEMPTS:
                    self.fail(str(error))
                registry.changed.notify_all()
        pause = min(_FIRST_PAUSE * 2 ** min(failures - 1, 16), _LAST_PAUSE)
        # Not the global generator, whose stream is the user's.
        self._wake.wait(pause * random.SystemRandom().uniform(0.5, 1))
