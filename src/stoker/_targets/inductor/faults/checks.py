"""The checks on values that eager's kernels make, as operators in the graph.

When one fails, the client runs the graph uncompiled, and that raises eager's own error.
"""

import math
from typing import Any

import torch

from stoker._targets.inductor.faults.remedy import Call
from stoker._torch.symbols import all_equal, assume, surely

aten = torch.ops.aten


def require(holds: torch.Tensor) -> None:
    # A GPU reports a failed check late and by ending its context, as Triton's own checks do.
    if holds.is_cpu:
        aten._assert_async.msg(holds.all(), "check failed")


def _within(index: torch.Tensor, low: Any, high: Any) -> Any:
    # A bound may not fit in a narrower index.
    index = index.long()
    return (index >= low) & (index < high)


def _size_along(call: Call) -> Any:
    return call["self"].shape[call["dim"]] if call["self"].dim() else 1


def _from_zero(index: torch.Tensor, size: Any) -> torch.Tensor:
    """Triton checks a negative index after wrapping it around, so it is given one past the end."""
    require(_within(index, 0, size))
    return index if index.is_cpu else index.long().masked_fill(index < 0, size)


def index_from_zero(call: Call) -> Any:
    return call.run(index=_from_zero(call["index"], _size_along(call)))


def has_empty_operand(call: Call) -> bool:
    return any(surely(tensor.numel() == 0) for tensor in call.tensors())


def has_misshapen_source(call: Call) -> bool:
    """Eager refuses most such sources, and the decomposition broadcasts them."""
    sizes = [list(call[name].shape) for name in ("self", "source")]
    for each in filter(None, sizes):
        each[call["dim"] % len(each)] = 1
    return not surely(all_equal(*sizes))


def has_number_out_of_range(call: Call) -> bool:
    dtype = call["dtype"] or next((tensor.dtype for tensor in call.tensors()), None)
    if dtype is None or dtype == torch.bool or dtype.is_complex:
        return False
    given = [call[name] for name in ("fill_value", "value", "s", "min", "max")]
    numbers = [number for number in given if type(number) in (int, float)]
    if dtype.is_floating_point:
        return any(torch.finfo(dtype).max < abs(number) < math.inf for number in numbers)
    return not all(torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max for number in numbers)


def embedding(call: Call) -> Any:
    return call.run(indices=_from_zero(call["indices"], call["weight"].shape[0]))


def index_from_either_end(call: Call) -> Any:
    size = _size_along(call)
    require(_within(call["index"], -size, size))
    return call.run()


def advanced_indices(call: Call) -> Any:
    tensor, dim = call["self"], 0
    for index in call["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            require(_within(index, -tensor.shape[dim], tensor.shape[dim]))
        dim += index.dim() if is_mask else 1
    return call.run()


def class_labels(call: Call) -> Any:
    scores, target = call["self"], call["target"].long()
    classes = scores.shape[min(1, scores.dim() - 1)]
    holds = _within(target, 0, classes) | (target == call["ignore_index"])
    require(holds)
    if target.is_cpu:
        return call.run()
    # As in `_from_zero`, with a label that is not the ignored one.
    return call.run(target=target.masked_fill(~holds, classes + abs(call["ignore_index"]) + 1))


def scalar_fact(call: Call) -> None:
    # Later operators may rely on the fact, so the shape environment has to learn it.
    assume(call["self"])
    if not isinstance(call["self"], bool):
        call.run()
