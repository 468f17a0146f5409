"""Which format a layer's weight is kept in."""

from stoker._fx import names
from stoker._kernels.draft import Draft, Value
from stoker._kernels.formats.table import GROUP
from stoker._kernels.ops.attention import ATTEND
from stoker._kernels.ops.linear import LINEAR

# Rounding an input pays only if it then meets this many outputs.
_LEAST_OUTPUTS = 32
# Under `int4`, layers with a side below these sizes get more bits, and so does one with this many
# outputs for each input.
_SMALL, _NARROW, _VOCABULARY = 256, 1024, 12
_KEEP_SIGN = (
    *("view", "_unsafe_view", "permute", "transpose", "squeeze", "unsqueeze", "slice", "clone"),
    *("max_pool2d_with_indices", "_adaptive_avg_pool2d", "mean"),
)


def pads_little(channels: int) -> bool:
    """Whether the zeros that fill up the last group cost less than fewer bits gain."""
    return 3 * (-channels % GROUP) <= channels


def exact_format(weight: Value, channels: int) -> str:
    """The one in which it loses nothing."""
    return names.enum_name(weight.example.dtype) if pads_little(channels) else "float32"


def format_for(weight: Value, n: int, channels: int, precision: str, bits: int) -> str:
    """`bits` is what it needs under `int4`."""
    if precision != "full" and n >= _LEAST_OUTPUTS and pads_little(channels):
        return f"int{bits}" if precision == "int4" else precision
    return exact_format(weight, channels)


def bits_for(n: int, depth: int, is_attended: bool) -> int:
    """For a linear layer under `int4`. docs/precision.md gives the reasons."""
    if min(n, depth) < _SMALL:
        return 8
    if n >= _VOCABULARY * depth:
        return 6
    return 4 + (min(n, depth) < _NARROW) + (is_attended or n < depth)


def attended(draft: Draft) -> set[Value]:
    """The linear layers that make attention's queries, keys or values."""
    unvisited = [each for call in draft.calls if call.op == ATTEND for each in call.operands()]
    seen: set[Value] = set()
    while unvisited:
        if (value := unvisited.pop()) not in seen:
            seen.add(value)
            unvisited += value.operands() if value.op != LINEAR else ()
    return {value for value in seen if value.op == LINEAR}


def has_no_sign(x: Value) -> bool:
    """Whether nothing in it can be negative, as after a ReLU."""
    while (name := x.op.rpartition(".")[0].removeprefix("aten.")) in _KEEP_SIGN or (
        x.op == "operator.getitem" and x.args[0].op == "aten.max_pool2d_with_indices.default"
    ):
        x = x.args[0]
    least = x.args[1] if name == "hardtanh" and x.args[1:] else -1
    if x.kwargs.get("activation", [""])[0] == "clamp" and "adds_last" not in x.kwargs:
        least = x.kwargs["activation"][1]
    return name == "relu" or (type(least) in (int, float) and least >= 0)
