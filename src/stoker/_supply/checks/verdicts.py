"""What the check of a variant found, kept in `STOKER_HOME/checks` for later processes."""

import contextlib
import functools
import re
from pathlib import Path

import msgspec
import torch

from stoker._errors import FormatError
from stoker._protocol import key, messages
from stoker._protocol.messages import Variant
from stoker._store.files import Folder


class Slower(msgspec.Struct, frozen=True):
    # A home can be copied to another machine, where the same code may be the faster.
    host: str
    symbols: tuple[int, ...]
    ratio: float


class Verdict(msgspec.Struct, frozen=True):
    difference: str | None = None
    slower: Slower | None = None
    # For code that rounds to fewer bits, with the weights and inputs that it was checked on.
    error: float | None = None


def read(home: Path, variant: Variant) -> Verdict | None:
    try:
        return messages.from_json(Folder(home).read(_path(variant), use=True), Verdict)
    except (OSError, FormatError):
        return None


def write(home: Path, variant: Variant, verdict: Verdict) -> None:
    # Without a verdict, the next process checks again.
    with contextlib.suppress(OSError):
        Folder(home).write(_path(variant), messages.to_json(verdict))


def this_host() -> str:
    return f"{_processor()}, {torch.get_num_threads()} threads"


@functools.cache
def _processor() -> str:
    names = re.findall(r"(?:model name|CPU part)\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return "".join(names[:1])


def _path(variant: Variant) -> str:
    return f"checks/{key.digest(messages.to_json((variant.parts.key, variant.blobs)))}"
