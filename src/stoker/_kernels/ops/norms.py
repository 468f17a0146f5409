"""Layer norm and group norm."""

import math
from typing import Any

from torch import Tensor

from stoker._kernels.ops.declare import ENDING, declare, dense, ending, named, native, require


def _result(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


declare("layer_norm", "Tensor Tensor Tensor? float")(_result)
declare("group_norm", f"Tensor int float {ENDING}")(_result)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Any:
    require(x.shape[-1:] == weight.shape)
    rows = dense(x).view(math.prod(x.shape[:-1]), x.shape[-1])
    return native.layer_norm(rows, dense(weight), dense(bias), epsilon).view(x.shape)


def _group_norm(x: Tensor, groups: int, epsilon: float, **facts: Any) -> Any:
    """Its channels are last."""
    require(x.shape[-1] == facts["n"])
    shape = x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]
    result = native.group_norm(dense(x).view(shape), groups, epsilon, *ending(facts, shape))
    return result.view(x.shape)


LAYER_NORM, GROUP_NORM = named(_layer_norm), named(_group_norm)
