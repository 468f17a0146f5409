"""Weights in each format of native/product.h. The prepare graph rounds them, in the client."""

from collections.abc import Callable

import torch

from stoker._graph.model import Enum
from stoker._targets.draft import Draft, Value

GROUP = 32
# Rounding an input pays only if it then meets this many outputs.
_LEAST_OUTPUTS = 32
_KEEP_SIGN = (
    *("view", "_unsafe_view", "permute", "transpose", "squeeze", "unsqueeze", "slice", "clone"),
    *("max_pool2d_with_indices", "_adaptive_avg_pool2d", "mean"),
)


def pads_little(channels: int) -> bool:
    """Whether the zeros that fill up the last group cost less than fewer bits gain."""
    return 3 * (-channels % GROUP) <= channels


def format_for(weight: Value, n: int, channels: int, precision: str) -> str:
    """The precision, of those allowed, in which a layer's weight is kept."""
    if precision != "full" and n >= _LEAST_OUTPUTS and pads_little(channels):
        return precision
    return (
        "bfloat16" if weight.example.dtype == torch.bfloat16 and pads_little(channels) else "full"
    )


def has_no_sign(x: Value) -> bool:
    """Whether nothing in it can be negative, as after a ReLU."""
    while (name := x.op.rpartition(".")[0].removeprefix("aten.")) in _KEEP_SIGN or (
        x.op == "operator.getitem" and x.args[0].op == "aten.max_pool2d_with_indices.default"
    ):
        x = x.args[0]
    least = x.args[1] if name == "hardtanh" and x.args[1:] else -1
    return name == "relu" or "relu" in x.kwargs or (type(least) in (int, float) and least >= 0)


def packed(draft: Draft, rows: Value, taps: int, panel: int, precision: str) -> Value:
    """`rows` is [..., n, taps * channels]."""
    *points, n, depth = rows.example.shape
    spare = 0 if precision == "full" else -(depth // taps) % GROUP
    if spare or n % panel:
        by_taps = draft.call("view", dense(draft, rows), (*points, n, taps, depth // taps))
        rows = draft.call("constant_pad_nd", by_taps, (0, spare, 0, 0, 0, -n % panel))
    return _FORMATS[precision](draft, draft.call("view", rows, (-1, panel, depth + taps * spare)))


def dense(draft: Draft, value: Value) -> Value:
    return draft.call("clone", value, memory_format=Enum("contiguous_format"))


def cast(draft: Draft, value: Value, dtype: str) -> Value:
    if value.example.dtype == getattr(torch, dtype):
        return value
    return draft.call("_to_copy", value, dtype=Enum(dtype))


def _interleaved(draft: Draft, panels: Value, run: int) -> Value:
    """[panels, width, depth] as [panels, depth / run, width, run]."""
    runs = draft.call("view", panels, (*panels.example.shape[:2], -1, run))
    return dense(draft, draft.call("transpose.int", runs, 1, 2))


def _float32(draft: Draft, panels: Value) -> Value:
    return dense(draft, draft.call("transpose.int", cast(draft, panels, "float32"), 1, 2))


def _bfloat16(draft: Draft, panels: Value) -> Value:
    return _interleaved(draft, cast(draft, panels, "bfloat16"), 2)


def _int8(draft: Draft, panels: Value) -> Value:
    """Each group is whole multiples of its own step. One that is not finite has such a step."""
    count, width, depth = panels.example.shape
    groups = draft.call("view", cast(draft, panels, "float32"), (count, width, -1, GROUP))
    most = draft.call("amax", draft.call("abs", groups), (-1,), True)
    step = draft.call("clamp_min", draft.call("div.Tensor", most, 127), 1e-36)
    steps = cast(draft, step, "bfloat16")
    whole = draft.call("round", draft.call("div.Tensor", groups, cast(draft, steps, "float32")))
    raised = draft.call("clamp", draft.call("add.Tensor", whole, 128), 0, 255)
    terms = draft.call("view", dense(draft, cast(draft, raised, "uint8")), (count, width, depth))
    blocks = (count, depth // GROUP, -1)
    halves = draft.call("view", dense(draft, steps), (count, 2, width // 2, -1))
    pairs = draft.call("view", dense(draft, draft.call("permute", halves, (0, 3, 2, 1))), blocks)
    quads = draft.call("view", _interleaved(draft, terms, 4), blocks)
    return draft.call("cat", (draft.call("view.dtype", pairs, Enum("uint8")), quads), -1)


_FORMATS: dict[str, Callable[[Draft, Value], Value]] = {
    "full": _float32,
    "bfloat16": _bfloat16,
    "int8": _int8,
}
