"""Packing and padding as gathers, which a compiler fuses. Each check stands for one of eager's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stoker._torch.symbols import assume

aten = torch.ops.aten


def _check(condition: Tensor) -> None:
    aten._assert_async.msg(condition.all(), "a packed sequence's lengths do not fit")


def check_descending(sizes: Tensor) -> None:
    before = sizes[(torch.arange(sizes.shape[0]) - 1).clamp(min=0)]
    _check((sizes > 0) & (sizes <= before))


def sized(count: Tensor) -> Tensor:
    _check(count > 0)
    size: Any = count.item()
    assume(size >= 1)
    return count.new_empty((size, 0))


def pack(x: Tensor, lengths: Tensor, rows: int, steps: int) -> tuple[Tensor, Tensor]:
    check_descending(lengths)
    _check((lengths <= x.shape[0]) & (torch.full((), lengths.shape[0]) == x.shape[1]))
    batch_sizes = (lengths > torch.arange(steps)[:, None]).sum(1)
    ends, row = batch_sizes.cumsum(0), torch.arange(rows)
    step = torch.searchsorted(ends, row, right=True)
    return x[step, row - (ends - batch_sizes)[step]].contiguous(), batch_sizes


def pad(data: Tensor, batch_sizes: Tensor, batch: int, length: int, value: float) -> Any:
    steps, step, place = batch_sizes.shape[0], torch.arange(length), torch.arange(batch)
    check_descending(batch_sizes)
    _check((batch_sizes.max() == batch) & (torch.full((), length) >= steps))
    within = torch.where(step < steps, step, 0)
    filled = (step < steps)[:, None] & (place < batch_sizes[within][:, None])
    row = (batch_sizes.cumsum(0) - batch_sizes)[within][:, None] + place
    found = data[torch.where(filled, row, 0)]
    filled = filled[(..., *[None] * (data.dim() - 1))]
    padded = torch.where(filled, found, data.new_full((), value))
    return padded.contiguous(), (batch_sizes[:, None] > place).sum(0)


REWRITES: dict[str, Callable[..., Any]] = {
    "stoker.sized.default": sized,
    "stoker.pack.default": pack,
    "stoker.pad.default": pad,
}
