"""Adding rows to a tensor at indices. Inductor's loop for that is scalar, and eager's is not."""

from typing import Any

import torch

from stoker._targets.inductor.faults import checks
from stoker._targets.inductor.faults.remedy import Call
from stoker._torch.symbols import all_equal, guess, surely

# With fewer elements in a row, eager's cost for each row outweighs its vectors.
_LEAST_WIDTH = 16


def are_wide(call: Call) -> bool:
    tensor, dim = call["self"], call["dim"] or 0
    if not (tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64) and tensor.dim() > 1):
        return False
    return dim % tensor.dim() == 0 and guess(tensor.shape[1:].numel()) >= _LEAST_WIDTH


def put(call: Call) -> Any:
    """Such as the gradient of `x[index]`."""
    tensor, [index, *others], values = call["self"], call["indices"], call["values"]
    is_row = index is not None and not others and index.dtype in (torch.int32, torch.int64)
    if not (call["accumulate"] and is_row and are_wide(call) and values.dtype == tensor.dtype):
        return checks.advanced_indices(call)
    if not surely(all_equal(list(values.shape), [*index.shape, *tensor.shape[1:]])):
        return checks.advanced_indices(call)
    index, count = index.reshape(-1).long(), tensor.shape[0]
    # For a bad index, the other operator would raise another error.
    checks.require(is_good := (index >= -count) & (index < count))
    index = index.where(index >= 0, index + count).where(is_good, 0)
    rows = values.reshape(index.shape[0], *tensor.shape[1:])
    return call.corrected("index_add.default")(tensor, 0, index, rows)
