"""Attention, its gradients, and the caches that grow for it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stoker._kernels.ops.declare import by_rows, declare, named, native, require
from stoker._kernels.ops.turn import contiguous

_ATTEND = "Tensor Tensor Tensor str Tensor? Tensor? bool float float float bool"


@declare("append", "Tensor Tensor int")
def _append_result(start: Tensor, end: Tensor, dim: int) -> Tensor:
    sizes, strides, position = list(start.shape), [0] * start.dim(), 1
    sizes[dim] += end.shape[dim]
    for other in (*(d for d in reversed(range(start.dim())) if d != dim), dim):
        strides[other], position = position, position * sizes[other]
    return start.new_empty_strided(sizes, strides)


@declare("attend", _ATTEND)
def _attend_result(query: Tensor, *_: Any) -> Tensor:
    batch, heads, length, size = query.shape
    return query.new_empty((batch, length, heads, size))


@declare("attend_backward", f"{_ATTEND} Tensor Tensor Tensor", results=3)
def _attend_backward_result(query: Tensor, key: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(query.new_empty(like.shape) for like in (query.transpose(1, 2), key.mT, key.mT))


def _append(start: Tensor, end: Tensor, dim: int) -> Any:
    sizes = enumerate(zip(start.shape, end.shape, strict=True))
    require(all(other == dim or ours == theirs for other, (ours, theirs) in sizes))
    return native.append(start, end, dim)


def _fields(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, facts: Mapping[str, Any]
) -> tuple[Any, ...]:
    require(key.shape == value.shape and query.shape[::3] == key.shape[::3])
    require(query.shape[1] % key.shape[1] == 0 and key.shape[2] > 0)
    if mask is not None:
        mask = by_rows(mask.expand(*mask.shape[:-1], key.shape[2]))
        mask = mask.expand(*query.shape[:3], key.shape[2])
    if (scale := facts["scale"]) is None:
        scale = 1 / math.sqrt(int(query.shape[3]))
    return (
        *map(by_rows, (query, key, value)),
        facts.get("format", "float32"),
        *((None, mask) if mask is not None and mask.dtype == torch.bool else (mask, None)),
        facts.get("causal", False),
        *map(float, (scale, facts.get("cap", 0), facts.get("fill", -math.inf))),
        facts.get("is_softmax", False),
    )


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **facts: Any) -> Any:
    return native.attend(*_fields(query, key, value, mask, facts)).transpose(1, 2)


def _attend_backward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *saved: Tensor, **facts: Any
) -> Any:
    """The gradients lie as those of torch's kernel do, with their heads inside their tokens."""
    result, gradient, sums = saved
    require(result.shape == gradient.shape == query.shape and sums.shape == query.shape[:3])
    fields = _fields(query, key, value, mask, facts)
    of_query, *others = native.attend_backward(*fields, by_rows(result), by_rows(gradient), sums)
    by_tokens = (of_query, *(contiguous(each.permute(0, 3, 1, 2)) for each in others))
    return [each.transpose(1, 2) for each in by_tokens]


APPEND, ATTEND, ATTEND_BACKWARD = named(_append), named(_attend), named(_attend_backward)
