"""Rules for indexing. Neither compiler refuses an index out of range, so each is checked here."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stoker._errors import UnsupportedError
from stoker._targets.mlir.basic import refuse_padded
from stoker._targets.mlir.recorder import Recorder, composite
from stoker._torch.symbols import expression, is_surely_contiguous


def take(recorder: Recorder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Slices along one dimension, by indices that are clamped, so that no read goes astray."""
    if not x.shape[dim] > 0:
        raise UnsupportedError("it cannot index an empty dimension")
    sizes = [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]]
    operands = [recorder.value(x), recorder.value(_clamped(index, x.shape[dim]))]
    return recorder.tensor(recorder.add("take", operands, x.dtype, sizes, dim=dim))


def _put(recorder: Recorder, x: Tensor, index: Tensor, rows: Tensor, adds: bool) -> Tensor:
    """`rows` has the index's dimensions, then those of x after the first."""
    refuse_padded(*index.shape)
    if not x.shape[0] > 0 or not index.numel() > 0:
        return x.clone()
    # Memory holds a bool as a byte, which IREE's scatter does not know.
    dtype = torch.int32 if x.dtype == torch.bool else x.dtype
    rows = rows.to(dtype).reshape([index.numel(), *x.shape[1:]])
    given = (x.to(dtype), _clamped(index.flatten(), x.shape[0]), rows)
    operands = [recorder.value(each) for each in given]
    return recorder.tensor(recorder.add("put", operands, dtype, x.shape, adds=adds)).to(x.dtype)


def _clamped(index: Tensor, size: Any) -> Tensor:
    return torch.where((index >= 0) & (index < size), index.long(), 0)


def _checked(recorder: Recorder, index: Tensor, size: Any) -> Tensor:
    recorder.require((index >= 0) & (index < size))
    return index


def along(size: Any, dim: int, rank: int) -> Tensor:
    return torch.arange(size).view(size, *[1] * (rank - 1 - dim))


@composite("embedding")
def _embedding(recorder: Recorder, table: Tensor, index: Tensor, *_: Any, **__: Any) -> Tensor:
    return take(recorder, table, 0, _checked(recorder, index, table.shape[0]))


