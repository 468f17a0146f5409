"""What the check of a variant found, kept in `STOKER_HOME/checks` for later processes."""

import contextlib
import functools
import re
from pathlib import Path

import msgspec
import torch

from stoker._errors import FormatError
from stoker._graph import codec
from stoker._graph.model import Graph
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


def read(home: Path, variant: Variant, graph: Graph) -> Verdict | None:
    try:
        return messages.from_json(Folder(home).read(_path(variant, graph), use=True), Verdict)
    except (OSError, FormatError):
        return None


def write(home: Path, variant: Variant, graph: Graph, verdict: Verdict) -> None:
    # Without a verdict, the next process checks again.
    with contextlib.suppress(OSError):
        Folder(home).write(_path(variant, graph), messages.to_json(verdict))


def this_host() -> str:
    return f"{_processor()[0]}, {torch.get_num_threads()} threads"


@functools.cache
def _processor() -> tuple[str, list[str]]:
    """Its name, and the instructions by which the kernels for fewer bits are picked."""
    text = Path("/proc/cpuinfo").read_text()
    names = re.findall(r"(?:model name|CPU part)\s*: (.*)", text)
    return "".join(names[:1]), sorted(set(re.findall(r"\bavx\w*_(?:vnni|bf16)\b", text)))


def name(variant: Variant, graph: Graph) -> str:
    has_fewer_bits = "precision" in variant.blobs or b"bfloat16" in codec.pack(graph)
    kernels = _processor()[1] if has_fewer_bits else []
    return key.digest(messages.to_json((variant.parts.key, variant.blobs, kernels)))


def _path(variant: Variant, graph: Graph) -> str:
    return f"checks/{name(variant, graph)}"
