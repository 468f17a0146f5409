"""Ranges and resizing. Generated code keeps the forms in which no coordinate is rounded."""

from typing import Any

import torch

from stoker._targets.inductor.faults.remedy import Call
from stoker._torch import resizing
from stoker._torch.symbols import surely

NEAREST = " ".join(
    f"upsample_nearest{n}d.default _upsample_nearest_exact{n}d.default" for n in "123"
)
BLENDED = "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"
GRADIENTS = " ".join(f"{op.partition('.')[0]}_backward" for op in f"{NEAREST} {BLENDED}".split())
_WIDE = (None, torch.int32, torch.int64, torch.float32, torch.float64)


def is_rounded_range(call: Call) -> bool:
    return call["dtype"] not in _WIDE or not all(map(_is_whole, call.args))


def _is_whole(number: Any) -> bool:
    return number.is_integer() if type(number) is float else not isinstance(number, torch.SymFloat)


def is_rounded_scale(call: Call) -> bool:
    """Only the reciprocal of a power of two is exact."""
    sizes = call["output_size"]
    scales = [*call.args[2:], *[None] * len(sizes)]
    return not all(
        any(scale in (None, n) and surely(new == old * n) for n in (1, 2, 4, 8, 16))
        for old, new, scale in zip(call["self"].shape[2:], sizes, scales)
    )


def by_indexing(call: Call) -> Any:
    return resizing.decomposition(call.op)(*call.args, **call.kwargs)


def has_symbolic_size(call: Call) -> bool:
    return any(isinstance(size, torch.SymInt) for size in call["output_size"])
