"""The pass that moves BatchNorm, a residual and ReLU into the product before them."""

from typing import Any

from stoker._targets.draft import Draft, Value
from stoker._targets.inductor import kernels

_BATCH_NORM = "aten._native_batch_norm_legit_no_training.default"
# In the order in which a kernel applies them.
_STAGES = ("scale", "residual", "relu")


def fuse_epilogues(draft: Draft) -> None:
    def takes(product: Any, stage: str) -> bool:
        return (
            isinstance(product, Value)
            and product.op in (kernels.LINEAR, kernels.CONVOLVE)
            and draft.uses[product] == 1
            and not product.kwargs.keys() & _STAGES[_STAGES.index(stage) :]
        )

    def fused(call: Value, product: Value, **more: Any) -> Value:
        return draft.call_as(call.example, product.op, *product.args, **product.kwargs | more)

    def rule(call: Value) -> Value | None:
        if call.op == "aten.relu.default" and takes(call.args[0], "relu"):
            return fused(call, call.args[0], relu=True)
        if call.op == "aten.add.Tensor" and not call.kwargs:
            for product, other in (call.args, call.args[::-1]):
                fits = (
                    isinstance(other, Value) and other.is_float32(4) and takes(product, "residual")
                )
                if fits and other.example.shape == product.example.shape:
                    return fused(call, product, residual=other)
        if call.op == "operator.getitem" and call.args[1] == 0:
            norm = call.args[0]
            if norm.op == _BATCH_NORM and draft.uses[norm] == 1 and takes(norm.args[0], "scale"):
                folded = _folded(draft, norm)
                return fused(call, norm.args[0], **folded) if folded else None
        return None

    draft.rewrite(rule)


def _folded(draft: Draft, norm: Value) -> dict[str, Value] | None:
    """BatchNorm and the product's bias as one scale and one shift."""
    product, weight, bias, mean, variance, _, epsilon = norm.args
    n = product.kwargs["n"]
    if not all(v.fixed and v.is_float32(1) and len(v.example) == n for v in norm.operands()[1:]):
        return None
    scale = draft.call("rsqrt", draft.call("add.Tensor", variance, epsilon))
    if weight:
        scale = draft.call("mul.Tensor", scale, weight)
    own = product.kwargs.get("shift")
    offset = draft.call("sub.Tensor", own, mean) if own else draft.call("neg", mean)
    shift = draft.call("mul.Tensor", offset, scale)
    return {"scale": scale, "shift": draft.call("add.Tensor", shift, bias) if bias else shift}
