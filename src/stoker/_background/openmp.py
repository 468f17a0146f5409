"""What stoker has to know of the thread pools under torch: OpenMP's and MKL's."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator

import torch

_SOFT = 1


@functools.cache
def settle() -> None:
    """Called before stoker first runs a graph or forks."""
    # If two threads make a process's first call of `tanh` or its like, MKL can give one of them a
    # kernel of low accuracy (pytorch/pytorch#188792). One earlier call on one thread prevents it.
    torch.ones(1, dtype=torch.float32, device="cpu").sqrt()
    # A child inherits GNU OpenMP's record of a thread pool but not the threads, and hangs in its
    # first parallel kernel. So the forking thread ends its pool first; both sides start a new one.
    os.register_at_fork(before=end_pool)


def end_pool() -> None:
    if pause := _function("libgomp.so.1", "omp_pause_resource_all"):
        pause(_SOFT)


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    """Keeps this thread's kernels on this thread. `torch.set_num_threads` would reach others."""
    count = torch.get_num_threads()
    openmp = _function("libgomp.so.1", "omp_set_num_threads") or int
    mkl = _function("libtorch_cpu.so", "MKL_Set_Num_Threads_Local") or int
    openmp(1)
    before = mkl(1)
    try:
        yield
    finally:
        openmp(count)
        mkl(before)


def _function(library: str, name: str) -> Callable[[int], int] | None:
    """None where torch was built with another library."""
    try:
        return ctypes.CDLL(library, os.RTLD_NOLOAD)[name]
    except (OSError, AttributeError):
        return None
