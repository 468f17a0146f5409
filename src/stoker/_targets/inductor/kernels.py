"""stoker's own operators (native/kernels.h), as passes name them and as Inductor sees them."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stoker._torch.recurrent import operators as recurrent
from stoker._torch.symbols import is_surely_contiguous

# The colon keeps these names off the allow-list, so only a pass can put them in a graph.
LINEAR, CONVOLVE, ATTEND = "kernel:linear", "kernel:convolve", "kernel:attend"
APPEND = "kernel:append"
# A recurrent layer as clients send it, and one whose weights are packed.
RNN, PACKED_RNN = "stoker.rnn.default", "kernel:recur"
# The width of a packed panel, as in native/vector.h. Passes use the kernels on these platforms.
PANELS = {"x86-64-v3": 16, "x86-64-v4": 32}
# What a graph may compute in. The kernels themselves take and give float32.
DTYPES = (torch.float32, torch.bfloat16)
NAMESPACE = "stoker_kernel"


class Layout(enum.IntEnum):
    """As in native/product.h."""

    BY_OUTPUT = 0
    BY_INPUT = 1
    PACKED = 2
    WINOGRAD = 3


_library = torch.library.Library(NAMESPACE, "DEF")
_ops: Any = getattr(torch.ops, NAMESPACE)
_PRODUCT = (
    "Tensor x, Tensor weight, int layout, int n, Tensor? scale, Tensor? shift, Tensor? residual,"
    " bool relu, bool has_no_sign"
)


def declare(schema: str) -> Callable[[Callable[..., Any]], None]:
    """Declares an operator whose arguments are the C++ function's, and takes its fake kernel."""
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,))

    def register(fake: Callable[..., Any]) -> None:
        torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)

    return register


@declare(f"linear({_PRODUCT}) -> Tensor")
def _linear_result(x: Tensor, weight: Tensor, layout: int, n: int, *_: Any) -> Tensor:
    return x.new_empty((x.shape[0], n))


