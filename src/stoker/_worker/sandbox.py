"""What a job may touch. docs/trust.md says the same in words."""

import contextlib
import os
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from stoker._paths import runtime_dir, toolchains_dir, typed
from stoker._worker import kernel, readable, syscalls

_READING = kernel.EXECUTE | kernel.READ | kernel.LIST
_WRITING = kernel.READ | kernel.WRITE | kernel.TRUNCATE
# No symbolic links, pipes, sockets or devices.
_MAKING = kernel.MAKE_FILE | kernel.MAKE_FOLDER | kernel.REMOVE_FILE | kernel.REMOVE_FOLDER
# The usual caches lie in the home folder, where one job could leave code for the next.
_CACHES = ("XDG_CACHE_HOME", "TRITON_HOME", "CUDA_CACHE_PATH", "CCACHE_DIR")
_NAMING_SECRETS = (
    *("STOKER_PUBLISH_KEY", "CREDENTIALS_DIRECTORY"),
    *("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)


def named_secrets() -> list[Path]:
    """The files that the environment names. A value that is itself a key must not reach a job."""
    named = (typed(os.environ[name]) for name in _NAMING_SECRETS if os.environ.get(name))
    return [path.absolute() for path in named if os.path.exists(path)]


def lack() -> str | None:
    """Why this machine can have no sandbox."""
    if not kernel.landlock_version():
        return "the kernel offers no Landlock, which needs Linux 5.13"
    return None if kernel.has_seccomp() else "the kernel offers no seccomp filters"


@dataclass(frozen=True)
class Sandbox:
    landlock: int
    # Files and folders that stay closed even where they lie within the toolchain.
    secrets: tuple[Path, ...]

    def enter(self, folder: Path, descriptors: Collection[int], on_gpu: bool) -> None:
        """For good. The process leads its group, and keeps only these descriptors."""
        if len(os.listdir("/proc/self/task")) > 1:
            raise RuntimeError("a thread has started, which would stay outside the sandbox")
        os.environ.update(dict.fromkeys(_CACHES, str(folder)), CCACHE_DISABLE="1")
        _blank_descriptors({1, 2, *descriptors})
        grants = [*self._grants(on_gpu), (folder, _READING | _WRITING | _MAKING | kernel.MOVE)]
        # Or their memory would not count towards the job's.
        kernel.adopt_orphans()
        kernel.give_up_privileges()
        kernel.restrict_files(self.landlock, grants)
        kernel.restrict_calls(syscalls.rules(self.landlock >= kernel.SCOPES_SINCE, on_gpu))

    def _grants(self, on_gpu: bool) -> Iterator[tuple[Path, int]]:
        secrets = {Path(os.path.realpath(path)) for path in (*self.secrets, runtime_dir())}
        for path in {*readable.paths(on_gpu), toolchains_dir().resolve()}:
            yield from _around(path, secrets)
        yield Path(os.devnull), _WRITING
        if on_gpu:
            for device in (*Path("/dev").glob("nvidia*"), Path("/dev/dxg")):
                yield device, _WRITING | kernel.IOCTL
            # CUDA does not start unless it can name its threads.
            yield Path(f"/proc/{os.readlink('/proc/self')}/task"), _WRITING


def _around(path: Path, secrets: set[Path]) -> Iterator[tuple[Path, int]]:
    """Landlock cannot make an exception, so a folder that holds a secret is granted in parts."""
    if path in secrets:
        return
    if not any(secret.is_relative_to(path) for secret in secrets):
        yield path, _READING
        return
    if str(path) in map(os.path.realpath, sys.path):
        # Python finds modules by listing it.
        yield path, kernel.LIST
    with contextlib.suppress(OSError):
        for child in list(path.iterdir()):
            yield from _around(child, secrets)


def _blank_descriptors(kept: set[int]) -> None:
    """They are not closed, since an object that owns one would later close its successor."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - kept - {null}:
        os.dup2(null, descriptor, inheritable=descriptor == 0)
