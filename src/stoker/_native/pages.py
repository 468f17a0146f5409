"""Memory for prepared weights, apart from the heap.

On the heap they would lie between the temporaries that they are made from, which could then never
be given back. Here they also get huge pages, in which a decode step reads them a tenth faster.
"""

import contextlib
import ctypes
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from stoker._native.overlap import span

# A smaller tensor would waste much of its last page.
_LEAST_BYTES = 16 * mmap.PAGESIZE


class Arena:
    """Room for tensors of these layouts, which is mapped once the first of them comes."""

    def __init__(self, layouts: Sequence[Any]) -> None:
        self._size, self._used = sum(_pages(_meta(layout)) for layout in layouts), 0
        self._memory: mmap.mmap | None = None

    def empty(self, layout: Any) -> torch.Tensor:
        if not (size := _pages(_meta(layout))):
            return _meta(layout, "cpu")
        if self._memory is None:
            self._memory = mmap.mmap(-1, self._size, mmap.MAP_PRIVATE)
            # A kernel may be built without them.
            with contextlib.suppress(OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        start, self._used = self._used, self._used + size
        part = memoryview(self._memory)[start : start + size]
        # Each tensor's pages go with it, though the others keep the mapping.
        weakref.finalize(part, self._memory.madvise, mmap.MADV_DONTNEED, start, size).atexit = False
        flat = torch.frombuffer(part, dtype=getattr(torch, layout.dtype))
        return flat.as_strided(layout.sizes, layout.strides)


def give_back() -> None:
    """Return the heap's free pages to the system. Only glibc keeps so many, and has the call."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def _meta(layout: Any, device: str = "meta") -> torch.Tensor:
    dtype = getattr(torch, layout.dtype)
    return torch.empty_strided(layout.sizes, layout.strides, dtype=dtype, device=device)


def _pages(tensor: torch.Tensor) -> int:
    size = span(tensor) * tensor.itemsize
    return size + -size % mmap.PAGESIZE if size >= _LEAST_BYTES else 0
