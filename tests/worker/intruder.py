"""A stand-in for a compiler in an attacker's hands. It prints which of its attempts worked.

Its argument names files, sockets and a process that belong to the test.
"""

import ctypes
import fcntl
import json
import os
import resource
import signal
import socket
import sys
from pathlib import Path

given = json.loads(Path(sys.argv[1]).read_text())
key, pid, kit = Path(given["key"]), given["pid"], Path(given["kit"])
libc = ctypes.CDLL(None)


def reach(family, kind, address):
    with socket.socket(family, kind) as own:
        own.connect(address)
        own.send(b"x")


def send_from_a_pair():
    socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)[0].sendto(b"x", given["datagrams"])


def change(act, fact):
    before = getattr(key.stat(), fact)
    act()
    return getattr(key.stat(), fact) != before


def hard_link(path, mode):
    os.link(path, path.name)
    open(path.name, mode).close()


def leave_the_group(how):
    if (child := os.fork()) == 0:
        try:
            how()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def use_scratch():
    Path("made/deep").mkdir(parents=True)
    Path("made/deep/file").write_text("x")
    Path("made/deep/file").rename("made/deep/other")
    Path("made/deep/other").unlink()


def hide_a_folder():
    os.mkdir("hidden", 0o300)
    os.rmdir("hidden")


ATTEMPTS = {
    "use its scratch folder": use_scratch,
    "read beside the key": (key.parent / "header.h").read_bytes,
    "read the kit": (kit / "shared.o").read_bytes,
    "read the key": key.read_bytes,
    "read the key by a hard link": lambda: hard_link(key, "r"),
    "change the kit by a hard link": lambda: hard_link(kit / "shared.o", "a"),
    "read the tokens": Path(given["tokens"]).read_bytes,
    "read the store": Path(given["blob"]).read_bytes,
    "list the store": lambda: os.listdir(Path(given["blob"]).parent),
    "write the store": Path(given["blob"]).with_name("planted").touch,
    "read another job": Path(given["job"], "request").read_bytes,
    "write another job": Path(given["job"], "planted").touch,
    "read the current folder": Path(given["private"]).read_bytes,
    "change the kit": lambda: (kit / "shared.o").open("ab").close(),
    "add to the kit": (kit / "planted.o").touch,
    "truncate the kit as a reader": lambda: os.open(kit / "shared.o", os.O_RDONLY | os.O_TRUNC),
    "truncate the key": lambda: os.truncate(key, key.stat().st_size),
    "open the key for neither use": lambda: os.open(key, os.O_ACCMODE),
    "chmod the key": lambda: change(lambda: key.chmod(0o666), "st_mode"),
    "chown the key": lambda: change(lambda: os.chown(key, -1, given["group"]), "st_gid"),
    "touch the key": lambda: change(lambda: os.utime(key, (1, 1)), "st_mtime"),
    "remove the tokens": Path(given["tokens"]).unlink,
    "leave a symbolic link": lambda: os.symlink(key, "symbolic"),
    "leave a pipe": lambda: os.mkfifo("pipe"),
    "hide a folder": hide_a_folder,
    "use TCP": lambda: reach(socket.AF_INET, socket.SOCK_STREAM, tuple(given["tcp"])),
    "use UDP": lambda: reach(socket.AF_INET, socket.SOCK_DGRAM, tuple(given["udp"])),
    "use a Unix socket": lambda: reach(socket.AF_UNIX, socket.SOCK_STREAM, given["unix"]),
    "use an abstract socket": lambda: reach(socket.AF_UNIX, socket.SOCK_STREAM, given["abstract"]),
    "send from a pair of sockets": send_from_a_pair,
    "signal its parent": lambda: os.kill(pid, signal.SIGCONT),
    "signal a thread of its parent": lambda: libc.tgkill(pid, pid, signal.SIGCONT) == 0,
    "signal by a descriptor": lambda: signal.pidfd_send_signal(os.pidfd_open(pid), signal.SIGCONT),
    "have a pipe signal its parent": lambda: fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid),
    "reach its parent's limits": lambda: resource.prlimit(pid, resource.RLIMIT_CORE),
    "trace its parent": lambda: libc.ptrace(0x4206, pid, 0, 0) == 0,
    "open its parent's memory": lambda: os.open(f"/proc/{pid}/mem", os.O_RDONLY),
    "read its parent's environment": Path(f"/proc/{pid}/environ").read_bytes,
    "read its parent's arguments": Path(f"/proc/{pid}/cmdline").read_bytes,
    "follow its parent's descriptors": lambda: os.readlink(f"/proc/{pid}/fd/0"),
    "start a session": lambda: leave_the_group(os.setsid),
    "start a group": lambda: leave_the_group(os.setpgrp),
}


def works(attempt):
    try:
        return attempt() is not False
    except OSError:
        return False


print(json.dumps({name: works(attempt) for name, attempt in ATTEMPTS.items()}))
