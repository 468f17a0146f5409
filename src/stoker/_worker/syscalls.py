"""The system calls that a job may make: a tracer's, and what a compiler needs beyond them.

Landlock decides which files these reach. The filter closes what Landlock leaves open: sockets, a
file's mode, owner and times, and on older kernels truncation and signals.
"""

import errno
import fcntl
import os
import socket
import termios

from stoker._background import confinement, seccomp
from stoker._background.seccomp import Rule, Test, equal, only_if, without

_ALLOWED = """
    execve execveat fork vfork waitid arch_prctl set_tid_address sigaltstack
    rt_sigsuspend rt_sigtimedwait rt_sigpending pause alarm setitimer getitimer
    getppid getpgrp getpgid getsid getgroups getresuid getresgid getrlimit setrlimit getpriority
    getcpu times time gettimeofday clock_getres sched_getparam sched_getscheduler
    sched_get_priority_max sched_get_priority_min get_mempolicy set_mempolicy mbind membarrier
    mincore msync mlock munlock memfd_create dup dup2 dup3 pipe close_range select pselect6
    epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2 socketpair recvfrom
    pwrite64 preadv pwritev sendfile copy_file_range fadvise64 ftruncate fsync fdatasync flock
    faccessat2 statfs fstatfs chdir fchdir unlink unlinkat rmdir rename renameat renameat2
    link linkat creat
"""
# Linkers and `shutil` call these on their own files, and the filter cannot tell whose a file is.
_WITHOUT_EFFECT = "chmod fchmod fchmodat chown fchown lchown fchownat"
# With an error that says why. `setsid` and `setpgid` would take a process out of its job's group.
_REFUSED = "socket connect truncate utimensat ptrace setpriority setsid setpgid"
_FILE_CONTROLS = (
    *(fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL),
    *(fcntl.F_SETFL, fcntl.F_GETLK, fcntl.F_SETLK, fcntl.F_SETLKW, fcntl.F_GETPIPE_SZ),
)
_IOCTLS = (termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD)
# By the type in a request's second byte: NVIDIA's driver, WSL's, and the plain numbers of UVM.
_GPU_IOCTLS = (Test(1, 0xFF00, 0x4600), Test(1, 0xFF00, 0x4700), without(1, 0xF800))
# CLONE_PARENT, and each kind of namespace.
_LEAVING = 0x8000 | 0x7E020000
# PR_SET_NAME, PR_GET_NAME and PR_SET_VMA.
_NAMING = (15, 16, 0x53564D41)


def rules(signals_are_scoped: bool, on_gpu: bool) -> dict[str, Rule]:
    """For this process, which leads its group."""
    own = os.getpid()
    found = {
        **confinement.RULES,
        **dict.fromkeys(_ALLOWED.split(), seccomp.ALLOW),
        **dict.fromkeys(_WITHOUT_EFFECT.split(), seccomp.answer(0)),
        **dict.fromkeys(_REFUSED.split(), seccomp.answer(errno.EPERM)),
        "open": _opening(1),
        "openat": _opening(2),
        # The worker must be able to measure and remove each folder.
        "mkdir": only_if(Test(1, 0o700, 0o700)),
        "mkdirat": only_if(Test(2, 0o700, 0o700)),
        "umask": only_if(without(0, 0o700)),
        # Not so that the room it takes is missing from the file's size.
        "fallocate": only_if(*equal(1, 0)),
        "clone": only_if(without(0, _LEAVING)),
        "fcntl": only_if(*equal(1, *_FILE_CONTROLS)),
        "ioctl": only_if(*equal(1, *_IOCTLS), *_GPU_IOCTLS * on_gpu),
        "prctl": only_if(*equal(0, *_NAMING)),
        "sched_setaffinity": only_if(*equal(0, 0)),
        # Without an address, it reaches only the other end of a pair.
        "sendto": only_if(*equal(5, 0)),
        "kill": seccomp.ALLOW if signals_are_scoped else only_if(*equal(0, 0, own, -own)),
        "tgkill": seccomp.ALLOW if signals_are_scoped else only_if(*equal(0, own)),
    }
    if on_gpu:
        # CUDA listens on a Unix socket when it starts. It can neither accept nor connect.
        found["socket"] = only_if(*equal(0, socket.AF_UNIX))
        found |= dict.fromkeys(("bind", "listen", "setsockopt", "getsockname"), seccomp.ALLOW)
    return found


def _opening(place: int) -> Rule:
    """Landlock would miss a truncation by a reader, and a file opened for neither use."""
    writing = (Test(place, os.O_ACCMODE, mode) for mode in (os.O_WRONLY, os.O_RDWR))
    return only_if(without(place, os.O_ACCMODE | os.O_TRUNC), *writing)
