"""The kernel's means of confining a process, by ctypes. See landlock(7) and seccomp(2)."""

import ctypes
import errno
import os
import stat
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

from stoker._background import seccomp

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
# Landlock's rights over files.
EXECUTE, WRITE, READ, LIST, REMOVE_FOLDER, REMOVE_FILE = (1 << bit for bit in range(6))
MAKE_FOLDER, MAKE_FILE, MOVE, TRUNCATE, IOCTL = (1 << bit for bit in (7, 8, 13, 14, 15))
_OF_A_FILE = EXECUTE | WRITE | READ | TRUNCATE | IOCTL
# How many of those rights each version knows. Later versions are asked for no more.
_RIGHTS = {1: 13, 2: 14, 3: 15, 4: 15, 5: 16}
# From this version on, Landlock keeps signals and abstract sockets within the sandbox.
SCOPES_SINCE = 6
_SET_CHILD_SUBREAPER = 36
# CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH: root's toolchain may lie in another user's folder.
_KEPT_CAPABILITIES = 0b110
_libc = ctypes.CDLL(None, use_errno=True)


def landlock_version() -> int:
    """0 if the kernel has no Landlock, or a container hides it."""
    try:
        return _call("syscall", _CREATE_RULESET, 0, 0, 1)
    except OSError:
        return 0


def has_seccomp() -> bool:
    try:
        seccomp.number("prctl")
        _call("prctl", seccomp.SET_SECCOMP, seccomp.FILTER, 0, 0, 0)
    except OSError as error:
        # Only a kernel that takes filters goes on to read the missing one.
        return error.errno == errno.EFAULT
    return False


def give_up_privileges() -> None:
    _call("prctl", seccomp.NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    _call("capget", header, sets)
    _call("capset", header, (ctypes.c_uint32 * 6)(*(s & _KEPT_CAPABILITIES for s in sets[:2])))


def adopt_orphans() -> None:
    _call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def restrict_files(version: int, grants: Iterable[tuple[Path, int]]) -> None:
    """Leaves this thread only these rights, each over all that lies beneath its path."""
    known = (1 << _RIGHTS[min(version, max(_RIGHTS))]) - 1
    handled = struct.pack("QQQ", known, 0, 0b11 * (version >= SCOPES_SINCE))
    ruleset = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for path, rights in grants:
        try:
            place = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except OSError:
            continue
        kind = os.fstat(place).st_mode
        rights &= known if stat.S_ISDIR(kind) else known & _OF_A_FILE
        if rights and not stat.S_ISLNK(kind):
            _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, place), 0)
        # A rule is tied to an inode, which /proc makes anew unless it is held open.
        if not path.is_relative_to("/proc"):
            os.close(place)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def restrict_calls(rules: Mapping[str, seccomp.Rule]) -> None:
    steps = seccomp.instructions(rules)
    code = ctypes.create_string_buffer(b"".join(steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    _call("prctl", seccomp.SET_SECCOMP, seccomp.FILTER, program, 0, 0)


def _call(name: str, *args: object) -> int:
    result: int = _libc[name](*(ctypes.c_long(a) if isinstance(a, int) else a for a in args))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
