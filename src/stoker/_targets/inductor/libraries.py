"""Loading shared libraries from memory."""

import _ctypes
import contextlib
import ctypes
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator

import torch

from stoker._protocol.key import digest

_loaded: "weakref.WeakValueDictionary[str, Runtime]" = weakref.WeakValueDictionary()
_CLOSE_ON_EXEC = 1
_files = itertools.count(1)


class Runtime:
    """A library with runtime.cpp in it, which is unloaded with the last graph that uses it."""

    def __init__(self, data: bytes) -> None:
        with memory_file(data) as path:
            library = ctypes.PyDLL(path)
        entry = library["stoker_entry"]
        entry.argtypes, entry.restype = (ctypes.py_object,), ctypes.py_object
        # Nothing else may keep this function, which cannot even be freed without the library.
        self.run = entry(torch.Tensor)
        self._handle = library._handle

    def address(self, function: str) -> int:
        return int(_ctypes.dlsym(self._handle, function))

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit a daemon thread may still be inside.
        if not exiting() and hasattr(self, "_handle"):
            del self.run
            _ctypes.dlclose(self._handle)


class Helpers:
    """What caches, frozen weights and guards call. The first copy serves every graph, and stays."""

    run_guards: Callable[..., bool] | None = None
    note_repeats: Callable[[torch.Tensor], None]
    drop_spares: Callable[[], None]
    marks: Callable[[list[torch.Tensor]], bytes]
    checksum: Callable[[torch.Tensor, int, int], int]

    @classmethod
    def load(cls, data: bytes) -> None:
        """Not for two threads at once."""
        if hasattr(cls, "checksum"):
            return
        with memory_file(data) as path:
            library = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL)
        marks, checksum = library["stoker_marks"], library["stoker_checksum"]
        marks.argtypes, marks.restype = (ctypes.py_object,), ctypes.py_object
        checksum.argtypes = (ctypes.py_object, ctypes.c_int64, ctypes.c_int64)
        checksum.restype = ctypes.c_uint64
        note = library["stoker_note_repeats"]
        note.argtypes, note.restype = (ctypes.py_object,), None
        guards = library["stoker_guards"]
        guards.restype = ctypes.py_object
        cls.run_guards, cls.drop_spares = guards(), library["stoker_drop_spares"]
        cls.note_repeats, cls.marks, cls.checksum = note, marks, checksum


def runtime(data: bytes) -> Runtime:
    name = digest(data)
    return _loaded.get(name) or _loaded.setdefault(name, Runtime(data))


@contextlib.contextmanager
def memory_file(data: bytes) -> Iterator[str]:
    """A path to these bytes that needs no disk. The dynamic loader would answer a path used twice
    with the old code, so each is spelled in a way of its own."""
    # Not os.memfd_create, which conda's Pythons are built without.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"stoker", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb") as file:
        file.write(data)
        file.flush()
        spelling = f"{next(_files):b}".replace("0", "/").replace("1", "./")
        yield f"/proc/self/fd/{spelling}{descriptor}"
