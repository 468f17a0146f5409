"""Where a store keeps its files, and the usual place: a folder."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from stoker._paths import write_atomically

_PIECE = 4 << 20


class File(NamedTuple):
    used: float
    size: int
    path: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_partial(self) -> bool:
        return self.name.startswith(".")


class Files(Protocol):
    """Paths are relative, with slashes. A missing file is an OSError."""

    def read(self, path: str, use: bool) -> bytes:
        """`use` makes the file the most recently used."""

    def stream(self, path: str) -> tuple[int, Iterator[bytes]]:
        """Its size and its pieces. This counts as a use."""

    def write(self, path: str, data: bytes) -> None:
        """Readers see the whole file or none of it."""

    def exists(self, path: str) -> bool: ...

    def names(self, folder: str) -> list[str]:
        """The files and folders directly in a folder, which need not exist."""

    def walk(self, folder: str = "") -> Iterator[File]: ...

    def remove(self, path: str) -> str | None:
        """Gives the reason if the file is still there."""


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def __str__(self) -> str:
        return str(self.root)

    def read(self, path: str, use: bool) -> bytes:
        with open(f"{self.root}/{path}", "rb", buffering=0) as file:
            if use:
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
            return file.readall()

    def stream(self, path: str) -> tuple[int, Iterator[bytes]]:
        def pieces() -> Iterator[bytes]:
            with file:
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
                while piece := file.read(min(size + 1, _PIECE)):
                    yield piece

        file = open(f"{self.root}/{path}", "rb")  # noqa: SIM115
        size = os.fstat(file.fileno()).st_size
        return size, pieces()

    def write(self, path: str, data: bytes) -> None:
        try:
            write_atomically(self.root / path, data)
        except FileNotFoundError:
            # Another process removed the folder when it became empty.
            write_atomically(self.root / path, data)

    def exists(self, path: str) -> bool:
        return os.path.exists(f"{self.root}/{path}")

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(n for n in os.listdir(f"{self.root}/{folder}") if not n.startswith("."))
        except OSError:
            return []

    def walk(self, folder: str = "") -> Iterator[File]:
        for parent, _, names in os.walk(self.root / folder):
            for name in names:
                path = f"{parent}/{name}"
                with contextlib.suppress(OSError):
                    info = os.stat(path)
                    yield File(info.st_mtime, info.st_size, path.removeprefix(f"{self.root}/"))

    def remove(self, path: str) -> str | None:
        try:
            (self.root / path).unlink(missing_ok=True)
        except OSError as error:
            return f"{self.root / path} cannot be removed: {error.strerror}"
        with contextlib.suppress(OSError):
            (self.root / path).parent.rmdir()
        return None
