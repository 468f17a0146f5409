"""Keeps OpenMP usable in a forked child."""

import ctypes
import functools
import os

_SOFT = 1


@functools.cache
def install() -> None:
    """A child inherits GNU OpenMP's record of a thread pool but not the threads, and hangs in its
    first parallel kernel. So the forking thread ends its pool first; both sides start a new one."""
    try:
        pause = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all
    except (OSError, AttributeError):
        # LLVM's and Intel's runtimes handle a fork by themselves.
        return
    os.register_at_fork(before=lambda: pause(_SOFT))
