"""The pass that gives products of matrices to stoker's kernels.

The kernels take and give float32. In a bfloat16 graph they stand between casts, which Inductor
fuses with their neighbours, and only the weight stays as it is.
"""

from typing import NamedTuple, Protocol

import torch

from stoker._fx import names
from stoker._kernels.draft import Draft, Value
from stoker._kernels.formats.table import Layout
from stoker._kernels.ops.declare import DTYPES
from stoker._kernels.ops.linear import BATCHED, EXPERTS, LINEAR

# Smaller products gain nothing, and keep the BLAS's very bits.
LEAST_WEIGHTS, LEAST_WORK = 128 * 128, 1 << 21
_LEAST_SIDE = 16


class Timings(Protocol):
    """How torch's own kernels fare against stoker's on the worker."""

    def blas_is_faster(self, platform: str, m: int, n: int, depth: int, layout: Layout) -> bool: ...

    def torch_has_matrix_unit(self, platform: str, m: int) -> bool: ...


class Target(NamedTuple):
    platform: str
    timings: Timings
    # Whether results may have other strides than were traced.
    any_layout: bool

    def leaves_to_torch(self, call: Value, rows: int) -> bool:
        is_narrow = call.example.dtype == torch.bfloat16
        return is_narrow and self.timings.torch_has_matrix_unit(self.platform, rows)


def is_taken(value: Value, rank: int) -> bool:
    return value.is_one_of(DTYPES, rank)


def lower_products(draft: Draft, target: Target, measures: bool) -> None:
    """If it `measures`, only where the BLAS is no faster."""

    def is_worth(call: Value, weight: Value) -> bool:
        *_, depth, n = weight.example.shape
        m, is_fixed = call.example.shape[-2], weight.fixed and weight.example.dim() == 2
        is_large = min(m, n, depth) >= _LEAST_SIDE and call.example.numel() * depth >= LEAST_WORK
        if call.example.dtype != torch.float32:
            return is_fixed and depth * n >= LEAST_WEIGHTS and not target.leaves_to_torch(call, m)
        if not (is_large or (is_fixed and depth * n >= LEAST_WEIGHTS)):
            return False
        layout = Layout.BY_INPUT if weight.example.stride(-1) == 1 else Layout.BY_OUTPUT
        is_packed = is_fixed and not measures
        return is_packed or not target.timings.blas_is_faster(target.platform, m, n, depth, layout)

    def rule(call: Value) -> Value | None:
        if call.op == "aten._grouped_mm.default":
            is_left = target.leaves_to_torch(call, call.example.shape[-2])
            return None if is_left else _experts(draft, call)
        if call.kwargs or call.fixed:
            return None
        if call.op == "aten.bmm.default" and call.is_float32(3) and is_worth(call, call.args[1]):
            return draft.call_as(call.example, BATCHED, *call.args)
        if call.op not in ("aten.mm.default", "aten.addmm.default") or not is_taken(call, 2):
            return None
        *bias, x, weight = call.args
        depth, n = weight.example.shape
        if bias and not (is_taken(bias[0], 1) and bias[0].fixed and len(bias[0].example) == n):
            return None
        if len({each.example.dtype for each in call.args}) > 1 or not is_worth(call, weight):
            return None
        dtype = names.enum_name(call.example.dtype)
        facts = {"n": n, "depth": depth, "format": dtype}
        facts |= {"shift": draft.cast(bias[0], "float32")} if bias else {}
        result = draft.call_as(
            call.example.float(), LINEAR, draft.cast(x, "float32"), weight, **facts
        )
        return draft.cast(result, dtype)

    draft.rewrite(rule)


def _experts(draft: Draft, call: Value) -> Value | None:
    if len(call.args) != 3 or call.kwargs or call.fixed or not is_taken(call, 2):
        return None
    x, weight, ends = call.args
    if not (is_taken(x, 2) and is_taken(weight, 3) and weight.fixed and ends):
        return None
    # Eager pads its rows to 16 bytes.
    if not (ends.is_one_of([torch.int32], 1) and call.example.is_contiguous()):
        return None
    (count, depth, n), dtype = weight.example.shape, names.enum_name(weight.example.dtype)
    operands = draft.cast(x, "float32"), weight, ends
    facts = {"count": count, "n": n, "depth": depth, "format": dtype}
    result = draft.call_as(call.example.float(), EXPERTS, *operands, **facts)
    return draft.cast(result, names.enum_name(call.example.dtype))


def skip_repeated_sequences(draft: Draft) -> None:
    """In the layers that read a batch of sequences as it was given, as cross-attention does."""
    for call in draft.calls:
        x = call.args[0] if call.op == LINEAR else None
        while x and x.op in ("aten._to_copy.default", "aten.view.default"):
            x = x.args[0]
        if x and not x.op and is_taken(x, 3) and x.example.shape[2] == call.kwargs["depth"]:
            call.kwargs["sequences"] = x
