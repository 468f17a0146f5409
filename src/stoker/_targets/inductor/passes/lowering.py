"""Passes that replace an ATen call with one of stoker's kernels.

The kernels take and give float32. In a bfloat16 graph they stand between casts, which Inductor
fuses with their neighbours, and only the weight stays as it is.
"""

from typing import Any

import torch

from stoker._fx import interpret, names
from stoker._targets.draft import Draft, Value, values_in
from stoker._targets.inductor import kernels, tuning
from stoker._targets.inductor.kernels import Layout
from stoker._targets.inductor.passes import rounding

_CONVOLUTION = "aten.convolution.default"
# Smaller weights gain nothing, and keep the BLAS's very bits.
_LEAST_WEIGHTS = 128 * 128
_LEAST_FILTERS = 16


def lower_matmuls(draft: Draft, platform: str, measures: bool) -> None:
    """Products with a weight. If it `measures`, only where the BLAS is no faster."""

    def rule(call: Value) -> Value | None:
        if call.op not in ("aten.mm.default", "aten.addmm.default") or call.kwargs or call.fixed:
            return None
        *bias, x, weight = call.args
        if not (_is_taken(call, 2) and weight.fixed and weight.example.numel() >= _LEAST_WEIGHTS):
            return None
        m, (depth, n) = len(x.example), weight.example.shape
        if bias and not (_is_taken(bias[0], 1) and bias[0].fixed and len(bias[0].example) == n):
            return None
        layout = Layout.BY_INPUT if weight.example.is_contiguous() else Layout.BY_OUTPUT
        if _is_left_to_torch(call, platform, m):
            return None
        if measures and call.is_float32(2) and tuning.blas_is_faster(platform, m, n, depth, layout):
            return None
        if layout == Layout.BY_OUTPUT:
            weight = draft.call("t", weight)
        facts = {"layout": int(layout), "n": n, "depth": depth}
        return _product(draft, call, kernels.LINEAR, x, weight, *bias, **facts)

    draft.rewrite(rule)


def lift_convolutions(draft: Draft) -> None:
    """A plain 1-D convolution becomes one of an image that is one pixel high."""

    def rule(call: Value) -> Value | None:
        if call.op != _CONVOLUTION or call.kwargs or not _is_taken(call, 3):
            return None
        x, weight, bias, stride, padding, dilation, transposed, _, groups = call.args
        if transposed or groups != 1 or not weight.fixed:
            return None
        images = (draft.call("unsqueeze", operand, 2) for operand in (x, weight))
        steps = (1, *stride), (0, *padding), (1, *dilation)
        result = draft.call("convolution", *images, bias, *steps, False, (0, 0), 1)
        return draft.call("squeeze.dim", result, 2)

    draft.rewrite(rule)


def lower_convolutions(draft: Draft, platform: str) -> None:
    """Plain 2-D convolutions. Their results have channels last, and so do those that follow."""
    escaping = draft.escaping()

    def rule(call: Value) -> Value | None:
        if call.op != _CONVOLUTION or call.kwargs or call.fixed:
            return None
        x, weight, bias, *steps, transposed, _, groups = call.args
        if not (all(_is_taken(each, 4) for each in (call, x, weight)) and weight.fixed):
            return None
        # A weight among the outputs is saved for a backward graph, with results in traced strides.
        if transposed or groups != 1 or values_in(steps) or weight.storages() & escaping:
            return None
        # Eager refuses these, and its fake kernel does not.
        if min(steps[1]) < 0 or min(*steps[0], *steps[2]) < 1:
            return None
        if len({each.example.dtype for each in call.operands()}) > 1:
            return None
        n, channels, *window = weight.example.shape
        if n < _LEAST_FILTERS or not channels:
            return None
        if bias and not (_is_taken(bias, 1) and bias.fixed and len(bias.example) == n):
            return None
        if _is_left_to_torch(call, platform, call.example.numel() // n):
            return None
        geometry = (*window, *interpret.flatten([(step[0], step[-1]) for step in steps]))
        facts = {"layout": int(Layout.BY_OUTPUT), "n": n, "depth": weight.example[0].numel()}
        if not rounding.pads_little(channels):
            weight = rounding.cast(draft, weight, "float32")
        return _product(draft, call, kernels.CONVOLVE, x, weight, bias, **facts, geometry=geometry)

    draft.rewrite(rule)


def _is_taken(value: Value, rank: int) -> bool:
    return value.is_one_of(kernels.DTYPES, rank)


def _is_left_to_torch(call: Value, platform: str, rows: int) -> bool:
    return call.example.dtype == torch.bfloat16 and tuning.torch_has_matrix_unit(platform, rows)


def _product(
    draft: Draft, call: Value, op: str, x: Value, w: Value, bias: Value | None = None, **facts: Any
) -> Value:
    facts |= {"shift": rounding.cast(draft, bias, "float32")} if bias else {}
    return _in_place_of(draft, call, op, rounding.cast(draft, x, "float32"), w, **facts)


def _in_place_of(draft: Draft, call: Value, op: str, *args: Any, **facts: Any) -> Value:
    result = draft.call_as(call.example.float(), op, *args, **facts)
    return rounding.cast(draft, result, names.enum_name(call.example.dtype))
