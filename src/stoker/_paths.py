"""Local folders and atomic writes."""

import codecs
import contextlib
import functools
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from stoker._errors import SettingError, StokerError


@functools.cache
def _temporary_root() -> Path:
    # Remembered, because a job points TMPDIR at its own scratch folder.
    return Path(tempfile.gettempdir())


def runtime_dir() -> Path:
    """This user's private folder for sockets, logs, scratch space and precompiled headers."""
    path = _temporary_root() / f"stoker-{os.getuid()}"
    path.mkdir(mode=0o700, exist_ok=True)
    info = path.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise StokerError(f"{path} is not a private folder of this user; remove it or set TMPDIR")
    return path


def toolchains_dir() -> Path:
    """What jobs share, in a folder for each compiler, CPU level and release."""
    (path := runtime_dir() / "toolchain").mkdir(exist_ok=True)
    return path


def typed(path: str | os.PathLike[str]) -> Path:
    """A path as a person gives it, perhaps with a `~` that no shell has seen."""
    return Path(os.path.expanduser(path))


def fixed(path: str) -> Path:
    """A setting's path. A relative one stays where it was first read, whatever `chdir` follows."""
    return _from_here(typed(path))


@functools.cache
def _from_here(path: Path) -> Path:
    return path.absolute()


def why_unreadable(error: OSError) -> str:
    missing = isinstance(error, FileNotFoundError)
    return "is missing, so it cannot be read" if missing else f"cannot be read: {error.strerror}"


def read_typed(path: Path, what: str) -> str:
    """A file that a person wrote, in whichever encoding their editor chose."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SettingError(f"{what} {path} {why_unreadable(error)}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    with atomic_file(path) as file:
        file.write(data)


@contextlib.contextmanager
def atomic_file(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """Readers see the whole file or none of it. With `durable`, also after a power cut."""
    partial = path.parent / f".{os.urandom(8).hex()}.partial"
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
