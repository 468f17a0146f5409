"""Passes that rearrange weights for the kernels. They pay only where `freeze` then hoists them."""

from collections.abc import Hashable

import torch

from stoker._targets.draft import Draft, Value
from stoker._targets.inductor import kernels
from stoker._targets.inductor.kernels import Layout
from stoker._targets.inductor.passes import rounding

# Below these, Winograd's transforms cost more than they save.
_LEAST_CHANNELS, _LEAST_PIXELS = 32, 36


def merge_projections(draft: Draft) -> None:
    """Linear layers of one input, as attention's three are, become one."""
    escaping = draft.escaping()
    families: dict[Hashable, list[Value]] = {}
    for call in draft.calls:
        plain = call.op == kernels.LINEAR and not call.kwargs.keys() & {"scale", "relu"}
        if plain and not call.storages() & escaping and _is_ready(call):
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
            facts = call.kwargs | {"layout": int(Layout.BY_OUTPUT), "n": sum(widths)}
            if "shift" in facts:
                facts["shift"] = draft.call("cat", tuple(m.kwargs["shift"] for m in family))
            example = call.example.new_empty(len(call.example), sum(widths))
            merged[call] = draft.call_as(example, kernels.LINEAR, call.args[0], weight, **facts)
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
    shift = call.kwargs.get("shift")
    return not _stored(call.args[1])[0].op and not (shift and shift.op)


def _stored(weight: Value) -> tuple[Value, bool]:
    """What the weight is a transpose of, and whether it is turned an odd number of times."""
    turned = False
    while weight.op == "aten.t.default":
        weight, turned = weight.args[0], not turned
    return weight, turned


def _by_output(draft: Draft, call: Value) -> Value:
    weight, turned = _stored(call.args[1])
    as_it_is = turned == (call.kwargs["layout"] == Layout.BY_INPUT)
    return weight if as_it_is else draft.call("t", weight)


def prepack(draft: Draft, panel: int, precision: str) -> str:
    """Each weight in the order in which its kernel reads it. Gives the precision that results."""
    reached = "full"

    def chosen(weight: Value, n: int, channels: int) -> str:
        nonlocal reached
        found = rounding.format_for(weight, n, channels, precision)
        if found != rounding.format_for(weight, n, channels, "full"):
            reached = found
        return found

    def matrix(weight: Value) -> Value:
        return rounding.packed(draft, weight, 1, panel, chosen(weight, *weight.example.shape))

    def rule(call: Value) -> Value | None:
        if call.op == kernels.RNN:
            x, sizes, h, c, weights, *kind = call.args
            if not all(w.fixed and w.example.dtype in kernels.DTYPES for w in weights):
                return None
            packed = tuple(matrix(w) if w.example.dim() == 2 else w for w in weights)
            return draft.call_as(call.example, kernels.PACKED_RNN, x, sizes, h, c, packed, *kind)
        if call.op not in (kernels.LINEAR, kernels.CONVOLVE):
            return None
        weight, layout = call.args[1], Layout.PACKED
        if call.op == kernels.LINEAR:
            weight = matrix(_by_output(draft, call))
        else:
            n, channels, height, width = weight.example.shape
            kept, taps = chosen(weight, n, channels), height * width
            # A bfloat16 model's products are exact, and would not be with a transformed filter.
            if _suits_winograd(call, panel) and (weight.is_float32(4) or kept == "int8"):
                filters = rounding.cast(draft, weight, "float32")
                rows, layout, taps = _winograd(draft, _winograd(draft, filters)), Layout.WINOGRAD, 1
            else:
                taps_first = rounding.dense(draft, draft.call("permute", weight, (0, 2, 3, 1)))
                rows = draft.call("view", taps_first, (n, taps * channels))
            weight = rounding.packed(draft, rows, taps, panel, kept)
        facts = call.kwargs | {"layout": int(layout)}
        if precision == "int8" and rounding.has_no_sign(call.args[0]):
            facts["no_sign"] = True
        return draft.call_as(call.example, call.op, call.args[0], weight, **facts)

    draft.rewrite(rule)
    return reached


def _suits_winograd(call: Value, panel: int) -> bool:
    geometry, (n, channels, *_) = call.kwargs["geometry"], call.args[1].example.shape
    return bool(
        (geometry[:4], geometry[6:]) == ((3, 3, 1, 1), (1, 1))
        and channels % (panel // 2) == 0
        and min(n, channels) >= _LEAST_CHANNELS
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
