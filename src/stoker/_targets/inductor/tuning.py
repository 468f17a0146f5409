"""Choosing between stoker's matrix product and the BLAS's by timing both on this worker."""

import contextlib
import ctypes
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec
import torch

from stoker._kernels.formats.table import Layout
from stoker._paths import write_atomically
from stoker._protocol.platform import host_platforms
from stoker._targets import shared
from stoker._targets.inductor import toolchain

# Past these sizes the ranking stays as it is, and only the time to measure grows.
_MOST_ROWS, _MOST_COLUMNS = 256, 4096
_Rows = Annotated[int, msgspec.Meta(ge=1, le=_MOST_ROWS)]
_Columns = Annotated[int, msgspec.Meta(ge=1, le=_MOST_COLUMNS)]
_ROUNDS = 5
# A near tie goes to stoker's kernel, which fuses what follows and scales better over threads.
_MARGIN = 0.9
# With a packed weight and a fused epilogue, stoker makes up for any smaller lead.
_FAR_AHEAD = 0.6


def blas_is_faster(platform: str, m: int, n: int, depth: int, layout: Layout) -> bool:
    sizes = min(n, _MOST_COLUMNS), min(depth, _MOST_COLUMNS)
    return _ratio(platform, _rows(m), *sizes, layout, False) < _MARGIN


def torch_has_matrix_unit(platform: str, m: int) -> bool:
    """Whether torch multiplies bfloat16 far faster than stoker does, as it does with AMX."""
    return _ratio(platform, _rows(m), 512, 512, Layout.BY_OUTPUT, True) < _FAR_AHEAD


def _rows(m: int) -> int:
    return min(1 << max(m - 1, 0).bit_length(), _MOST_ROWS)


@functools.cache
def _ratio(platform: str, m: int, n: int, depth: int, layout: Layout, narrow: bool) -> float:
    """Each shape is measured once on a machine. Code for another CPU level is not measured."""
    if platform != host_platforms()[0]:
        return 1
    path = _timing(m, n, depth, layout, narrow)
    with contextlib.suppress(OSError, ValueError):
        return float(path.read_text())
    _measure(m, n, depth, layout, narrow)
    return float(path.read_text())


@shared.trusted
def _measure(m: _Rows, n: _Columns, depth: _Columns, layout: Layout, narrow: bool) -> None:
    if layout not in (Layout.BY_OUTPUT, Layout.BY_INPUT):
        raise ValueError("the kernel would read past the end of a weight that is not packed")
    platform, path = host_platforms()[0], _timing(m, n, depth, layout, narrow)
    dtype = torch.bfloat16 if narrow else torch.float32
    x, out = torch.full((m, depth), 0.5), torch.empty(m, n)
    weight = torch.full((depth, n), 0.5, dtype=dtype)
    if layout == Layout.BY_OUTPUT:
        weight = weight.view(n, depth).t()
    own = ctypes.CDLL(str(toolchain.timed_library(platform, narrow))).stoker_multiply
    words = (m, n, depth, x.data_ptr(), weight.data_ptr(), layout, narrow, out.data_ptr())
    arguments = [ctypes.c_int64(word) for word in words]
    theirs = functools.partial(torch.mm, x.to(dtype), weight, out=out.to(dtype))
    blas, ours = _best_times(theirs, lambda: own(*arguments))
    print(f"{path.name}: the BLAS takes {blas / ours:.2f} of stoker's time")
    write_atomically(path, str(blas / ours).encode())


def _timing(m: int, n: int, depth: int, layout: Layout, narrow: bool) -> Path:
    name = f"{m}x{n}x{depth}-{layout.name}-{'bfloat16' if narrow else 'float32'}"
    return toolchain.kit(host_platforms()[0]) / "timings" / name


def _best_times(*contenders: Callable[[], object]) -> list[float]:
    best = [math.inf] * len(contenders)
    for _ in range(_ROUNDS):
        for place, run in enumerate(contenders):
            # CPU time, since other jobs share the machine.
            began = time.thread_time_ns()
            run()
            best[place] = min(best[place], max(time.thread_time_ns() - began, 1))
    return best