@declare(f"convolve({_PRODUCT}, int[] geometry) -> Tensor")
def _convolve_result(x: Tensor, weight: Tensor, layout: int, n: int, *rest: Any) -> Tensor:
    sizes = []
    for dim in range(2):
        kernel, stride, pad, dilation = rest[-1][dim::2]
        sizes.append((x.shape[1 + dim] + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1)
    return x.new_empty((x.shape[0], *sizes, n))


@declare("append(Tensor start, Tensor end, int dim) -> Tensor")
def _append_result(start: Tensor, end: Tensor, dim: int) -> Tensor:
    sizes, strides, position = list(start.shape), [0] * start.dim(), 1
    sizes[dim] += end.shape[dim]
    for other in (*(d for d in reversed(range(start.dim())) if d != dim), dim):
        strides[other], position = position, position * sizes[other]
    return start.new_empty_strided(sizes, strides)


@declare(
    "attend(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float scale, float cap,"
    " float fill, bool is_softmax) -> Tensor"
)
def _attend_result(query: Tensor, *_: Any) -> Tensor:
    batch, heads, length, size = query.shape
    return query.new_empty((batch, length, heads, size))


@declare(
    "recur(Tensor x, Tensor? batch_sizes, Tensor h, Tensor? c, int mode, int layout, "
    + ", ".join(f"Tensor? weight{place}" for place in range(10))
    + ") -> (Tensor, Tensor, Tensor)"
)
def _recur_result(x: Tensor, batch_sizes: Any, h: Tensor, c: Tensor | None, *_: Any) -> Any:
    return recurrent.layer_results(x, h, c)


def dense(tensor: Tensor | None) -> Tensor | None:
    # Asking `contiguous` would put a guard on every size that could be 1.
    if tensor is None or is_surely_contiguous(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _linear(x: Tensor, weight: Tensor, layout: int, n: int, depth: int, **end: Any) -> Any:
    _require(x.shape[1] == depth)
    epilogue = (dense(end.get("scale")), dense(end.get("shift")), None, "relu" in end)
    return _ops.linear(dense(x), dense(weight), layout, n, *epilogue, "no_sign" in end)


def _convolve(
    x: Tensor, weight: Tensor, layout: int, n: int, depth: int, geometry: Sequence[int], **end: Any
) -> Any:
    def channels_last(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else dense(tensor.permute(0, 2, 3, 1))

    _require(x.shape[1] * geometry[0] * geometry[1] == depth)
    residual = channels_last(end.get("residual"))
    epilogue = (dense(end.get("scale")), dense(end.get("shift")), residual, "relu" in end)
    out = _ops.convolve(
        channels_last(x), dense(weight), layout, n, *epilogue, "no_sign" in end, geometry
    )
    _require(residual is None or residual.shape == out.shape)
    return out.permute(0, 3, 1, 2)


def _append(start: Tensor, end: Tensor, dim: int) -> Any:
    sizes = enumerate(zip(start.shape, end.shape, strict=True))
    _require(all(other == dim or ours == theirs for other, (ours, theirs) in sizes))
    return _ops.append(start, end, dim)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **facts: Any) -> Any:
    def by_rows(tensor: Tensor) -> Tensor:
        return tensor if tensor.stride(-1) == 1 else tensor.contiguous()

    _require(key.shape == value.shape and query.shape[::3] == key.shape[::3])
    _require(query.shape[1] % key.shape[1] == 0 and key.shape[2] > 0)
    if mask is not None:
        mask = by_rows(mask.expand(*mask.shape[:-1], key.shape[2]))
        mask = mask.expand(*query.shape[:3], key.shape[2])
    if (scale := facts["scale"]) is None:
        scale = 1 / math.sqrt(int(query.shape[3]))
    numbers = map(float, (scale, facts.get("cap", 0), facts.get("fill", -math.inf)))
    is_softmax = facts.get("is_softmax", False)
    rest = facts.get("causal", False), *numbers, is_softmax
    result = _ops.attend(*map(by_rows, (query, key, value)), mask, *rest).transpose(1, 2)
    # A product's result is contiguous, and later views rely on that.
    return dense(result) if is_softmax else result


def recur(
    x: Tensor,
    batch_sizes: Tensor | None,
    h: Tensor,
    c: Tensor | None,
    weights: Sequence[Tensor],
    mode: str,
    bias: bool,
    bidirectional: bool,
    layout: Layout = Layout.BY_OUTPUT,
) -> Any:
    def taken(tensor: Tensor | None) -> Tensor | None:
        is_packed = layout == Layout.PACKED and any(tensor is w and w.dim() > 1 for w in weights)
        widens = tensor is not None and tensor.dtype == torch.bfloat16 and not is_packed
        return dense(tensor.float() if tensor is not None and widens else tensor)

    # Five places for each direction: two weights, two biases and a projection.
    places: list[Tensor | None] = []
    each = len(weights) // (1 + bidirectional)
    for own in (weights[:each], weights[each:]):
        places += [*own[:2], *[None] * (0 if bias else 2), *own[2:], *[None] * 5][:5]
    tensors = map(taken, (x, batch_sizes, h, c))
    results = _ops.recur(*tensors, recurrent.MODES.index(mode), int(layout), *map(taken, places))
    return tuple(result.to(x.dtype) for result in results)


def _require(condition: Any) -> None:
    """Passes see only the hinted sizes. Looking at a symbolic condition makes it a guard."""
    if not condition:
        raise RuntimeError("the sizes of a kernel's operands do not match")


FUNCTIONS: dict[str, Callable[..., Any]] = {
    LINEAR: _linear,
    CONVOLVE: _convolve,
    ATTEND: _attend,
    APPEND: _append,
    PACKED_RNN: functools.partial(recur, layout=Layout.PACKED),
}
