"""The pass that gives 1-D and 2-D convolutions, and their gradients, to the kernels."""

from typing import Any

import torch

from stoker._fx import names
from stoker._kernels.draft import Draft, Value, values_in
from stoker._kernels.formats.table import Layout
from stoker._kernels.library import PANELS
from stoker._kernels.ops.convolve import (
    CONVOLVE,
    DEPTHWISE,
    FILTER_GRADIENT,
    OVERLAP,
    POINT,
    Axis,
    result_shape,
)
from stoker._kernels.passes import layouts, rounding
from stoker._kernels.passes.products import LEAST_WORK, Target, is_taken

_FORWARD, _BACKWARD = "aten.convolution.default", "aten.convolution_backward.default"
# With fewer filters and terms than these, most of a tile's sums would be padding.
_LEAST_FILTERS, _LEAST_IN_GROUP, _LEAST_DEPTH = 16, 8, 32
# The patches of a transposed convolution may be this much larger than its result.
_MOST_OVERLAP = 16

_Axes = tuple[Axis, Axis]


def lower_convolutions(draft: Draft, target: Target) -> None:
    """Results keep their channels last where they may, and so do those that follow."""
    escaping, lower = draft.escaping(), _Lowering(draft, target)

    def rule(call: Value) -> Value | None:
        whole = call.args[0] if call.op == "operator.getitem" else call
        if call.fixed or not isinstance(whole, Value) or whole.kwargs:
            return None
        if call.op == _FORWARD:
            # A weight among the outputs is saved for a backward graph, with results as traced.
            is_free = target.any_layout and not call.args[1].storages() & escaping
            make = lower.forward
        elif call.op != _BACKWARD and whole.op == _BACKWARD:
            is_free, make = False, lower.backward
        else:
            return None
        if not torch.is_tensor(call.example):
            return None
        if is_free or call.example.dim() == 1:
            return make(call)
        traced = layouts.traced_format(draft, call)
        result = make(call) if traced else None
        return layouts.restored(draft, call, result, traced) if traced and result else None

    draft.rewrite(rule)


def _axes(x: Value, weight: Value, *steps: Any) -> _Axes | None:
    """None for what the kernels do not take. `steps` are the stride, padding and dilation."""
    rank = x.example.dim() if torch.is_tensor(x.example) else 0
    if rank not in (3, 4) or not (is_taken(x, rank) and is_taken(weight, rank)) or values_in(steps):
        return None
    # Eager refuses these, and its fake kernel does not.
    if (
        min(steps[1]) < 0
        or min(*steps[0], *steps[2]) < 1
        or x.example.dtype != weight.example.dtype
    ):
        return None
    if not x.example.numel() or not weight.example.numel():
        return None
    each = zip(weight.example.shape[2:], *((step[0], step[-1]) for step in steps))
    found = [Axis(taps, stride, dilation, pad, pad) for taps, stride, pad, dilation in each]
    return (Axis(), found[0]) if rank == 3 else (found[0], found[1])


def _with_padding(x: Value, axes: _Axes) -> tuple[Value, _Axes]:
    """The image before zeros were put around it, and the window that has them instead."""
    padded = layouts.uncopied(x)
    if padded.op != "aten.constant_pad_nd.default" or padded.kwargs:
        return x, axes
    inner, pads, fill = *padded.args[:2], (*padded.args, 0)[2]
    fits = len(pads) <= 2 * (x.example.dim() - 2) and not values_in([pads, fill])
    if not fits or fill != 0 or min(pads, default=0) < 0 or not inner.example.numel():
        return x, axes
    left, right, top, bottom = (*pads, 0, 0, 0, 0)[:4]
    down, across = axes
    return inner, (
        down._replace(before=down.before + top, after=down.after + bottom),
        across._replace(before=across.before + left, after=across.after + right),
    )