@composite("index_select")
def _index_select(recorder: Recorder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not x.dim():
        return take(recorder, x[None], 0, _checked(recorder, index.reshape(()), 1))
    return take(recorder, x, dim % x.dim(), _checked(recorder, index.flatten(), x.shape[dim]))


@composite("prims.rev")
def _reversed(recorder: Recorder, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = take(recorder, x, dim, x.shape[dim] - 1 - torch.arange(x.shape[dim]))
    return x.clone()


def _flat_places(recorder: Recorder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Where gather and scatter find each element in x, flattened."""
    _checked(recorder, index, x.shape[dim] if x.dim() else 1)
    places = torch.zeros_like(index)
    for at, size in enumerate(x.shape if index.dim() else ()):
        own = index if at == dim % x.dim() else along(index.shape[at], at, index.dim())
        places = places * size + own
    return places if index.dim() else index


@composite("gather")
def _gather(recorder: Recorder, x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    return take(recorder, x.flatten(), 0, _flat_places(recorder, x, dim, index))


def _scatter(
    adds: bool, recorder: Recorder, x: Tensor, dim: int, index: Tensor, source: Any
) -> Tensor:
    if isinstance(source, Tensor):
        source = source[tuple(slice(size) for size in index.shape[: source.dim()])]
    else:
        source = x.new_full(index.shape, source)
    places = _flat_places(recorder, x, dim, index)
    return _put(recorder, x.flatten(), places, source, adds).view(x.shape)


composite("scatter.src scatter.value")(functools.partial(_scatter, False))
composite("scatter_add")(functools.partial(_scatter, True))


def _indexed(
    recorder: Recorder, x: Tensor, indices: Sequence[Tensor | None], checks: bool
) -> tuple[list[int], Tensor, int]:
    """For x[indices]: the indexed dimensions, one index into them all, and where its own go."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    places: Any = 0
    for dim, index in ((dim, index) for dim, index in enumerate(indices) if index is not None):
        if index.dtype in (torch.bool, torch.uint8):
            raise UnsupportedError("a mask gives a size that depends on data")
        index = torch.where(index < 0, index.long() + x.shape[dim], index)
        places = places * x.shape[dim] + (
            _checked(recorder, index, x.shape[dim]) if checks else index
        )
    return dims, places, dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0


def _index(checks: bool, recorder: Recorder, x: Tensor, indices: Any) -> Tensor:
    dims, places, at = _indexed(recorder, x, indices, checks)
    joined = x.movedim(dims, list(range(at, at + len(dims)))).flatten(at, at + len(dims) - 1)
    return take(recorder, joined, at, places)


def _index_put(
    checks: bool,
    recorder: Recorder,
    x: Tensor,
    indices: Any,
    values: Tensor,
    accumulate: bool = False,
) -> Tensor:
    mask = indices[0]
    if len(indices) == 1 and mask.dtype == torch.bool and not values.dim():
        mask = mask[(..., *[None] * (x.dim() - mask.dim()))]
        return torch.where(mask, x + values if accumulate else values, x)
    dims, places, at = _indexed(recorder, x, indices, checks)
    front = list(range(len(dims)))
    moved = x.movedim(dims, front)
    rest = moved.shape[len(dims) :]
    values = values.reshape(values.shape[max(values.dim() - places.dim() - len(rest), 0) :])
    rows = values.expand([*rest[:at], *places.shape, *rest[at:]])
    rows = rows.movedim(list(range(at, at + places.dim())), list(range(places.dim())))
    joined = _put(recorder, moved.flatten(0, len(dims) - 1), places, rows, accumulate)
    return joined.view(moved.shape).movedim(front, dims)


for _prefix in ("", "_unsafe_"):
    composite(f"{_prefix}index.Tensor")(functools.partial(_index, not _prefix))
    composite(f"{_prefix}index_put")(functools.partial(_index_put, not _prefix))


@composite("index_add")
def _index_add(
    recorder: Recorder, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1
) -> Any:
    return _along_one(recorder, x, dim, index, source if alpha == 1 else source * alpha, True)


@composite("index_copy")
def _index_copy(recorder: Recorder, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _along_one(recorder, x, dim, index, source, False)


def _along_one(
    recorder: Recorder, x: Tensor, dim: int, index: Tensor, rows: Tensor, adds: bool
) -> Tensor:
    whole, rows = (torch.atleast_1d(each).movedim(dim, 0) for each in (x, rows))
    index = _checked(recorder, index.flatten(), whole.shape[0])
    return _put(recorder, whole, index, rows, adds).movedim(0, dim).reshape(x.shape)


def memory_order(x: Tensor) -> list[int] | None:
    """The dimensions from the outermost in, or None if the tensor has gaps or overlaps."""
    if is_surely_contiguous(x):
        return list(range(x.dim()))
    order = sorted(range(x.dim()), key=lambda dim: -_roughly(x.stride(dim)))
    return order if is_surely_contiguous(x.permute(order)) else None


def _roughly(size: Any) -> int:
    if isinstance(size, int):
        return size
    # Not the hints, among which a size of 1 would hide the order.
    expr = expression(size)
    return int(expr.xreplace(dict.fromkeys(expr.free_symbols, 64)))


def _strided(recorder: Recorder, x: Tensor, sizes: Any, strides: Any, offset: Any) -> Any:
    """x in memory's order, and the places in it that these strides reach."""
    order, start = memory_order(x), 0 if offset is None else offset - x.storage_offset()
    end = start + sum((size - 1) * stride for size, stride in zip(sizes, strides))
    if order is None or (math.prod(sizes) > 0 and not (start >= 0 and end < x.numel())):
        raise UnsupportedError("it cannot reach memory outside a tensor")
    places = torch.full((), start)
    for dim, (size, stride) in enumerate(zip(sizes, strides)):
        places = places + along(size, dim, len(sizes)) * stride
    return order, places


@composite("as_strided prims.as_strided")
def _as_strided(
    recorder: Recorder, x: Tensor, sizes: Any, strides: Any, offset: Any = None
) -> Tensor:
    order, places = _strided(recorder, x, sizes, strides, offset)
    return take(recorder, x.permute(order).flatten(), 0, places)


@composite("as_strided_scatter")
def _as_strided_scatter(
    recorder: Recorder, x: Tensor, source: Tensor, sizes: Any, strides: Any, offset: Any = None
) -> Tensor:
    order, places = _strided(recorder, x, sizes, strides, offset)
    laid = x.permute(order)
    flat = _put(recorder, laid.flatten(), places, source, False)
    return flat.view(laid.shape).movedim(list(range(x.dim())), order)


@composite("sort")
def _sort(
    recorder: Recorder, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None
) -> Any:
    """For the lengths of a batch. It counts, which takes the square of their number."""
    if x.dim() != 1 or x.is_floating_point():
        raise UnsupportedError("it sorts only vectors of ints")
    places, each = torch.arange(x.shape[0]), x[:, None]
    before = (x > each if descending else x < each) | ((x == each) & (places < places[:, None]))
    order = torch.where(before.sum(1) == places[:, None], places, 0).sum(1)
    return take(recorder, x, 0, order), order


@composite("searchsorted.Tensor")
def _searchsorted(_: Recorder, ends: Tensor, x: Tensor, **options: Any) -> Any:
    if ends.dim() != 1 or ends.is_floating_point() or options.keys() - {"right"}:
        raise UnsupportedError("it searches only vectors of ints")
    return (ends <= x[..., None] if options.get("right") else ends < x[..., None]).sum(-1)
