"""Bilinear upsampling by powers of two."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stoker._kernels.ops.declare import ENDING, declare, dense, ending, named, native, require


@declare("enlarge", f"Tensor int int {ENDING}")
def _enlarge_result(x: Tensor, down: int, across: int, *_: Any) -> Tensor:
    batch, height, width, channels = x.shape
    return x.new_empty((batch, height * down, width * across, channels))


def _enlarge(x: Tensor, sizes: Sequence[Any], factors: Sequence[int], **facts: Any) -> Any:
    """Its channels are last."""
    require(all(new == old * by for new, old, by in zip(sizes, x.shape[1:], factors)))
    require(x.shape[3] == facts["n"])
    return native.enlarge(dense(x), *factors, *ending(facts, (x.shape[0], *sizes, x.shape[3])))


ENLARGE = named(_enlarge)
