"""Weights that are mapped from a checkpoint, and so need take no memory once they are prepared.

Linux says which pages of a private mapping have been written to. A weight without such a page holds
what its file holds. It is then known by its place in the file, and is read through a mapping of
stoker's own, whose pages go with it. The user's mapping is never changed, only paged out.
"""

import bisect
import contextlib
import ctypes
import mmap
import os
import re
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch

from stoker._native import overlap
from stoker._targets.inductor.libraries import Helpers
from stoker._torch import tensors

# A smaller weight is quicker to read than to ask about.
_LEAST_BYTES = 1 << 18
_MADV_PAGEOUT = 21
# The top three bits of a page's entry in pagemap. A page that is still the file's adds 1.
_SWAPPED, _PRESENT = 2, 4
_MAPPING = re.compile(rb"(\w+)-(\w+) r..p (\w+) (\S+ \d+) +(/.*)")


class _File:
    """It stays open, since its name may come to stand for another."""

    def __init__(self, path: bytes) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self.descriptor)


class _Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    file: _File


class _Stretch(NamedTuple):
    address: int
    size: int
    offset: int
    file: _File
    # Of each page.
    states: Any


_files: "weakref.WeakValueDictionary[bytes, _File]" = weakref.WeakValueDictionary()
# By storage: its address, and the mapping that this lies in.
_known: "weakref.WeakKeyDictionary[Any, tuple[int, _Mapping | None]]" = weakref.WeakKeyDictionary()


def signature(weight: torch.Tensor) -> int | None:
    """A negative number that changes with the weight's bytes, if those are its file's."""
    if (found := _unwritten(weight)) is None:
        return None
    facts = os.fstat(found.file.descriptor)
    return ~abs(hash((facts.st_dev, facts.st_ino, facts.st_mtime_ns, found.offset, found.size)))


def alias(weight: torch.Tensor) -> torch.Tensor | None:
    """The same values in a new mapping, which no write to the weight can reach."""
    if (found := _unwritten(weight)) is None:
        return None
    skipped = found.offset % mmap.PAGESIZE
    size, offset = skipped + found.size, found.offset - skipped
    memory = mmap.mmap(found.file.descriptor, size, mmap.MAP_PRIVATE, offset=offset)
    flat = torch.frombuffer(memory, dtype=weight.dtype, offset=skipped)
    return flat.as_strided(weight.shape, weight.stride())


def absent_bytes(weights: Iterable[torch.Tensor]) -> int:
    """How much the process would grow by reading them."""
    found = filter(None, map(_unwritten, weights))
    return sum(int((each.states < _PRESENT).sum()) for each in found) * mmap.PAGESIZE


def let_go(weights: Iterable[torch.Tensor]) -> None:
    """Unlike MADV_DONTNEED, this advice loses no write that another thread makes meanwhile."""
    advise = ctypes.CDLL(None).madvise
    for weight in weights:
        if (found := _unwritten(weight)) and found.states.any():
            start = found.address - found.address % mmap.PAGESIZE
            size = len(found.states) * mmap.PAGESIZE
            advise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)


def _unwritten(weight: torch.Tensor) -> _Stretch | None:
    if not overlap.is_plain(weight) or not tensors.is_exposed(weight):
        return None
    storage, size = weight.untyped_storage(), overlap.span(weight) * weight.itemsize
    if size < _LEAST_BYTES or not weight.is_cpu or weight.is_neg() or weight.is_conj():
        return None
    # `data_ptr` would count as a write.
    address = int.from_bytes(Helpers.marks([weight])[8:16], sys.byteorder)
    base = address - int(weight.storage_offset()) * weight.itemsize
    try:
        if (known := _known.get(storage)) is None or known[0] != base:
            known = _known[storage] = base, _mapping_at(base)
        if (mapping := known[1]) is None or address + size > mapping.end:
            return None
        states = _states(address, size)
    except (OSError, ValueError):
        return None
    offset = mapping.offset + address - mapping.start
    is_written = any(state in states for state in (_PRESENT, _SWAPPED))
    return None if is_written else _Stretch(address, size, offset, mapping.file, states)


def _states(address: int, size: int) -> Any:
    first, end = address // mmap.PAGESIZE, -(-(address + size) // mmap.PAGESIZE)
    with open("/proc/self/pagemap", "rb", buffering=0) as pages:
        entries = os.pread(pages.fileno(), 8 * (end - first), 8 * first)
    return numpy.frombuffer(entries, numpy.uint64).reshape(end - first) >> 61


def _mapping_at(address: int) -> _Mapping | None:
    with contextlib.suppress(OSError, ValueError):
        start, end, offset, inode, path = _line_for(address)
        file = _files.get(inode) or _files.setdefault(inode, _opened(path, inode))
        return _Mapping(start, end, offset, file)
    return None


def _line_for(address: int) -> tuple[int, int, int, bytes, bytes]:
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    after = bisect.bisect(lines, address, key=lambda line: int(line.partition(b"-")[0], 16))
    found = _MAPPING.fullmatch(lines[after - 1])
    if found is None or address >= int(found[2], 16):
        raise ValueError("it is not privately mapped from a file")
    return int(found[1], 16), int(found[2], 16), int(found[3], 16), found[4], found[5]


def _opened(path: bytes, inode: bytes) -> _File:
    """A page of it is tried first: `stat` has other numbers than the list of mappings on some file
    systems, and a sandbox's kernel may not show writes."""
    file = _File(path)
    with mmap.mmap(file.descriptor, 1, mmap.MAP_PRIVATE) as page:
        page[0] = 0
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        if _line_for(address)[3] != inode or _states(address, 1)[0] != _PRESENT:
            raise ValueError("it is another file, or writes to it do not show")
    return file
