"""Passes that rearrange weights for the kernels. They pay only where `freeze` then hoists them."""

from collections.abc import Hashable

import torch

from stoker._kernels.draft import Draft, Value
from stoker._kernels.formats.table import FORMATS, Layout, packed
from stoker._kernels.ops.convolve import CONVOLVE, axes
from stoker._kernels.ops.declare import DTYPES
from stoker._kernels.ops.linear import EXPERTS, LINEAR
from stoker._kernels.ops.recurrent import RECUR, RNN
from stoker._kernels.passes import rounding
from stoker._kernels.passes.products import LEAST_WEIGHTS
from stoker._protocol.options import PRECISIONS

# Below these, Winograd's transforms cost more than they save.
_LEAST_CHANNELS, _LEAST_PIXELS = 32, 36


def merge_projections(draft: Draft) -> None:
    """Linear layers of one input, as attention's three are, become one."""
    escaping = draft.escaping()
    families: dict[Hashable, list[Value]] = {}
    for call in draft.calls:
        if call.op == LINEAR and not call.storages() & escaping and _is_ready(call):
            depth, dtype = call.kwargs["depth"], call.args[1].example.dtype
            kind = (_source(call.args[0]), depth, dtype, "shift" in call.kwargs)
            families.setdefault(kind, []).append(call)
    family_of = {call: family for family in families.values() for call in family if family[1:]}
    merged: dict[Value, Value] = {}

    def rule(call: Value) -> Value | None:
        if call not in family_of:
            return None
        family = family_of[call]
        widths = [member.kwargs["n"] for member in family]
        if call is family[0]:
            weight = draft.call("cat", tuple(_by_output(draft, member) for member in family))
            facts = call.kwargs | {"n": sum(widths)}
            if "shift" in facts:
                facts["shift"] = draft.call("cat", tuple(m.kwargs["shift"] for m in family))
            example = call.example.new_empty(len(call.example), sum(widths))
            operands = call.args[0], draft.call("t", weight)
            merged[call] = draft.call_as(example, LINEAR, *operands, **facts)
        start = sum(widths[: family.index(call)])
        return draft.call("slice.Tensor", merged[family[0]], 1, start, start + call.kwargs["n"])

    draft.rewrite(rule)


def _source(x: Value) -> Value:
    """Each layer makes its own 2-D view of the shared input. Their depths tell them apart."""
    if x.op == "aten._to_copy.default" and x.args[0].example.dtype == torch.bfloat16:
        x = x.args[0]
    return x.args[0] if x.op == "aten.view.default" else x


def _is_ready(call: Value) -> bool:
    """Whether its weight and bias are inputs, and so exist wherever the merged call goes."""
    weight, shift = call.args[1], call.kwargs.get("shift")
    stored = weight.args[0] if weight.op == "aten.t.default" else weight
    return weight.fixed and not stored.op and not (shift and shift.op)


def _by_output(draft: Draft, call: Value) -> Value:
    weight: Value = call.args[1]
    return weight.args[0] if weight.op == "aten.t.default" else draft.call("t", weight)


def prepack(draft: Draft, panel: int, precision: str) -> str:
    """Each weight in the order in which its kernel reads it. Gives the precision that results."""
    reached, attended = {"full"}, rounding.attended(draft)

    def chosen(
        weight: Value, n: int, channels: int, allowed: str = precision, bits: int = 8
    ) -> str:
        found = rounding.format_for(weight, n, channels, allowed, bits)
        if found != rounding.exact_format(weight, channels):
            reached.add(FORMATS[found].precision)
        return found

    def recurrent(call: Value) -> Value | None:
        x, sizes, h, c, weights, *kind = call.args
        if not all(w.fixed and w.example.dtype in DTYPES for w in weights):
            return None
        formats = {w: chosen(w, *w.example.shape) for w in weights if w.example.dim() == 2}
        ready = tuple(
            packed(draft, w, 1, panel, formats[w]) if w in formats else w for w in weights
        )
        each = tuple(formats[w] for w in weights[: len(weights) // (1 + kind[-1])] if w in formats)
        return draft.call_as(call.example, RECUR, x, sizes, h, c, ready, *kind, each)

    def rule(call: Value) -> Value | None:
        if call.op == RNN:
            return recurrent(call)
        if call.op not in (LINEAR, EXPERTS, CONVOLVE) or not call.args[1].fixed:
            return None
        weight, layout, taps = call.args[1], Layout.PACKED, 1
        if call.op != CONVOLVE:
            allowed = precision if weight.example.numel() >= LEAST_WEIGHTS else "full"
            is_one = call.op == LINEAR
            rows = _by_output(draft, call) if is_one else draft.call("transpose.int", weight, 1, 2)
            n, depth = rows.example.shape[-2:]
            name = chosen(rows, n, depth, allowed, rounding.bits_for(n, depth, call in attended))
        else:
            groups, (n, channels, height, width) = call.kwargs["groups"], weight.example.shape
            name = chosen(weight, n // groups, channels)
            # A bfloat16 model's products are exact, and would not be with a transformed filter.
            if _suits_winograd(call, panel) and (weight.is_float32(4) or name == "int8"):
                points = _winograd(draft, _winograd(draft, draft.cast(weight, "float32")))
                by_groups = draft.reshaped(points, 16, groups, n // groups, channels)
                rows, layout = draft.call("transpose.int", by_groups, 0, 1), Layout.WINOGRAD
            else:
                taps, taps_first = height * width, draft.call("permute", weight, (0, 2, 3, 1))
                rows = draft.reshaped(taps_first, groups, n // groups, taps * channels)
        facts = call.kwargs | {"layout": int(layout), "format": name}
        if name == "int8" and rounding.has_no_sign(call.args[0]):
            facts["no_sign"] = True
        ready = packed(draft, rows, taps, panel, name)
        return draft.call_as(call.example, call.op, call.args[0], ready, *call.args[2:], **facts)

    draft.rewrite(rule)
    return max(reached, key=PRECISIONS.index)


def _suits_winograd(call: Value, panel: int) -> bool:
    n, channels = call.kwargs["n"], call.kwargs["channels"]
    return bool(
        all(axis[:3] == (3, 1, 1) for axis in axes(call.kwargs["window"]))
        and channels % (panel // 2) == 0
        and min(n // call.kwargs["groups"], channels) >= _LEAST_CHANNELS
        and call.example.numel() >= _LEAST_PIXELS * n
    )


def _winograd(draft: Draft, filters: Value) -> Value:
    """The three taps of dimension 3 as the four points of F(2, 3), in a new first dimension."""
    a, b, c = (draft.call("select.int", filters, 3, tap) for tap in range(3))
    ends = draft.call("add.Tensor", a, c)
    halves = [
        draft.call("mul.Tensor", draft.call(op, ends, b), 0.5)
        for op in ("add.Tensor", "sub.Tensor")
    ]
    return draft.call("stack", (a, *halves, c))
