"""Rules for convolutions, pooling and attention, which torch does not decompose."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stoker._errors import UnsupportedError
from stoker._targets.mlir.basic import first_extreme, refuse_padded, spread
from stoker._targets.mlir.indexing import along
from stoker._targets.mlir.recorder import Recorder, composite

aten = torch.ops.aten


def _each(given: Sequence[Any] | int, rank: int) -> list[int]:
    listed = [given] if isinstance(given, int) else [int(n) for n in given]
    return listed * (rank // len(listed))


def _padded(x: Tensor, lows: Sequence[Any], highs: Sequence[Any], fill: float = 0) -> Tensor:
    pads = [n for pair in zip(reversed(lows), reversed(highs)) for n in pair]
    return aten.constant_pad_nd(x, pads, fill)  # type: ignore[no-any-return]


def _positions(x: Tensor, window: Sequence[int], steps: Any, dilation: Any) -> list[Any]:
    spans = zip(x.shape[-len(window) :], window, steps, dilation)
    return [(size - gap * (taps - 1) - 1) // step + 1 for size, taps, step, gap in spans]


def _windows(
    recorder: Recorder, x: Tensor, window: Sequence[int], steps: Any, dilation: Any
) -> Tensor:
    """Each tap's view of x, stacked in a new dimension before the spatial ones."""
    counts, views = _positions(x, window, steps, dilation), []
    refuse_padded(*x.shape[-len(window) :])
    if not recorder.convolves and max(*window, *steps) > 1:
        sizes, more = (
            [*x.shape[: -len(window)], *window, *counts],
            {"steps": steps, "dilation": dilation},
        )
        taps = recorder.tensor(recorder.add("windows", [recorder.value(x)], x.dtype, sizes, **more))
        return taps.flatten(-2 * len(window), -len(window) - 1)
    for tap in itertools.product(*map(range, window)):
        view = x
        for dim, (at, count, step, gap) in enumerate(zip(tap, counts, steps, dilation), -len(tap)):
            view = aten.slice(view, dim, at * gap, at * gap + (count - 1) * step + 1, step)
        views.append(view)
    return torch.stack(views, -len(window) - 1)