class _Lowering:
    def __init__(self, draft: Draft, target: Target) -> None:
        self.draft, self.target, self.lanes = draft, target, PANELS[target.platform] // 2

    def forward(self, call: Value) -> Value | None:
        x, weight, bias, *steps, transposed, extra, groups = call.args
        axes = _axes(x, weight, *steps)
        if not (axes and weight.fixed and type(groups) is int) or values_in(extra):
            return None
        n, dtype = call.example.shape[1], call.example.dtype
        if bias and not (bias.is_one_of([dtype], 1) and bias.fixed and len(bias.example) == n):
            return None
        if self.target.leaves_to_torch(call, call.example.numel() // n):
            return None
        facts = {"shift": self.draft.cast(bias, "float32")} if bias else {}
        if not transposed:
            x, axes = _with_padding(x, axes)
            return self._direct(call, x, self._as_image(weight), axes, groups, facts)
        more = (0, extra[0]) if x.example.dim() == 3 else (extra[0], extra[-1])
        if not all(0 <= m < max(axis.stride, axis.dilation) for m, axis in zip(more, axes)):
            return None
        down, across = (axis._replace(after=axis.after - m) for m, axis in zip(more, axes))
        return self._transposed(call, x, self._as_image(weight), (down, across), groups, facts)

    def backward(self, call: Value) -> Value | None:
        gradient, x, weight, _, *steps, transposed, _, groups, _ = call.args[0].args
        axes, rank = _axes(x, weight, *steps), weight.example.dim()
        if not (axes and gradient.is_float32(rank) and type(groups) is int) or transposed:
            return None
        n, channels, *_ = weight.example.shape
        if gradient.example.numel() * weight.example[0].numel() < LEAST_WORK:
            return None
        # All three gradients are lowered or none, or torch would work them all out as well.
        wants_x = call.args[0].args[-1][0]
        if min(n // groups, channels if wants_x or groups > 1 else n) < _LEAST_FILTERS:
            return None
        draft, filters = self.draft, self._as_image(weight)
        if call.args[1] == 0:
            return self._transposed(call, gradient, filters, axes, groups, {}, like=x)
        if call.args[1] == 2:
            return draft.call("sum.dim_IntList", gradient, (0, *range(2, rank)))
        operands = layouts.channels_last(draft, x), self._as_image(gradient)
        facts = {"groups": groups, "window": (*axes[0], *axes[1]), "like": filters}
        result = draft.call_as(layouts.result_like(call), FILTER_GRADIENT, *operands, **facts)
        return layouts.channels_first(draft, result, rank)

    def _as_image(self, value: Value) -> Value:
        return value if value.example.dim() == 4 else self.draft.call("unsqueeze", value, 2)

    def _direct(
        self, call: Value, x: Value, weight: Value, axes: _Axes, groups: int, facts: dict[str, Any]
    ) -> Value | None:
        draft, n = self.draft, call.example.shape[1]
        channels, each = x.example.shape[1] // groups, n // groups
        facts |= {"n": n, "channels": channels, "window": (*axes[0], *axes[1])}
        if groups > 1 and each == channels < self.lanes <= n and self.lanes % channels == 0:
            filters = draft.call("permute", draft.cast(weight, "float32"), (2, 3, 1, 0))
            return self._kernel(call, DEPTHWISE, self._image(x), draft.dense(filters), **facts)
        is_deep = channels * axes[0].taps * axes[1].taps >= _LEAST_DEPTH
        if each < (_LEAST_IN_GROUP if groups > 1 else 1 if is_deep else _LEAST_FILTERS):
            return None
        name = rounding.exact_format(weight, channels)
        operands = self._image(x), draft.cast(weight, name)
        return self._kernel(call, CONVOLVE, *operands, **facts, format=name, groups=groups)

    def _transposed(
        self,
        call: Value,
        x: Value,
        weight: Value,
        axes: _Axes,
        groups: int,
        facts: dict[str, Any],
        like: Value | None = None,
    ) -> Value | None:
        draft, (inputs, each, *taps) = self.draft, weight.example.shape
        channels, count = inputs // groups, taps[0] * taps[1]
        if all(axis.stride == 1 and axis.before < axis.span for axis in axes):
            # It is a plain convolution with the mirrored filter.
            down, across = (
                a._replace(before=a.span - 1 - a.before, after=a.span - 1 - a.after) for a in axes
            )
            if not weight.fixed:
                facts["layout"] = int(Layout.MIRRORED)
                return self._direct(call, x, weight, (down, across), groups, facts)
            apart = draft.reshaped(
                draft.call("flip", weight, (2, 3)), groups, channels, each, count
            )
            turned = draft.call("transpose.int", apart, 1, 2)
            weight = draft.reshaped(turned, groups * each, channels, *taps)
            return self._direct(call, x, weight, (down, across), groups, facts)
        is_large = count > _MOST_OVERLAP * axes[0].stride * axes[1].stride
        if (
            is_large
            or each < (_LEAST_IN_GROUP if groups > 1 else 1)
            or each * count < _LEAST_FILTERS
        ):
            return None
        apart = draft.call(
            "transpose.int", draft.reshaped(weight, groups, channels, each, count), 2, 3
        )
        turned = draft.call("transpose.int", draft.reshaped(apart, groups, channels, -1), 1, 2)
        rows = draft.call(
            "view", turned if groups == 1 else draft.dense(turned), (-1, channels, 1, 1)
        )
        image, wide = self._image(x), groups * each * count
        name = rounding.exact_format(weight, channels)
        own = {"n": wide, "channels": channels, "window": POINT, "format": name, "groups": groups}
        example = image.example.new_empty(result_shape(image.example.shape, POINT, wide))
        patches = draft.call_as(example, CONVOLVE, image, draft.cast(rows, name), **own)
        facts |= {"n": groups * each, "groups": groups, "window": (*axes[0], *axes[1])}
        facts |= {"like": layouts.channels_last(draft, like)} if like else {}
        return self._kernel(call, OVERLAP, patches, **facts)

    def _image(self, x: Value) -> Value:
        return self.draft.cast(layouts.channels_last(self.draft, x), "float32")

    def _kernel(self, call: Value, op: str, *args: Value, **facts: Any) -> Value:
        result = self.draft.call_as(layouts.result_like(call), op, *args, **facts)
        image = layouts.channels_first(self.draft, result, call.example.dim())
        return self.draft.cast(image, names.enum_name(call.example.dtype))
