"""Making processes that the user's program cannot notice.

Both kinds are cloned without an exit signal. The kernel then sends no SIGCHLD, and passes them over
in `os.wait()`. No handler for a fork runs in the program.
"""

import _imp
import collections
import contextlib
import ctypes
import gc
import itertools
import json
import mmap
import operator
import os
import re
import shlex
import signal
import struct
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from stoker._background import confinement, seccomp

# Against a busy thread of the user's, this gets a quarter of a core. With more, Linux may put two
# of OpenMP's threads on one core, where each barrier takes milliseconds.
NICENESS = 5
# A tracer is a single thread, and all else waits for it.
_TRACERS_NICENESS = 3
# For `waitpid`, so that it sees such a child.
ANY_KIND = 0x40000000
_SHARES_MEMORY, _SUSPENDS_CALLER = 0x100, 0x4000
_FIXED, _MOST_COPIED = 0x10, 1 << 20
_CLOSE_RANGE, _LAST = 436, 2**31 - 1
# The exit status of a child that the kernel would not confine.
UNCONFINED = 99
# In a confined copy, every object that it began with.
_kept: list[object] = []
# It leaves the user's session, descriptors and settings behind, and ends as soon as it has forked.
_DETACH = """
import contextlib, json, os, signal, sys
niceness, given, environment, command = json.loads(sys.argv[1])
if os.fork() == 0:
    os.setsid()
    niceness = os.nice(max(niceness - os.nice(0), 0))
    # Linux may share the CPU out among sessions first, each by a priority of its own. The
    # user's is split among their cores, so this one is halved.
    with contextlib.suppress(OSError), open("/proc/self/autogroup", "w") as session:
        session.write(str(min(niceness + 3, 19)))
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor, source in enumerate([os.dup(null if fd is None else fd) for fd in given]):
        os.dup2(source, descriptor)
    os.closerange(3, 1 + max(map(int, os.listdir("/proc/self/fd"))))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    inherited = {name: value for name, value in os.environ.items() if name[:7] != "STOKER_"}
    os.execve(sys.executable, [sys.executable, *command], inherited | environment)
"""


def confined_copy(channel: int, limits: Mapping[int, int]) -> int:
    """Like `os.fork`, but the child sleeps until a byte comes over `channel`, and is confined.

    No Python runs in the child until it has lost every other descriptor, cannot write to shared
    memory, and is under the filter. That holds because all of it is one chain of C functions, which
    gives the interpreter no turn. The chain also takes a reference to every object, so that Python
    finalizes nothing when it clears away the other threads.
    """
    libc, word = ctypes.PyDLL(None, use_errno=True), ctypes.c_long

    def step(name: str, *args: int | bytes | ctypes.Array[ctypes.c_char]) -> Callable[[], int]:
        return partial(libc[name], *(word(a) if isinstance(a, int) else a for a in args))

    rules, shared = seccomp.instructions(confinement.RULES), _shared_memory()
    code = ctypes.create_string_buffer(b"".join(rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    # Each of these gives 0 if it works.
    confine = [
        step("setpgid", 0, 0),
        step("syscall", _CLOSE_RANGE, 0, channel - 1, 0),
        step("syscall", _CLOSE_RANGE, channel + 1, _LAST, 0),
        step("prctl", seccomp.NO_NEW_PRIVILEGES, 1, 0, 0, 0),
        step("prctl", seccomp.SET_SECCOMP, seccomp.FILTER, program, 0, 0),
    ]
    failures = filter(None, map(operator.call, confine))
    in_child: list[Callable[[], Any]] = [
        step("nice", max(_TRACERS_NICENESS - os.nice(0), 0)),
        *(step("mprotect", *stretch, mmap.PROT_READ) for *stretch, _ in shared),
        *(step("setrlimit", kind, struct.pack("LL", most, most)) for kind, most in limits.items()),
        partial(list, map(os._exit, itertools.compress([UNCONFINED], failures))),
        step("read", channel, ctypes.create_string_buffer(1), 1),
        gc.unfreeze,
        partial(_kept.extend, map(operator.call, [gc.get_objects])),
        ctypes.pythonapi["PyOS_AfterFork_Child"],
    ]
    clone = step("syscall", seccomp.number("clone") or -1, 0, 0, 0, 0, 0)
    ids: list[int] = []
    # A collection would run finalizers.
    split: list[Callable[[], Any]] = [gc.disable, partial(ids.extend, map(operator.call, [clone]))]
    branch: Any = map({0: in_child}.get, ids, [[gc.enable] * gc.isenabled()])
    steps = itertools.chain(split, itertools.chain.from_iterable(branch))
    # Signals stay blocked in the child, so that it runs none of the user's handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    _imp.acquire_lock()
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        collections.deque(map(operator.call, steps), 0)
    finally:
        if ids != [0]:
            _imp.release_lock()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    for start, size, name in shared if ids == [0] else ():
        # Locks between processes, such as tqdm's, lie in such memory, and are taken while tracing.
        if size <= _MOST_COPIED and name.startswith((b"/dev/shm/", b"/dev/zero", b"/memfd:")):
            _make_private(start, size)
    return _checked(ids[0])


def twin() -> int:
    """Forks a confined copy, which has no other threads. `os.fork` would wait for the locks that
    those left behind."""
    numbers = map(ctypes.c_long, (seccomp.number("clone") or -1, signal.SIGCHLD, 0, 0, 0, 0))
    return _checked(ctypes.PyDLL(None, use_errno=True).syscall(*numbers))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _shared_memory() -> list[tuple[int, int, bytes]]:
    """The start, size and name of each mapping through which a write would leave the process."""
    found = re.findall(
        rb"(?m)^(\w+)-(\w+) .w.s(?: +\S+){3} *(.*)", Path("/proc/self/maps").read_bytes()
    )
    return [(int(start, 16), int(end, 16) - int(start, 16), name) for start, end, name in found]


def _make_private(start: int, size: int) -> None:
    # A driver may keep its memory out of children. Advice on what is not there fails.
    if ctypes.PyDLL(None).madvise(*map(ctypes.c_long, (start, size, mmap.MADV_NORMAL))):
        return
    contents, kind = ctypes.string_at(start, size), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _FIXED
    words = (start, size, mmap.PROT_READ | mmap.PROT_WRITE, kind, -1, 0)
    ctypes.PyDLL(None).mmap(*map(ctypes.c_long, words))
    ctypes.memmove(start, contents, size)


def detached(
    module: str,
    argument: str,
    streams: tuple[int | None, int | None, int | None],
    environment: Mapping[str, str],
) -> None:
    """Start one of stoker's modules as a program that is nobody's child."""
    with contextlib.ExitStack() as stack:
        given = [None if fd is None else os.dup(fd) for fd in streams]
        for fd in filter(None, given):
            stack.callback(os.close, fd)
            os.set_inheritable(fd, True)
        order = json.dumps([NICENESS, given, dict(environment), ["-P", "-m", module, argument]])
        command = shlex.join(["exec", sys.executable, "-I", "-S", "-c", _DETACH, order])
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # `exec` would give the clone an exit signal, so it calls `system`, as after a `vfork`.
        libc, memory = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(1 << 18)
        top = ctypes.byref(memory, len(memory))
        pid = libc.clone(libc.system, top, _SHARES_MEMORY | _SUSPENDS_CALLER, os.fsencode(command))
        os.waitpid(_checked(pid), ANY_KIND)
