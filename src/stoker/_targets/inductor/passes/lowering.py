"""Passes that replace a float32 ATen call with one of stoker's kernels."""

from stoker._fx import interpret
from stoker._targets.draft import Draft, Value, values_in
from stoker._targets.inductor import kernels, tuning
from stoker._targets.inductor.kernels import Layout

ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"
# Smaller weights gain nothing, and keep the BLAS's very bits.
_LEAST_WEIGHTS = 128 * 128
_LEAST_FILTERS = 16


def lower_matmuls(draft: Draft, measure_on: str | None) -> None:
    """Products with a weight. On the platform `measure_on`, only where the BLAS is no faster."""

    def rule(call: Value) -> Value | None:
        if call.op not in ("aten.mm.default", "aten.addmm.default") or call.kwargs or call.fixed:
            return None
        *bias, x, weight = call.args
        if not (call.is_float32(2) and weight.fixed and weight.example.numel() >= _LEAST_WEIGHTS):
            return None
        depth, n = weight.example.shape
        if bias and not (bias[0].is_float32(1) and bias[0].fixed and len(bias[0].example) == n):
            return None
        layout = Layout.BY_INPUT if weight.example.is_contiguous() else Layout.BY_OUTPUT
        if measure_on and tuning.blas_is_faster(measure_on, len(x.example), n, depth, layout):
            return None
        if layout == Layout.BY_OUTPUT:
            weight = draft.call("t", weight)
        facts = {"layout": int(layout), "n": n, "depth": depth, **dict(zip(["shift"], bias))}
        return draft.call_as(call.example, kernels.LINEAR, x, weight, **facts)

    draft.rewrite(rule)


def lower_convolutions(draft: Draft) -> None:
    """Plain 2-D convolutions. Their results have channels last, and so do those that follow."""
    escaping = draft.escaping()

    def rule(call: Value) -> Value | None:
        if call.op != "aten.convolution.default" or call.kwargs or call.fixed:
            return None
        x, weight, bias, *steps, transposed, _, groups = call.args
        if not (call.is_float32(4) and x.is_float32(4) and weight.is_float32(4) and weight.fixed):
            return None
        # A weight among the outputs is saved for a backward graph, with results in traced strides.
        if transposed or groups != 1 or values_in(steps) or weight.storages() & escaping:
            return None
        # Eager refuses these, and its fake kernel does not.
        if min(steps[1]) < 0 or min(*steps[0], *steps[2]) < 1:
            return None
        n, channels, *window = weight.example.shape
        if n < _LEAST_FILTERS or not channels:
            return None
        if bias and not (bias.is_float32(1) and bias.fixed and len(bias.example) == n):
            return None
        geometry = (*window, *interpret.flatten([(step[0], step[-1]) for step in steps]))
        facts = {"layout": int(Layout.BY_OUTPUT), "n": n, "depth": weight.example[0].numel()}
        facts |= {"geometry": geometry, **({"shift": bias} if bias else {})}
        return draft.call_as(call.example, kernels.CONVOLVE, x, weight, **facts)

    draft.rewrite(rule)


def lower_attention(draft: Draft) -> None:
    """Attention whose second result, which only a backward graph needs, is unused."""

    def rule(call: Value) -> Value | None:
        if call.op != "operator.getitem" or call.args[1] != 0 or not call.is_float32(4):
            return None
        whole = call.args[0]
        if whole.op != ATTENTION or draft.uses[whole] != 1:
            return None
        given = dict(zip(("dropout_p", "is_causal"), whole.args[3:])) | whole.kwargs
        mask, causal, scale = (given.get(name) for name in ("attn_mask", "is_causal", "scale"))
        if given.get("dropout_p") or values_in([causal, scale]):
            return None
        if mask and not (mask.is_float32(2) or mask.is_float32(4)):
            return None
        query, key, value = (operand.example for operand in whole.args[:3])
        if key.shape != value.shape or query.shape[::3] != key.shape[::3] or not key.numel():
            return None
        arguments = (*whole.args[:3], mask, bool(causal), scale)
        return draft.call_as(call.example, kernels.ATTEND, *arguments)

    draft.rewrite(rule)
