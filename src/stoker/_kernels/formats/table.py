"""One row for each format of table.h, in its order. The client packs weights with pack.cpp."""

import enum
import math
from typing import NamedTuple

import msgspec
import torch

from stoker._graph.model import Tensor
from stoker._kernels.draft import Draft, Value

GROUP = 32
PACK = "kernel:pack"


class Layout(enum.IntEnum):
    """As in product.h."""

    BY_OUTPUT = 0
    BY_INPUT = 1
    PACKED = 2
    WINOGRAD = 3
    MIRRORED = 4


class Format(NamedTuple):
    # Each tap's terms are padded to a multiple of this.
    group: int
    # Of one weight, with its share of a group's step.
    bits: float
    # The `precision` that allows it.
    precision: str


FORMATS = {
    "float32": Format(1, 32, "full"),
    "bfloat16": Format(GROUP, 16, "bfloat16"),
    "int8": Format(GROUP, 8.5, "int8"),
    "int6": Format(GROUP, 6.5, "int4"),
    "int5": Format(GROUP, 5.5, "int4"),
    "int4": Format(GROUP, 4.5, "int4"),
}


class Packing(msgspec.Struct, frozen=True):
    """How the next results of a prepare graph become one input of native code."""

    layout: Tensor
    parts: int = 1
    # Without one, the result is taken as it is.
    format: str | None = None
    taps: int = 1


def packed(draft: Draft, rows: Value, taps: int, panel: int, name: str) -> Value:
    """`rows` is [..., n, taps * channels]. The result must be hoisted."""
    parts = rows.args[0] if rows.op == "aten.cat.default" and len(rows.args) == 1 else ()
    if rows.example.dim() != 2 or not parts or not all(_fills(part, panel) for part in parts):
        parts = (rows,)
    *outer, n, depth = rows.example.shape
    sizes = math.prod(outer) * -(-n // panel), panel_bytes(depth, taps, panel, name)
    example = torch.empty(sizes, dtype=torch.uint8, device="meta")
    call = draft.call_as(example, PACK, *parts, format=name, taps=taps)
    call.fixed = True
    return call


def panel_bytes(depth: int, taps: int, panel: int, name: str) -> int:
    group, bits, _ = FORMATS[name]
    return int((depth + taps * (-(depth // taps) % group)) * panel * bits / 8)


def _fills(part: Value, panel: int) -> bool:
    return part.example.dim() == 2 and len(part.example) % panel == 0
