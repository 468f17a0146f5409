"""A function's traces and graph breaks on the team's server, under the name of its folder."""

import contextlib
import functools
import os
import pickle
import platform
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from stoker._background.tasks import PATIENCE, Again, Task, runner
from stoker._errors import CorruptError, StokerError, UnreachableError, describe
from stoker._log import count, failed
from stoker._protocol.key import digest
from stoker._settings import Settings
from stoker._torch import versions
from stoker._tracing import breaks, privacy, saved
from stoker._tracing.cases import Call
from stoker._tracing.record import Break, Envelope

if TYPE_CHECKING:
    from stoker._supply.http import Client

STALE = "the server's trace is of other sources or other versions of libraries"
_DAMAGED = "the server's trace is damaged or gone"
# A server that did not answer is left alone for this long, so that it holds up one tracer only.
_REST_SECONDS = 30
_rests_until: dict[str | None, float] = {}
File = tuple[Path, bytes]


@dataclass
class Offers:
    """What a key of the user's has vouched for."""

    # Each with the file in which to keep it.
    traces: list[tuple[Envelope, File]] = field(default_factory=list)
    # By the names of their files.
    breaks: dict[str, Break] = field(default_factory=dict)
    # Why there is no more.
    lack: str = ""


class Shared:
    def __init__(self, name: str, settings: Settings, root: "Shared | None" = None) -> None:
        """`root` is that of the function which runs as Python around this one."""
        self.name, self.settings, self._root = name, settings, root
        # The name under which the folders of a root's modules are listed, and what each has given.
        self._list: str | None = None
        self._parts: dict[Path, Shared] = {}
        is_online = settings.server is not None and settings.policy != "offline"
        self.asks = is_online and bool(settings.public_keys)
        self.publishes = is_online and settings.publish_key is not None
        self.known, self._seen = Offers(), set[str]()
        # By the grad mode. A first call often changes the switches that the name is made of.
        self._break_names: dict[bool, str] = {}

    def begin(self, folder: Path) -> None:
        """At the first call, so that the next one already knows of a graph break."""
        self._send(folder, functools.partial(_files, folder))
        if (root := self._root) is None:
            self._list = digest(f"parts of {folder.name}".encode())
        elif ahead := root._parts.get(folder):
            self.known, self._seen = ahead.known, ahead._seen
        if root and root._list and self.publishes:
            work = functools.partial(self._list_as_part, root._list, folder)
            runner.add(Task("publish", None, work, "its trace is being published"))
        if self.asks and not saved.paths(folder, ".trace", ".break", saved.SHARED):
            work = functools.partial(self._ask, folder)
            runner.add(Task("trace", None, work, "the server is being asked for its traces"))
        runner.start()

    def _ask(self, folder: Path) -> None:
        """Also for its modules, or each break within a break would cost one more eager call. Their
        list needs no signature, since it only says where to look."""
        if self.offers(folder).breaks and self._list:
            with contextlib.suppress(StokerError):
                client = self._client()
                with runner.blocked():
                    listed = client.traces(self._list)[: saved.MAX_FILES]
                    names = [client.trace(self._list, each) or b"" for each in listed]
                for name in (name.hex() for name in reversed(names)):
                    if len(name) == len(folder.name):
                        part = Shared(self.name, self.settings)
                        self._parts[folder.with_name(name)] = part
                        part.offers(folder.with_name(name))

    def _list_as_part(self, name: str, folder: Path) -> None:
        with contextlib.suppress(StokerError):
            client = self._client()
            with runner.blocked():
                client.publish(name, bytes.fromhex(folder.name))

    def break_for(self, folder: Path, call: Call, grad: bool) -> Break | None:
        """Among those that have come so far. It is then kept in the home."""
        if self.asks and grad not in self._break_names:
            self._break_names[grad] = breaks.name_of(call)
        if found := breaks.among(self.known.breaks, name := self._break_names.get(grad, "")):
            work = functools.partial(_keep, folder / name, found, self.settings)
            runner.add(Task("saved", None, work, "the server's graph break is being kept"))
            runner.start()
        return found

    def offers(self, folder: Path) -> Offers:
        """It waits for the network. Each trace is downloaded once."""
        server, offers = self.settings.server, self.known
        if not self.asks:
            return offers
        if time.monotonic() < _rests_until.get(server, 0):
            offers.lack = "the server could not be asked for a trace"
            return offers
        for _ in range(PATIENCE):
            try:
                self._download(folder)
                return offers
            except StokerError as error:
                offers.lack = f"the server could not be asked for a trace: {describe(error)}"
        _rests_until[server] = time.monotonic() + _REST_SECONDS
        return offers

    def _download(self, folder: Path) -> None:
        client, offers = self._client(), self.known
        with runner.blocked():
            listed = client.traces(folder.name)[: saved.MAX_FILES]
        if not listed and offers.lack is not _DAMAGED:
            system = f"Python {platform.python_version()} and torch {versions.build()}"
            offers.lack = f"the server has no trace of it for {system}"
        for each in (each for each in listed if each not in self._seen):
            data = None
            with runner.blocked(), contextlib.suppress(CorruptError):
                data = client.trace(folder.name, each)
            if data is None:
                offers.lack = _DAMAGED
            else:
                self._seen.add(each)
                self._take(folder / f"{each}{saved.SHARED}", data)

    def _take(self, path: Path, data: bytes) -> None:
        offers = self.known
        if (opened := saved.unsealed(path.parent, data, self.settings.public_keys)) is None:
            offers.lack = "no key in STOKER_PUBLIC_KEY has signed the server's trace for it"
            failed(offers.lack, f"a shared trace of {self.name} is refused: {offers.lack}")
        elif opened[0].endswith(".break"):
            offers.breaks.setdefault(opened[0], msgspec.json.decode(opened[1], type=Break))
        elif (envelope := pickle.loads(opened[1])).missing or envelope.fits():
            offers.traces.append((envelope, (path, data)))
        else:
            offers.lack = STALE

    def publish(self, file: File) -> None:
        self._send(file[0].parent, lambda: [file])

    def _send(self, folder: Path, files: Callable[[], Iterable[File]]) -> None:
        def work() -> None:
            try:
                self._upload(folder, files())
            except StokerError as error:
                if isinstance(error, UnreachableError) and task.attempts < PATIENCE:
                    raise Again from None
                self._unpublished(describe(error))

        if self.publishes:
            task = runner.add(Task("publish", None, work, "its trace is being published"))
            runner.start()

    def _upload(self, folder: Path, files: Iterable[File]) -> None:
        key, sealed = self.settings.publish_key, []
        assert key is not None
        for path, data in files:
            if path.suffix == ".break":
                data = _without_places(data)
            elif (envelope := pickle.loads(data)).private:
                self._unpublished(envelope.private)
                continue
            elif not (envelope.missing or envelope.fits()):
                continue
            sealed.append(saved.sealed(path, data, key))
        if sealed:
            client = self._client()
            with runner.blocked():
                listed = client.traces(folder.name)
                for data in (data for data in sealed if digest(data) not in listed):
                    client.publish(folder.name, data)
                    count("published_traces")

    def _unpublished(self, reason: str) -> None:
        count("unpublished")
        failed(f"unpublished: {reason}", f"a trace of {self.name} is not published: {reason}")

    def _client(self) -> "Client":
        with runner.unforkable():
            from stoker._supply.http import Client

            _ = (client := Client(self.settings)).transport
        return client


def _keep(path: Path, found: Break, settings: Settings) -> None:
    """If it cannot be written, the next process asks again."""
    with contextlib.suppress(OSError):
        saved.put(path, msgspec.json.encode(found), settings)


def _files(folder: Path) -> Iterator[File]:
    """The user's own, the least recently used first."""
    for path in reversed(saved.paths(folder, ".trace", ".break")):
        with contextlib.suppress(OSError, StokerError):
            yield path, saved.own_bytes(path)


def _without_places(data: bytes) -> bytes:
    found = msgspec.json.decode(data, type=Break)
    reason = found.reason
    for module in filter(None, map(sys.modules.get, found.sources)):
        reason = reason.replace(os.path.dirname(module.__file__ or "\0/") + os.sep, "")
    if privacy.leak(reason.encode(errors="replace"), "\n".join(found.sources)):
        reason = "it has a graph break, which another machine found"
    return msgspec.json.encode(Break(reason, found.has_modules, found.sources))
