"""Calling pack.cpp, which a library has if its graph takes packed weights."""

import ctypes
import functools
import itertools
from collections.abc import Sequence

import torch

from stoker._fx import names
from stoker._kernels.formats.table import FORMATS, Layout
from stoker._targets.inductor import libraries

# A call of such a function lets go of the GIL.
_SIGNATURE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 10)


class Packer:
    def __init__(self, library: bytes) -> None:
        self._library = library

    @functools.cached_property
    def _runtime(self) -> libraries.Runtime:
        """The graph has loaded it by now, after the libraries that it needs."""
        return libraries.runtime(self._library)

    def __call__(
        self, parts: Sequence[torch.Tensor], name: str, taps: int, to: torch.Tensor
    ) -> None:
        """Each part is [..., n, depth], in float32 or bfloat16."""
        pack, address = _SIGNATURE(self._runtime.address("stoker_pack")), to.data_ptr()
        for part in parts:
            formats = [*map([*FORMATS].index, (names.enum_name(part.dtype), name))]
            for index in itertools.product(*map(range, part.shape[:-2])):
                rows = part[index].resolve_neg()
                rows = rows if 1 in rows.stride() else rows.contiguous()
                apart, step = rows.stride()
                layout = (apart, Layout.BY_OUTPUT) if step == 1 else (step, Layout.BY_INPUT)
                if (
                    size := pack(*rows.shape, taps, rows.data_ptr(), *layout, *formats, address)
                ) < 0:
                    raise MemoryError
                address += size
