"""Passes for images that are enlarged."""

from stoker._kernels.draft import Draft, Value
from stoker._kernels.ops.enlarge import ENLARGE
from stoker._kernels.passes import layouts

_BILINEAR, _FACTORS = "aten.upsample_bilinear2d.default", (2, 4, 8, 16, 32)
_ENLARGES = (_BILINEAR, "aten.upsample_nearest2d.default")
# With fewer, a pass over the larger result costs more than the products that it saves.
_LEAST_CHANNELS = 64


def lower_enlargements(draft: Draft) -> None:
    """Bilinear ones of a kernel's result, which has its channels last."""
    escaping, ours = draft.escaping(), layouts.after_kernels(draft)

    def rule(call: Value) -> Value | None:
        if call.op != _BILINEAR or call.kwargs or call not in ours or not call.is_float32(4):
            return None
        x, sizes, aligns, *scales = call.args
        (_, n, *new), old = call.example.shape, x.example.shape[2:]
        if new == list(old) and not draft.graph.symbols and set(scales) <= {None, 1}:
            return None if call.storages() & escaping else x
        factors = tuple(a // b if b and a % b == 0 else 0 for a, b in zip(new, old))
        given = zip(factors, (*scales, None, None))
        if (
            aligns
            or n < 8
            or not all(by in _FACTORS and scale in (None, by) for by, scale in given)
        ):
            return None
        image, example = layouts.channels_last(draft, x), layouts.result_like(call)
        result = draft.call_as(example, ENLARGE, image, sizes, factors, n=n)
        return layouts.channels_first(draft, result, 4)

    draft.rewrite(rule)


def convolve_before_enlarging(draft: Draft) -> None:
    """A 1x1 convolution mixes channels and upsampling mixes pixels. Both are linear, so their order
    changes only the rounding. A convolution of joined images is the sum of one for each."""

    def is_enlarged(part: Value) -> bool:
        if part.op not in _ENLARGES or draft.uses[part] != 1:
            return False
        return bool(part.example.numel() >= 4 * part.args[0].example.numel())

    def rule(call: Value) -> Value | None:
        if call.op != "aten.convolution.default" or call.kwargs or not call.is_float32(4):
            return None
        x, weight, bias, stride, padding, _, transposed, _, groups = call.args
        is_plain = (set(stride), set(padding), transposed, groups) == ({1}, {0}, False, 1)
        if not (is_plain and weight.fixed and weight.example.shape[2:] == (1, 1)):
            return None
        is_joined = x.op == "aten.cat.default" and x.args[1:] in ((1,), (-3,))
        parts = x.args[0] if is_joined else (x,)
        if draft.uses[x] != 1 or not any(map(is_enlarged, parts)):
            return None
        least = max(_LEAST_CHANNELS, len(weight.example) // 2)
        if not all(part.is_float32(4) and part.example.shape[1] >= least for part in parts):
            return None
        total, start = None, 0
        for part in parts:
            end = start + part.example.shape[1]
            own = draft.call("slice.Tensor", weight, 1, start, end)
            source = layouts.uncopied(part.args[0]) if is_enlarged(part) else part
            term = draft.call("convolution", source, own, None if start else bias, *call.args[3:])
            if is_enlarged(part):
                term = draft.call(
                    part.op.removeprefix("aten."), term, *part.args[1:], **part.kwargs
                )
            total, start = draft.call("add.Tensor", total, term) if total else term, end
        return total

    escaping = draft.escaping()
    draft.rewrite(lambda call: None if call.storages() & escaping else rule(call))
