"""Making a tensor contiguous where that transposes it."""

import math
from typing import Any

import torch
from torch import Tensor

from stoker._kernels.ops.declare import declare, dense, named, native
from stoker._torch.symbols import is_surely_contiguous


@declare("turn", "Tensor")
def _turn_result(x: Tensor) -> Tensor:
    return x.new_empty(x.mT.shape)


def contiguous(tensor: Tensor) -> Any:
    """A matrix may lie by columns, and the images of a batch with other dimensions innermost."""
    if tensor.dtype != torch.float32 or is_surely_contiguous(tensor):
        return dense(tensor)
    first, rank = int(tensor.dim() > 2), tensor.dim()
    for cut in range(first + 1, rank):
        stored = tensor.permute(*range(first), *range(cut, rank), *range(first, cut))
        if is_surely_contiguous(stored):
            sizes = (tensor.shape[:first], tensor.shape[cut:], tensor.shape[first:cut])
            return native.turn(stored.view([*map(math.prod, sizes)])).view(tensor.shape)
    return dense(tensor)


def _as_traced(tensor: Tensor) -> Any:
    # The copy, which Inductor drops, gives dimensions of size 1 their usual strides too.
    return contiguous(tensor).clone(memory_format=torch.contiguous_format)


CONTIGUOUS = named(_as_traced)
