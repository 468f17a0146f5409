"""Having what jobs share made outside their sandboxes.

A job may be in an attacker's hands. All that it can do here is to name a function that is marked
`trusted`, with arguments of the annotated types.
"""

import contextlib
import functools
import io
import os
import signal
import typing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, ParamSpec

import msgspec

from stoker._errors import BuildError, describe
from stoker._graph import codec

_P = ParamSpec("_P")
_MAX_ORDER = 4096
_functions: dict[str, Callable[..., None]] = {}
# In a sandbox, the way to the job's maker.
maker: Connection | None = None


def trusted(function: Callable[_P, None]) -> Callable[_P, None]:
    """Marks a function that is safe with any arguments of its types, given by position."""
    _functions[function.__name__] = function

    @functools.wraps(function)
    def order(*args: _P.args, **kwargs: _P.kwargs) -> None:
        if maker is None:
            return function(*args, **kwargs)
        try:
            maker.send_bytes(codec.pack((function.__name__, args)))
            printed, failure = codec.unpack(maker.recv_bytes(), tuple[str, str | None], "answer")
        except (EOFError, OSError):
            # The maker was killed. A job that is killed is tried again.
            os.kill(os.getpid(), signal.SIGKILL)
        print(printed, end="")
        if failure is not None:
            raise BuildError(failure)

    return order


def serve(job: Connection) -> None:
    """Until the job has gone."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            order, failure = job.recv_bytes(_MAX_ORDER), None
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                try:
                    _carry_out(order)
                except Exception as error:
                    failure = describe(error)
            job.send_bytes(codec.pack((printed.getvalue(), failure)))


def _carry_out(order: bytes) -> None:
    name, given = codec.unpack(order, tuple[str, list[Any]], "order")
    kinds = typing.get_type_hints(_functions[name], include_extras=True)
    del kinds["return"]
    _functions[name](*map(msgspec.convert, given, kinds.values()))
