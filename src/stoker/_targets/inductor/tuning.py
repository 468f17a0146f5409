"""Choosing between stoker's matrix product and the BLAS's by timing both on this worker."""

import contextlib
import ctypes
import functools
import math
import time
from collections.abc import Callable

import torch

from stoker._paths import write_atomically
from stoker._protocol.platform import host_platforms
from stoker._targets.inductor import toolchain
from stoker._targets.inductor.kernels import Layout

# Past these sizes the ranking stays as it is, and only the time to measure grows.
_MOST_ROWS, _MOST_COLUMNS = 256, 4096
_ROUNDS = 5
# A near tie goes to stoker's kernel, which fuses what follows and scales better over threads.
_MARGIN = 0.9


def blas_is_faster(platform: str, m: int, n: int, depth: int, layout: Layout) -> bool:
    """Each shape is measured once on a machine. Code for another CPU level is not measured."""
    if platform != host_platforms()[0]:
        return False
    rows = min(1 << max(m - 1, 0).bit_length(), _MOST_ROWS)
    return _verdict(platform, rows, min(n, _MOST_COLUMNS), min(depth, _MOST_COLUMNS), layout)


@functools.cache
def _verdict(platform: str, m: int, n: int, depth: int, layout: Layout) -> bool:
    path = toolchain.kit(platform) / "timings" / f"{m}x{n}x{depth}-{layout.name}"
    with contextlib.suppress(OSError, ValueError):
        return float(path.read_text()) < _MARGIN
    x, out = torch.full((m, depth), 0.5), torch.empty(m, n)
    weight = torch.full((depth, n), 0.5)
    if layout == Layout.BY_OUTPUT:
        weight = weight.view(n, depth).t()
    own = ctypes.CDLL(str(toolchain.timed_library(platform))).stoker_multiply
    words = (m, n, depth, x.data_ptr(), weight.data_ptr(), layout, out.data_ptr())
    arguments = [ctypes.c_int64(word) for word in words]
    blas, ours = _best_times(lambda: torch.mm(x, weight, out=out), lambda: own(*arguments))
    print(f"{path.name}: the BLAS takes {blas / ours:.2f} of stoker's time")
    write_atomically(path, str(blas / ours).encode())
    return blas / ours < _MARGIN


def _best_times(*contenders: Callable[[], object]) -> list[float]:
    best = [math.inf] * len(contenders)
    for _ in range(_ROUNDS):
        for place, run in enumerate(contenders):
            # CPU time, since other jobs share the machine.
            began = time.thread_time_ns()
            run()
            best[place] = min(best[place], max(time.thread_time_ns() - began, 1))
    return best
