"""Filters of system calls, as the kernel takes them: classic BPF over `struct seccomp_data`."""

import errno
import os
import struct
from collections.abc import Mapping
from typing import NamedTuple

# For each architecture: its number in the kernel's audit tables, and its column below.
_ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
# From asm/unistd_64.h and asm-generic/unistd.h.
_TABLE = """
    access:21: alarm:37: arch_prctl:158: bind:49:200 brk:12:214 chdir:80:49 chmod:90: chown:92:
    clock_getres:229:114 clock_gettime:228:113 clock_nanosleep:230:115 clone:56:220 close:3:57
    close_range:436:436 connect:42:203 copy_file_range:326:285 creat:85: dup:32:23 dup2:33:
    dup3:292:24 epoll_create:213: epoll_create1:291:20 epoll_ctl:233:21 epoll_pwait:281:22
    epoll_wait:232: eventfd2:290:19 execve:59:221 execveat:322:281 exit:60:93 exit_group:231:94
    faccessat:269:48 faccessat2:439:439 fadvise64:221:223 fallocate:285:47 fchdir:81:50 fchmod:91:52
    fchmodat:268:53 fchown:93:55 fchownat:260:54 fcntl:72:25 fdatasync:75:83 flock:73:32 fork:57:
    fstat:5:80 fstatfs:138:44 fsync:74:82 ftruncate:77:46 futex:202:98 get_mempolicy:239:236
    getcpu:309:168 getcwd:79:17 getdents64:217:61 getegid:108:177 geteuid:107:175 getgid:104:176
    getgroups:115:158 getitimer:36:102 getpgid:121:155 getpgrp:111: getpid:39:172 getppid:110:173
    getpriority:140:141 getrandom:318:278 getresgid:120:150 getresuid:118:148 getrlimit:97:163
    getrusage:98:165 getsid:124:156 getsockname:51:204 gettid:186:178 gettimeofday:96:169
    getuid:102:174 ioctl:16:29 kill:62:129 lchown:94: link:86: linkat:265:37 listen:50:201
    lseek:8:62 lstat:6: madvise:28:233 mbind:237:235 membarrier:324:283 memfd_create:319:279
    mincore:27:232 mkdir:83: mkdirat:258:34 mlock:149:228 mmap:9:222 mprotect:10:226 mremap:25:216
    msync:26:227 munlock:150:229 munmap:11:215 nanosleep:35:101 newfstatat:262:79 open:2:
    openat:257:56 pause:34: pipe:22: pipe2:293:59 poll:7: ppoll:271:73 prctl:157:167 pread64:17:67
    preadv:295:69 prlimit64:302:261 pselect6:270:72 ptrace:101:117 pwrite64:18:68 pwritev:296:70
    read:0:63 readlink:89: readlinkat:267:78 readv:19:65 recvfrom:45:207 rename:82: renameat:264:38
    renameat2:316:276 restart_syscall:219:128 rmdir:84: rseq:334:293 rt_sigaction:13:134
    rt_sigpending:127:136 rt_sigprocmask:14:135 rt_sigreturn:15:139 rt_sigsuspend:130:133
    rt_sigtimedwait:128:137 sched_get_priority_max:146:125 sched_get_priority_min:147:126
    sched_getaffinity:204:123 sched_getparam:143:121 sched_getscheduler:145:120
    sched_setaffinity:203:122 sched_yield:24:124 select:23: sendfile:40:71 sendto:44:206
    set_mempolicy:238:237 set_robust_list:273:99 set_tid_address:218:96 setitimer:38:103
    setpgid:109:154 setpriority:141:140 setrlimit:160:164 setsid:112:157 setsockopt:54:208
    sigaltstack:131:132 socket:41:198 socketpair:53:199 stat:4: statfs:137:43 statx:332:291
    sysinfo:99:179 tgkill:234:131 time:201: times:100:153 truncate:76:45 umask:95:166 uname:63:160
    unlink:87: unlinkat:263:35 utimensat:280:88 vfork:58: wait4:61:260 waitid:247:95 write:1:64
    writev:20:66
"""
_NUMBERS = {name: numbers for name, *numbers in (entry.split(":") for entry in _TABLE.split())}
_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
# Options of `prctl`, and the mode that takes a filter.
NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER = 38, 22, 2

# The instructions that decide on one call.
Rule = tuple[tuple[int, int, int, int], ...]
ALLOW: Rule = ((_RETURN, 0, 0, 0x7FFF0000),)


class Test(NamedTuple):
    """Holds if these bits of an argument have this value. Only its low 32 bits are seen."""

    place: int
    bits: int
    value: int


def without(place: int, bits: int) -> Test:
    return Test(place, bits, 0)


def equal(place: int, *values: int) -> list[Test]:
    return [Test(place, ~0, value) for value in values]


def answer(error: int) -> Rule:
    """The call is not made. With 0, it seems to succeed."""
    return ((_RETURN, 0, 0, 0x00050000 | error),)


def only_if(*alternatives: Test) -> Rule:
    steps: Rule = ()
    for place, bits, value in alternatives:
        steps += ((_LOAD, 0, 0, 16 + 8 * place), (_AND, 0, 0, bits % 2**32))
        steps += ((_IF_EQUAL, 0, 1, value % 2**32), *ALLOW)
    return steps + answer(errno.EPERM)


def number(name: str) -> int | None:
    """None where this architecture has no such call."""
    found = _NUMBERS[name][_architecture()[1]]
    return int(found) if found else None


def instructions(rules: Mapping[str, Rule]) -> list[bytes]:
    """A call without a rule fails."""
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _architecture()[0]), *answer(errno.EPERM)]
    steps.append((_LOAD, 0, 0, 0))
    for name, rule in rules.items():
        if (found := number(name)) is not None:
            steps += [(_IF_EQUAL, 0, len(rule), found), *rule]
    # For this error, libraries try an older call in the place of a newer one.
    steps += answer(errno.ENOSYS)
    return [struct.pack("HBBI", *step) for step in steps]


def _architecture() -> tuple[int, int]:
    if (machine := os.uname().machine) not in _ARCHITECTURES:
        raise OSError(errno.ENOSYS, f"the system calls of {machine} are not known")
    return _ARCHITECTURES[machine]
