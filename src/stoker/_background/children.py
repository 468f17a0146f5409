"""A forked child that holds a snapshot of the process, and works on it when told to."""

import contextlib
import importlib._bootstrap
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from stoker._background import openmp
from stoker._background.tasks import runner
from stoker._errors import describe

TIMEOUT = 900
# What a child may allocate beyond what it inherits.
MAX_MEMORY = 8 << 30


class Child:
    def __init__(self, work: Callable[[Any], object]) -> None:
        """In the child, `work` takes what `ask` sends, and gives what `ask` returns."""
        openmp.settle()
        self.channel, theirs = socket.socketpair()
        with theirs, warnings.catch_warnings():
            # Python warns of forking beside threads. `_isolate` and the timeout answer for that.
            warnings.simplefilter("ignore", DeprecationWarning)
            try:
                self.pid = os.fork()
            except OSError:
                self.channel.close()
                raise
            if self.pid == 0:
                _serve(theirs, work)

    def ask(self, order: object) -> Any:
        """Raises ChildProcessError if the child raises, crashes or hangs."""
        try:
            self.channel.settimeout(TIMEOUT)
            _send(self.channel, order)
            answer = _receive(self.channel)
        except TimeoutError:
            raise ChildProcessError(f"the tracing process hung for {TIMEOUT:g} s") from None
        except (OSError, EOFError):
            raise ChildProcessError(f"the tracing process crashed{self._cause()}") from None
        finally:
            self.end()
        if isinstance(answer, ChildProcessError):
            raise answer
        return answer

    def _cause(self) -> str:
        with contextlib.suppress(ChildProcessError):
            ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            if ended and ended.si_code != os.CLD_EXITED:
                return f" ({signal.strsignal(ended.si_status)})"
        return ""

    def end(self) -> None:
        self.channel.close()
        # Someone else may have reaped it, as a prefork server's master does. Its id is then free.
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            if os.waitpid(self.pid, os.WNOHANG)[0] == 0:
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)


def _send(channel: socket.socket, value: object) -> None:
    data = pickle.dumps(value)
    channel.sendall(len(data).to_bytes(8) + data, socket.MSG_NOSIGNAL)


def _receive(channel: socket.socket) -> Any:
    """Only a parent and its own child share this channel."""
    with runner.blocked(), channel.makefile("rb") as stream:
        size = int.from_bytes(stream.read(8))
        data = stream.read(size)
    if not size or len(data) < size:
        raise EOFError
    return pickle.loads(data)


def _serve(channel: socket.socket, work: Callable[[Any], object]) -> NoReturn:
    try:
        _isolate(channel.fileno())
        channel.settimeout(None)
        order = _receive(channel)
        # Ends a child whose parent has gone.
        signal.alarm(int(TIMEOUT) + 5)
        try:
            _send(channel, work(order))
        except BaseException as error:
            cause = "ran out of memory" if isinstance(error, MemoryError) else describe(error)
            _send(channel, ChildProcessError(f"the tracing process failed: {cause}"))
    finally:
        os._exit(0)


def _isolate(channel: int) -> None:
    os.nice(19)
    # Its own group, so that Ctrl-C and signals meant for the user's program pass it by.
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    # A connection that the parent closes must close, and nothing may be printed or written twice.
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (channel, null):
            with contextlib.suppress(OSError):
                os.dup2(null, descriptor)
    sys.stdout = sys.stderr = open(null, "w")  # noqa: SIM115
    sys.settrace(None)
    sys.setprofile(None)
    _forget_imports_of_other_threads()
    with open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[5]) * resource.getpagesize() + MAX_MEMORY
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _forget_imports_of_other_threads() -> None:
    """Those threads are gone, so their modules would stay locked and half made."""
    locks: dict[str, Any] = importlib._bootstrap._module_locks  # type: ignore[attr-defined]
    for name, reference in list(locks.items()):
        lock = reference()
        if lock is not None and lock.owner not in (None, threading.get_ident()):
            del locks[name]
            sys.modules.pop(name, None)
