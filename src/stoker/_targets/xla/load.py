"""The client's half, which needs jaxlib but not JAX, and unpickles nothing."""

import functools
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from stoker._targets.mlir.plan import Executable

# Or each client prints its devices. JAX sets the same.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")

from jaxlib import _jax, xla_client

__all__ = ["client", "executable", "xla_client"]
_THREADS = "PJRT_NPROC"
_creating = threading.Lock()


def client(threads: int) -> tuple[Any, Any]:
    """A client with this many threads, or XLA's own choice for 0, and its list of one device."""
    with _creating:
        return _client(os.getpid(), threads)


@functools.cache
def _client(process: int, threads: int) -> tuple[Any, Any]:
    """One for each process, since a forked child has none of its parent's threads."""
    sets = threads and _THREADS not in os.environ
    try:
        if sets:
            os.environ[_THREADS] = str(threads)
        made = xla_client.make_cpu_client(asynchronous=False)
    finally:
        if sets:
            del os.environ[_THREADS]
    return made, xla_client.DeviceList((made.devices()[0],))


def executable(blobs: Mapping[str, bytes], threads: int) -> Executable:
    @functools.cache
    def loaded(process: int, threads: int) -> tuple[Any, Any]:
        made, devices = client(threads)
        return made.deserialize_executable(blobs["executable"], devices, None), devices[0]

    def run(sizes: Sequence[int], tensors: Sequence[Any], threads: int) -> list[Any]:
        program, device = loaded(os.getpid(), threads)
        for each in tensors:
            if device not in each.imported:
                # Never a copy, so that later writes to the tensor show in the buffer.
                capsule = each.__dlpack__()
                each.imported[device] = _jax.dlpack_managed_tensor_to_buffer(
                    capsule, device, None, False
                )
        given = [each.imported[device] for each in tensors]
        return [_jax.buffer_to_dlpack_managed_tensor(result) for result in program.execute(given)]

    loaded(os.getpid(), threads)
    return run
