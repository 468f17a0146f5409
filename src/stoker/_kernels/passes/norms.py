"""The pass that gives a model's layer norms and group norms to the kernels."""

from stoker._kernels.draft import Draft, Value
from stoker._kernels.ops.norms import GROUP_NORM, LAYER_NORM
from stoker._kernels.passes import layouts

# Inductor fuses a smaller norm with its neighbours, which gains more.
_LEAST_ROWS, _LEAST_CHANNELS = 16, 16
# A row's terms are added up in one run for each lane.
_MOST_CHANNELS = 8192


def lower_norms(draft: Draft, any_layout: bool) -> None:
    """Their other results, which only a backward graph needs, have to be unused."""

    def rule(call: Value) -> Value | None:
        if call.op != "operator.getitem" or call.args[1] != 0 or call.fixed:
            return None
        norm = call.args[0]
        if not isinstance(norm, Value) or draft.uses[norm] != 1 or norm.kwargs:
            return None
        if norm.op == "aten.native_layer_norm.default":
            x, shape, weight, bias, epsilon = norm.args
            if len(shape) == 1 and _suits(x, weight, bias, epsilon):
                return draft.call_as(call.example, LAYER_NORM, layouts.uncopied(x), *norm.args[2:])
        if norm.op == "aten.native_group_norm.default" and any_layout:
            x, weight, bias, *_, groups, epsilon = norm.args
            if (
                _suits(x, weight, bias, epsilon)
                and x.example.dim() in (3, 4)
                and type(groups) is int
            ):
                facts = {"n": len(weight.example), "scale": weight} | (
                    {"shift": bias} if bias else {}
                )
                image, example = layouts.channels_last(draft, x), layouts.result_like(call)
                result = draft.call_as(example, GROUP_NORM, image, groups, epsilon, **facts)
                return layouts.channels_first(draft, result, x.example.dim())
        return None

    draft.rewrite(rule)


def _suits(x: Value, weight: Value | None, bias: Value | None, epsilon: object) -> bool:
    if not weight or not all(
        each.fixed and each.is_float32(1) for each in (weight, bias or weight)
    ):
        return False
    n, is_float32 = len(weight.example), any(x.is_float32(rank) for rank in range(2, 6))
    fits = is_float32 and type(epsilon) is float and _LEAST_CHANNELS <= n <= _MOST_CHANNELS
    return fits and x.example.numel() >= _LEAST_ROWS * n