def _columns(
    recorder: Recorder, x: Tensor, window: Sequence[int], steps: Any, dilation: Any, groups: int
) -> Tensor:
    """[groups][channels and taps][batch and positions]"""
    taps = _windows(recorder, x, window, steps, dilation).movedim(0, 2)
    return taps.reshape(groups, x.shape[1] // groups * math.prod(window), math.prod(taps.shape[2:]))


def _convolve(
    recorder: Recorder, x: Tensor, filters: Tensor, steps: Any, dilation: Any, groups: int
) -> Tensor:
    n, window = filters.shape[0], [int(size) for size in filters.shape[2:]]
    counts = _positions(x, window, steps, dilation)
    refuse_padded(*x.shape[1:])
    if recorder.convolves:
        operands, sizes = [recorder.value(x), recorder.value(filters)], [x.shape[0], n, *counts]
        more = {"steps": steps, "dilation": dilation, "groups": groups}
        return recorder.tensor(recorder.add("convolve", operands, x.dtype, sizes, **more))
    # IREE's matrix product is several times faster than its convolution.
    rows, columns = (
        filters.reshape(groups, n // groups, -1),
        _columns(recorder, x, window, steps, dilation, groups),
    )
    product = rows[0] @ columns[0] if groups == 1 else rows @ columns
    return product.reshape(n, x.shape[0], *counts).transpose(0, 1)


def _transposed(
    recorder: Recorder,
    x: Tensor,
    filters: Tensor,
    sizes: Any,
    steps: Any,
    pads: Any,
    dilation: Any,
    groups: int,
) -> Tensor:
    """What a convolution with these filters passes back to an input of these spatial sizes."""
    rank, window = len(steps), filters.shape[2:]
    spaced = [(size - 1) * step + 1 for size, step in zip(x.shape[2:], steps)]
    if max(steps) > 1:
        x = spread(recorder, x, spaced, [0] * rank, steps, 0)
    lows = [gap * (taps - 1) - pad for taps, pad, gap in zip(window, pads, dilation)]
    x = _padded(x, lows, [size + pad - given for size, pad, given in zip(sizes, pads, spaced)])
    turned = filters.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return _convolve(
        recorder, x, turned.flip(list(range(2, 2 + rank))), [1] * rank, dilation, groups
    )


def _widened(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors]


@composite("convolution")
def _convolution(
    recorder: Recorder, given: Tensor, filters: Tensor, bias: Any, *how: Any
) -> Tensor:
    rank, (transposed, extra, groups) = filters.dim() - 2, how[3:]
    steps, pads, dilation = (_each(part, rank) for part in how[:3])
    if not given.is_floating_point():
        raise UnsupportedError("it convolves only floats")
    x, filters = _widened(given, filters)
    if transposed:
        parts = zip(x.shape[2:], filters.shape[2:], steps, pads, dilation, _each(extra, rank))
        sizes = [(n - 1) * s - 2 * p + d * (k - 1) + more + 1 for n, k, s, p, d, more in parts]
        out = _transposed(recorder, x, filters, sizes, steps, pads, dilation, int(groups))
    else:
        out = _convolve(recorder, _padded(x, pads, pads), filters, steps, dilation, int(groups))
    return (out if bias is None else out + bias[(..., *[None] * rank)]).to(given.dtype)


@composite("convolution_backward")
def _convolution_backward(recorder: Recorder, *args: Any) -> Any:
    (grad, x, filters), (transposed, _, groups, wanted) = _widened(*args[:3]), args[7:]
    rank, groups = filters.dim() - 2, int(groups)
    steps, pads, dilation = (_each(part, rank) for part in args[4:7])
    # A transposed convolution's input is a plain one's output.
    large, small = (grad, x) if transposed else (x, grad)
    found: list[Any] = [None, None, grad.sum([0, *range(2, 2 + rank)]) if wanted[2] else None]
    if wanted[0] and transposed:
        found[0] = _convolve(recorder, _padded(grad, pads, pads), filters, steps, dilation, groups)
    elif wanted[0]:
        found[0] = _transposed(recorder, grad, filters, x.shape[2:], steps, pads, dilation, groups)
    if wanted[1]:
        window = [int(size) for size in filters.shape[2:]]
        columns = _columns(recorder, _padded(large, pads, pads), window, steps, dilation, groups)
        rows = small.transpose(0, 1).reshape(groups, filters.shape[0] // groups, columns.shape[2])
        found[1] = (rows @ columns.transpose(1, 2)).reshape(filters.shape)
    return [None if each is None else each.to(args[1].dtype) for each in found]


def _pooled(
    recorder: Recorder,
    x: Tensor,
    window: Any,
    steps: Any,
    pads: Any,
    dilation: Any,
    ceil: bool,
    fill: float,
) -> Tensor:
    highs = []
    for size, taps, step, pad, gap in zip(x.shape[-2:], window, steps, pads, dilation):
        span = gap * (taps - 1) + 1
        count = (size + 2 * pad - span + (step - 1) * ceil) // step + 1
        # A last window must start inside the input or its first padding.
        if ceil and (count - 1) * step >= size + pad:
            count -= 1
        highs.append((count - 1) * step + span - size - pad if ceil else pad)
    return _windows(recorder, _padded(x, pads, highs, fill), window, steps, dilation)


@composite("max_pool2d_with_indices")
def _max_pool(
    recorder: Recorder,
    x: Tensor,
    window: Any,
    steps: Any = (),
    pads: Any = 0,
    dilation: Any = 1,
    ceil: bool = False,
) -> Any:
    window, steps, pads, dilation = (_each(n, 2) for n in (window, steps or window, pads, dilation))
    if not x.is_floating_point():
        raise UnsupportedError("it pools only floats")
    best, tap = first_extreme(
        torch.amax, _pooled(recorder, x, window, steps, pads, dilation, ceil, -math.inf), -3
    )
    row, column = (
        (along(best.shape[dim - 2], dim, 2) * steps[dim] - pads[dim] + at * dilation[dim]).clamp(
            min=0
        )
        for dim, at in enumerate((tap // window[1], tap % window[1]))
    )
    return best, row * x.shape[-1] + column


@composite("max_pool2d_with_indices_backward")
def _max_pool_backward(_: Recorder, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    flat = torch.zeros_like(x).flatten(-2).scatter_add(-1, rest[-1].flatten(-2), grad.flatten(-2))
    return flat.reshape(x.shape)


@composite("avg_pool2d")
def _average_pool(
    recorder: Recorder,
    x: Tensor,
    window: Any,
    steps: Any = (),
    pads: Any = 0,
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    window, steps, pads = (_each(n, 2) for n in (window, steps or window, pads))
    if not x.is_floating_point():
        raise UnsupportedError("it pools only floats")
    total = _pooled(recorder, _widened(x)[0], window, steps, pads, (1, 1), ceil, 0).sum(-3)
    count: Any = 1
    for dim in range(2):
        start = along(total.shape[dim - 2], dim, 2) * steps[dim] - pads[dim]
        spare = pads[dim] * counts_padding
        count = count * (
            (start + window[dim]).clamp(max=x.shape[dim - 2] + spare) - start.clamp(min=-spare)
        )
    return (total / (divisor or count)).to(x.dtype)


def _scores(query: Tensor, key: Tensor, causal: bool, mask: Any, scale: Any) -> Tensor:
    scores = query @ key.transpose(-1, -2) * scale
    if causal:
        future = torch.arange(key.shape[-2]) > torch.arange(query.shape[-2])[:, None]
        scores = scores.masked_fill(future, -math.inf)
    return scores if mask is None else scores + mask  # type: ignore[no-any-return]


def _for_each_head(query: Tensor, *shared: Tensor) -> list[Tensor]:
    copies = query.shape[1] // shared[0].shape[1]
    return _widened(
        query, *(t[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2) for t in shared)
    )


@composite("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    _: Recorder, *args: Any, attn_mask: Any = None, scale: Any = None
) -> tuple[Tensor, Tensor]:
    query, key, value = _for_each_head(*args[:3])
    scale = int(query.shape[-1]) ** -0.5 if scale is None else scale
    scores = _scores(query, key, any(args[4:]), attn_mask, scale)
    # A row that is masked out whole gives zeros.
    top = scores.amax(-1, True)
    top = top.masked_fill(top == -math.inf, 0)
    weights = (scores - top).exp()
    total = weights.sum(-1, True)
    total = total.masked_fill(total == 0, 1)
    return (weights @ value / total).to(args[0].dtype), (top + total.log()).squeeze(-1)


@composite("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(_: Recorder, *args: Any, attn_mask: Any = None, scale: Any = None) -> Any:
    (grad, out), (query, key, value) = _widened(args[0], args[4]), _for_each_head(*args[1:4])
    scale = int(query.shape[-1]) ** -0.5 if scale is None else scale
    weights = (_scores(query, key, args[7], attn_mask, scale) - args[5][..., None]).exp()
    slopes = weights * (grad @ value.transpose(-1, -2) - (grad * out).sum(-1, True)) * scale
    shared = (slopes.transpose(-1, -2) @ query, weights.transpose(-1, -2) @ grad)
    summed = (each.unflatten(1, (args[2].shape[1], -1)).sum(2) for each in shared)
    return [each.to(args[0].dtype) for each in (slopes @ key, *summed)]


@composite("_native_multi_head_attention")
def _multi_head_attention(
    _: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    size: int,
    heads: int,
    *weights: Any,
) -> Any:
    defaults: list[Any] = [None, True, True, None]
    mask, wants_weights, averages, mask_type = [*weights[4:], *defaults[len(weights) - 4 :]]
    query, key, value = (
        functional.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), weights[0].chunk(3), weights[1].chunk(3))
    )
    scores = _scores(query, key, False, None, (size // heads) ** -0.5)
    if mask is not None:
        # Type 1 masks keys by batch, and the others have the scores' last dimensions.
        mask = mask[:, None, None] if mask.dim() == 2 and mask_type == 1 else mask
        scores = scores.masked_fill(mask.bool(), -math.inf)
    shares = scores.softmax(-1)
    out = functional.linear((shares @ value).transpose(1, 2).flatten(2), *weights[2:4])
    return out, (shares.mean(1) if averages else shares) if wants_weights else None


@composite("_transformer_encoder_layer_fwd")
def _encoder_layer(recorder: Recorder, x: Tensor, size: int, heads: int, *rest: Any) -> Tensor:
    (gelu, norm_first, epsilon), (mask, mask_type) = rest[4:7], (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Any:
        more = (mask, False, False, mask_type)
        return _multi_head_attention(recorder, x, x, x, size, heads, *rest[:4], *more)[0]

    def feed(x: Tensor) -> Any:
        hidden = functional.linear(x, *rest[11:13])
        return functional.linear(functional.gelu(hidden) if gelu else hidden.relu(), *rest[13:15])

    for part, (weight, bias) in ((attend, rest[7:9]), (feed, rest[9:11])):
        if norm_first:
            x = x + part(functional.layer_norm(x, [size], weight, bias, epsilon))
        else:
            x = functional.layer_norm(x + part(x), [size], weight, bias, epsilon)
    return x


@composite(
    *(f"upsample_nearest{n}d _upsample_nearest_exact{n}d" for n in "123"),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
)
def _resized(_: Recorder, x: Tensor, sizes: Sequence[Any], *rest: Any) -> Any:
    """Eager ignores the factor of an axis that keeps or doubles its length. torch's spelling,
    which takes all other calls, does not."""
    scales = [each for each in rest if type(each) is not bool]
    for old, new, scale in zip(x.shape[2:], sizes, scales):
        if scale is not None and scale % 1 and (new == old or new == 2 * old):
            raise UnsupportedError(f"resizing an axis of {old} by {scale} is not supported")
    return NotImplemented


@composite("linspace logspace")
def _spaced(_: Recorder, *__: Any, dtype: torch.dtype | None = None, **___: Any) -> Any:
    """Eager rounds the ends and the step to the dtype, and torch's spelling does not."""
    if dtype not in (None, torch.float32, torch.float64):
        raise UnsupportedError(f"evenly spaced numbers of {dtype} are not supported")
    return NotImplemented


@composite("arange")
def _counted(_: Recorder, *__: Any, dtype: torch.dtype | None = None, **___: Any) -> Any:
    if dtype in (torch.float16, torch.bfloat16):
        raise UnsupportedError(f"a range of {dtype} is not supported")
    return NotImplemented
