"""A confined child that holds a snapshot of the process, and works on it when told to."""

import contextlib
import gc
import importlib._bootstrap
import io
import os
import pickle
import resource
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import psutil

from stoker._background import forking, openmp
from stoker._background.tasks import runner
from stoker._errors import describe

# The CPU time that a child may use, and what it may allocate beyond what it inherits.
MAX_SECONDS, MAX_MEMORY = 900, 8 << 30
# A child that wants a lock which a lost thread holds either sleeps or spins. It is ended after this
# many seconds of sleep, or of CPU time in which it has touched no new page of memory.
_SLEEP_SECONDS, _SPIN_SECONDS, _LOOK_SECONDS = 3, 8, 0.5


class Accident(Exception):
    """A child has given no answer, which says nothing of its work."""


class Unconfinable(Exception):
    """This system cannot confine a child."""


class Child:
    def __init__(self, work: Callable[[Any], object]) -> None:
        """In the child, `work` takes what `tell` sends, and gives what `answer` returns."""
        openmp.settle()
        openmp.end_pool()
        self.channel, theirs = socket.socketpair()
        self._lock, self._is_ended = runner.lock(), False
        # When it was last seen awake, and its page faults and CPU time when the first last grew.
        self._since, self._faults, self._used = time.monotonic(), 0, 0.0
        with open("/proc/self/statm") as sizes:
            memory = int(sizes.read().split()[5]) * resource.getpagesize() + MAX_MEMORY
        limits = {resource.RLIMIT_DATA: memory, resource.RLIMIT_CPU: MAX_SECONDS}
        parent = os.getpid()
        with theirs, runner.unforkable():
            try:
                self.pid = forking.confined_copy(
                    theirs.fileno(), limits | {resource.RLIMIT_CORE: 0}
                )
            except BaseException:
                if os.getpid() != parent:
                    os._exit(1)
                self.channel.close()
                raise
            if self.pid == 0:
                _serve(theirs.fileno(), work)

    def tell(self, order: object) -> None:
        self._since = time.monotonic()
        # `answer` says what has happened to a child that does not listen.
        with contextlib.suppress(OSError), runner.blocked():
            self.channel.settimeout(60)
            self.channel.sendall(b"!" + pickle.dumps(order), socket.MSG_NOSIGNAL)

    def answer(self, seconds: float) -> Any:
        """Raises TimeoutError if the child is still at work after this long."""
        deadline, waiter = time.monotonic() + seconds, select.poll()
        # Another thread may have ended the child.
        with contextlib.suppress(ValueError):
            waiter.register(self.channel, select.POLLIN)
        while not self._is_ended:
            with runner.blocked():
                if waiter.poll(_LOOK_SECONDS * 1000) or self._is_ended:
                    break
            if self._has_hung():
                self.end()
                raise Accident("the tracing process hung")
            if time.monotonic() > deadline:
                raise TimeoutError
        try:
            # Only a parent and its own child share this channel.
            with self.channel.makefile("rb") as stream:
                answer = pickle.load(stream)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError):
            status = self.end()
            if status == forking.UNCONFINED:
                raise Unconfinable from None
            cause = f" ({signal.strsignal(-status)})" if status < 0 else ""
            raise Accident(f"the tracing process crashed{cause}") from None
        self.end()
        if isinstance(answer, Accident):
            raise answer
        return answer

    def end(self) -> int:
        """Gives its exit status. Nobody else can reap it, so its id is its own until then."""
        with self._lock:
            if self._is_ended:
                return 0
            self._is_ended = True
        with contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)
        self.channel.close()
        for kill in (os.kill, os.killpg):
            with contextlib.suppress(OSError):
                kill(self.pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, forking.ANY_KIND)[1])

    def disown(self) -> None:
        self._is_ended = True
        self.channel.close()

    def _has_hung(self) -> bool:
        """A child that waits for a core has not."""
        used = self._used
        with contextlib.suppress(psutil.Error, OSError):
            group = [self.pid, *(each.pid for each in psutil.Process(self.pid).children())]
            rows = [Path(f"/proc/{p}/stat").read_text().rpartition(")")[2].split() for p in group]
            used = sum(int(row[11]) + int(row[12]) for row in rows) / os.sysconf("SC_CLK_TCK")
            if (faults := sum(int(row[7]) for row in rows)) != self._faults:
                self._since, self._faults, self._used = time.monotonic(), faults, used
            elif any(row[0] in "RD" for row in rows):
                self._since = time.monotonic()
        return time.monotonic() - self._since > _SLEEP_SECONDS or used - self._used > _SPIN_SECONDS


def _serve(channel: int, work: Callable[[Any], object]) -> NoReturn:
    try:
        gc.freeze()
        gc.enable()
        sys.settrace(None)
        sys.setprofile(None)
        sys.stdout = sys.stderr = io.StringIO()
        # Libraries look for a folder that they can write to as soon as they are imported.
        tempfile.tempdir = tempfile.tempdir or "/"
        _forget_imports_of_other_threads()
        with open(channel, "rb", closefd=False) as stream:
            order = pickle.load(stream)
        try:
            answer = pickle.dumps(work(order))
        except BaseException as error:
            cause = "it ran out of memory" if isinstance(error, MemoryError) else describe(error)
            answer = pickle.dumps(Accident(f"the tracing process failed: {cause}"))
        with open(channel, "wb") as output:
            output.write(answer)
    finally:
        os._exit(0)


def _forget_imports_of_other_threads() -> None:
    """Those threads are gone, so their modules would stay locked and half made."""
    locks: dict[str, Any] = importlib._bootstrap._module_locks  # type: ignore[attr-defined]
    for name, reference in list(locks.items()):
        lock = reference()
        if lock is not None and lock.owner not in (None, threading.get_ident()):
            del locks[name]
            sys.modules.pop(name, None)
