"""The cache key: a digest of named parts, so that a miss can be explained."""

import hashlib
from collections.abc import Mapping

import msgspec

from stoker._graph import codec
from stoker._protocol import platform
from stoker._protocol.options import Value
from stoker._torch import versions

# Raise this when the same graph would give other native code.
# tests/protocol/test_codegen.py notices when that is due.
CODEGEN = 9
# IREE's code of these loads here, so such a bundle runs without torch, which could build it again.
LOADS_WITHOUT_TORCH = range(2, CODEGEN + 1)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Parts(msgspec.Struct, frozen=True):
    """Example sizes and the CPU level are left out: they choose among the variants of a key."""

    graph: str
    target: str
    options: dict[str, Value]
    torch: str
    system: str
    codegen: int
    # For a CUDA graph, the text of a `gpus.Gpu`.
    gpu: str = ""

    @property
    def key(self) -> str:
        fields = msgspec.structs.asdict(self)
        return digest(codec.pack({name: digest(codec.pack(part)) for name, part in fields.items()}))


def local_parts(graph: bytes, target: str, options: Mapping[str, Value], gpu: str = "") -> Parts:
    return Parts(
        digest(graph),
        target,
        dict(options),
        versions.build(),
        platform.system(),
        CODEGEN,
        gpu,
    )
