"""Products of matrices."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stoker._kernels.formats.table import Layout
from stoker._kernels.ops.declare import (
    LAYER,
    by_rows,
    declare,
    dense,
    layer,
    named,
    native,
    require,
)
from stoker._kernels.ops.turn import contiguous
from stoker._torch.symbols import is_surely_contiguous, surely


@declare("linear", f"Tensor Tensor? SymInt {LAYER}")
def _linear_result(x: Tensor, *fields: Any) -> Tensor:
    return x.new_empty((x.shape[0], fields[5]))


@declare("experts", f"Tensor Tensor {LAYER}")
def _experts_result(x: Tensor, *fields: Any) -> Tensor:
    return x.new_empty((x.shape[0], fields[4]))


@declare("batched", "Tensor Tensor int")
def _batched_result(x: Tensor, weight: Tensor, layout: int) -> Tensor:
    return x.new_empty((*x.shape[:2], weight.shape[2 if layout == Layout.BY_INPUT else 1]))


def _linear(x: Tensor, weight: Tensor, live: Tensor | None = None, **facts: Any) -> Any:
    """With `sequences`, x is the rows of that batch."""
    require(live is None or live.numel() == x.shape[0])
    length = 0
    if (sequences := facts.get("sequences")) is not None:
        require(sequences.shape[0] * (length := sequences.shape[1]) == x.shape[0])
    return native.linear(contiguous(x), dense(live), length, *_layer(x, weight, facts))


def _experts(x: Tensor, weight: Tensor, ends: Tensor, **facts: Any) -> Any:
    require(ends.shape[0] == facts["count"])
    return native.experts(contiguous(x), dense(ends), *_layer(x, weight, facts))


def _layer(x: Tensor, weight: Tensor, facts: Mapping[str, Any]) -> tuple[Any, ...]:
    """The weight is [..., depth, n], unless its `layout` says that it is packed."""
    if "layout" in facts:
        layout, depth, n = facts["layout"], facts["depth"], facts["n"]
    else:
        depth, n = weight.shape[-2:]
        layout = Layout.BY_OUTPUT if is_surely_contiguous(weight.mT) else Layout.BY_INPUT
        weight = weight.mT if layout == Layout.BY_OUTPUT else weight
    require(x.shape[1] == depth)
    return layer(weight, layout, facts, (x.shape[0], n))


def _batched(x: Tensor, weight: Tensor) -> Any:
    require(x.shape[::2] == weight.shape[:2])
    x = x if x.stride(2) == 1 else contiguous(x)
    if surely(weight.stride(1) == 1):
        return native.batched(x, weight.mT, int(Layout.BY_OUTPUT))
    return native.batched(x, by_rows(weight), int(Layout.BY_INPUT))


def _has_tokens(tensor: Tensor, live: Tensor, dim: int) -> Tensor:
    batch, length = live.shape
    sizes = tensor.shape
    require((sizes[0], sizes[dim]) == (batch, length) if dim else sizes[0] == batch * length)
    return tensor


LINEAR, EXPERTS, BATCHED = named(_linear), named(_experts), named(_batched)
# Its first operand, which has the tokens of the second along a dimension.
HAS_TOKENS = named(_has_tokens)
