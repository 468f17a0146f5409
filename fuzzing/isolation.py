"""Running work in a forked child, which native code may kill."""

import multiprocessing
import traceback
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")
_PATIENCE = 600


class Died(Exception):
    """The child ended without a result."""


def in_child(work: Callable[[], T], threads: int = 2) -> T:
    """The parent must have run no parallel kernel, or the child hangs in its first."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def main() -> None:
        torch.set_num_threads(threads)
        try:
            sender.send((work(), None))
        except Exception:
            sender.send((None, traceback.format_exc()))

    child = context.Process(target=main)
    child.start()
    sender.close()
    try:
        if not receiver.poll(_PATIENCE):
            raise Died(f"no answer in {_PATIENCE} s")
        result, error = receiver.recv()
    except EOFError:
        child.join()
        raise Died(f"the process ended with status {child.exitcode}") from None
    finally:
        child.kill()
        child.join()
        receiver.close()
    if error:
        raise RuntimeError(error)
    return result
