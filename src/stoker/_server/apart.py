"""Keeps the cost of large graphs out of the process that answers HTTP.

A few kilobytes of zstd can stand for millions of values, and decoding makes them all before any
can be counted. So only a small input is read here, and any other in a child that has limits.
"""

import asyncio
import signal
import subprocess
import sys

from stoker._errors import TooLargeError, UnreachableError, describe
from stoker._server import inspection

# In bytes, decompressed.
SMALL = 64 << 10
_children = asyncio.Semaphore(2)


async def run(task: str, data: bytes) -> bytes:
    """One of `inspection.TASKS`, in a child."""
    command = [sys.executable, "-P", "-m", inspection.__name__, task]
    async with _children:
        try:
            done = await asyncio.to_thread(subprocess.run, command, input=data, capture_output=True)
        except OSError as error:
            raise UnreachableError(f"the graph cannot be read now: {describe(error)}") from None
    if done.returncode in inspection.REFUSALS:
        raise inspection.REFUSALS[done.returncode](done.stdout.decode())
    if done.returncode == -signal.SIGXCPU:
        raise TooLargeError(f"the request takes more than {inspection.MAX_SECONDS} s to read")
    # msgspec does not survive every allocation that fails.
    if done.returncode == -signal.SIGSEGV:
        raise TooLargeError(inspection.NO_MEMORY)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise UnreachableError(f"the process that reads graphs failed: {said or done.returncode}")
    return done.stdout
