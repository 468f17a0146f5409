"""Passes that have a convolution do its neighbours' work while their data is in the cache."""

from typing import Any

from stoker._kernels.draft import PERMUTE, Draft, Value
from stoker._kernels.ops.convolve import CONVOLVE, DEPTHWISE, POINT, axes
from stoker._kernels.passes.epilogues import activation_of

# A smaller image stays in a core's cache whole, and a lower one has too few bands.
_LEAST_BYTES, _LEAST_HEIGHT = 384 << 10, 8


def activate_while_padding(draft: Draft) -> None:
    """A convolution that copies its input to pad it also applies the activation before it."""

    def rule(call: Value) -> Value | None:
        if call.op != CONVOLVE or not any(a.before + a.after for a in axes(call.kwargs["window"])):
            return None
        steps, x = [], call.args[0]
        while x.op in (PERMUTE, "aten.unsqueeze.default"):
            steps.append(x)
            x = x.args[0]
        activation = activation_of(x)
        # A clamp stays in sight, since an input without a sign is rounded more finely.
        if not activation or activation[0] == "clamp" or draft.uses[x] != 1:
            return None
        x = x.args[0]
        if x.example.dtype != call.example.dtype:
            return None
        for step in reversed(steps):
            x = draft.call_as(step.example, step.op, x, *step.args[1:])
        return draft.call_as(
            call.example, call.op, x, call.args[1], **call.kwargs, first=activation
        )

    draft.rewrite(rule)


def join_around_depthwise(draft: Draft) -> None:
    """A depthwise convolution takes in the 1x1 convolutions before and after it."""

    def source(call: Value) -> Value | None:
        """The kernel whose result is this one's input, and nothing else's."""
        last = call.args[0]
        if last.op != PERMUTE or (first := last.args[0]).op != PERMUTE:
            return None
        kernel: Value = first.args[0]
        is_same = (first.args[1], last.args[1]) == ((0, 3, 1, 2), (0, 2, 3, 1))
        is_own = all(draft.uses[each] <= 1 for each in (last, first, kernel))
        if not (is_same and is_own) or "residual" in kernel.kwargs or "project_n" in kernel.kwargs:
            return None
        image = kernel.example[0]
        return kernel if image.nbytes >= _LEAST_BYTES and len(image) >= _LEAST_HEIGHT else None

    def rule(call: Value) -> Value | None:
        if call.op == DEPTHWISE and (before := source(call)) and _is_pointwise(before):
            facts = call.kwargs | _prefixed("expand", before)
            return draft.call_as(call.example, DEPTHWISE, before.args[0], call.args[1], **facts)
        if _is_pointwise(call) and (before := source(call)) and before.op == DEPTHWISE:
            facts = before.kwargs | _prefixed("project", call)
            return draft.call_as(call.example, DEPTHWISE, *before.args, **facts)
        return None

    draft.rewrite(rule)


def _is_pointwise(call: Value) -> bool:
    facts = call.kwargs
    is_plain = call.op == CONVOLVE and (facts["window"], facts["groups"]) == (POINT, 1)
    return is_plain and call.args[1].fixed


def _prefixed(prefix: str, call: Value) -> dict[str, Any]:
    return {f"{prefix}_{name}": v for name, v in (call.kwargs | {"weight": call.args[1]}).items()}
