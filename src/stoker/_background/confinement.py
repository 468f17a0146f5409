"""The system calls that a tracing child may make, as a seccomp filter.

It may compute, read files, and talk over the descriptors that it has. All else fails, including
whatever a later kernel adds.
"""

import errno
import os
import struct

# For each architecture: its number in the kernel's audit tables, and its place in the pairs below.
_ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
_NUMBERS: dict[str, tuple[int, int | None]] = {
    **{"read": (0, 63), "write": (1, 64), "close": (3, 57), "lseek": (8, 62), "pread64": (17, 67)},
    **{"readv": (19, 65), "writev": (20, 66), "pipe2": (293, 59), "getdents64": (217, 61)},
    **{"stat": (4, None), "fstat": (5, 80), "lstat": (6, None), "newfstatat": (262, 79)},
    **{"statx": (332, 291), "access": (21, None), "faccessat": (269, 48), "getcwd": (79, 17)},
    **{"readlink": (89, None), "readlinkat": (267, 78), "poll": (7, None), "ppoll": (271, 73)},
    **{"mmap": (9, 222), "mprotect": (10, 226), "munmap": (11, 215), "brk": (12, 214)},
    **{"mremap": (25, 216), "madvise": (28, 233), "futex": (202, 98), "sched_yield": (24, 124)},
    **{"rt_sigaction": (13, 134), "rt_sigprocmask": (14, 135), "rt_sigreturn": (15, 139)},
    **{"nanosleep": (35, 101), "clock_nanosleep": (230, 115), "clock_gettime": (228, 113)},
    **{"getpid": (39, 172), "gettid": (186, 178), "getuid": (102, 174), "geteuid": (107, 175)},
    **{"getgid": (104, 176), "getegid": (108, 177), "uname": (63, 160), "sysinfo": (99, 179)},
    **{"getrusage": (98, 165), "getrandom": (318, 278), "sched_getaffinity": (204, 123)},
    **{"clone": (56, 220), "set_robust_list": (273, 99), "rseq": (334, 293), "wait4": (61, 260)},
    **{"exit": (60, 93), "exit_group": (231, 94), "restart_syscall": (219, 128)},
    **{"open": (2, None), "openat": (257, 56), "fcntl": (72, 25), "prlimit64": (302, 261)},
}
_WRITING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
# These pass only if the argument in this place has none of these bits. That leaves `fcntl` no
# locks, and `prlimit64` no other process.
_WITHOUT = {"open": (1, _WRITING), "openat": (2, _WRITING), "fcntl": (1, ~3), "prlimit64": (0, ~0)}
# Classic BPF, over the kernel's `struct seccomp_data`.
_LOAD, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000


def number(name: str) -> int | None:
    """None where this architecture has no such call."""
    return _NUMBERS[name][_architecture()[1]]


def _architecture() -> tuple[int, int]:
    if (machine := os.uname().machine) not in _ARCHITECTURES:
        raise OSError(errno.ENOSYS, f"the system calls of {machine} are not known")
    return _ARCHITECTURES[machine]


def instructions() -> list[bytes]:
    allow, refuse = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _FAIL | errno.EPERM)
    own = _architecture()[0]
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, own), refuse, (_LOAD, 0, 0, 0)]
    for name in _NUMBERS:
        body = [allow]
        if name in _WITHOUT:
            place, bits = _WITHOUT[name]
            body = [(_LOAD, 0, 0, 16 + 8 * place), (_IF_ANY, 1, 0, bits % 2**32), allow, refuse]
        if (found := number(name)) is not None:
            steps += [(_IF_EQUAL, 0, len(body), found), *body]
    # For this error, libraries try an older call in the place of a newer one.
    steps.append((_RETURN, 0, 0, _FAIL | errno.ENOSYS))
    return [struct.pack("HBBI", *step) for step in steps]
