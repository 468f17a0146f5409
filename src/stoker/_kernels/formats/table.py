"""One row for each format of table.h. The prepare graph packs and rounds weights, in the client."""

from collections.abc import Callable
from typing import NamedTuple

from stoker._graph.model import Enum
from stoker._kernels.draft import Draft, Value

GROUP = 32


class Format(NamedTuple):
    # Each tap's terms are padded to a multiple of this.
    group: int
    # Takes [panels, width, depth].
    pack: Callable[[Draft, Value], Value]


def packed(draft: Draft, rows: Value, taps: int, panel: int, name: str) -> Value:
    """`rows` is [..., n, taps * channels]."""
    (*outer, n, depth), (group, pack) = rows.example.shape, FORMATS[name]
    spare = -(depth // taps) % group
    if spare or n % panel:
        by_taps = draft.reshaped(rows, *outer, n, taps, depth // taps)
        rows = draft.call("constant_pad_nd", by_taps, (0, spare, 0, 0, 0, -n % panel))
    return pack(draft, draft.reshaped(rows, -1, panel, depth + taps * spare))


def _interleaved(draft: Draft, panels: Value, run: int) -> Value:
    """[panels, width, depth] as [panels, depth / run, width, run]."""
    runs = draft.call("view", panels, (*panels.example.shape[:2], -1, run))
    return draft.dense(draft.call("transpose.int", runs, 1, 2))


def _float32(draft: Draft, panels: Value) -> Value:
    return draft.dense(draft.call("transpose.int", draft.cast(panels, "float32"), 1, 2))


def _bfloat16(draft: Draft, panels: Value) -> Value:
    return _interleaved(draft, draft.cast(panels, "bfloat16"), 2)


def _int8(draft: Draft, panels: Value) -> Value:
    """Each group is whole multiples of its own step. One that is not finite has such a step."""
    count, width, depth = panels.example.shape
    groups = draft.call("view", draft.cast(panels, "float32"), (count, width, -1, GROUP))
    most = draft.call("amax", draft.call("abs", groups), (-1,), True)
    step = draft.call("clamp_min", draft.call("div.Tensor", most, 127), 1e-36)
    steps = draft.cast(step, "bfloat16")
    whole = draft.call("round", draft.call("div.Tensor", groups, draft.cast(steps, "float32")))
    raised = draft.call("clamp", draft.call("add.Tensor", whole, 128), 0, 255)
    terms = draft.call("view", draft.dense(draft.cast(raised, "uint8")), (count, width, depth))
    blocks = (count, depth // GROUP, -1)
    halves = draft.call("view", draft.dense(steps), (count, 2, width // 2, -1))
    pairs = draft.call("view", draft.dense(draft.call("permute", halves, (0, 3, 2, 1))), blocks)
    quads = draft.call("view", _interleaved(draft, terms, 4), blocks)
    return draft.call("cat", (draft.call("view.dtype", pairs, Enum("uint8")), quads), -1)


FORMATS = {
    "float32": Format(1, _float32),
    "bfloat16": Format(GROUP, _bfloat16),
    "int8": Format(GROUP, _int8),
}
