"""The system calls that a tracing child may make.

It may compute, read files, and talk over the descriptors that it has. All else fails, including
whatever a later kernel adds.
"""

import os

from stoker._background import seccomp
from stoker._background.seccomp import Rule, only_if, without

_HARMLESS = """
    read write close lseek pread64 readv writev pipe2 getdents64 stat fstat lstat newfstatat statx
    access faccessat getcwd readlink readlinkat poll ppoll mmap mprotect munmap brk mremap madvise
    futex sched_yield rt_sigaction rt_sigprocmask rt_sigreturn nanosleep clock_nanosleep
    clock_gettime getpid gettid getuid geteuid getgid getegid uname sysinfo getrusage getrandom
    sched_getaffinity clone set_robust_list rseq wait4 exit exit_group restart_syscall
"""
_WRITING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
RULES: dict[str, Rule] = {
    **dict.fromkeys(_HARMLESS.split(), seccomp.ALLOW),
    "open": only_if(without(1, _WRITING)),
    "openat": only_if(without(2, _WRITING)),
    # No locks, and no other process.
    "fcntl": only_if(without(1, ~3)),
    "prlimit64": only_if(without(0, ~0)),
}
