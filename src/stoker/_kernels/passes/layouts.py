"""Between torch's images and the kernels', which have their channels last."""

import torch

from stoker._kernels.draft import Draft, Value
from stoker._kernels.ops.convolve import CONVOLVE, DEPTHWISE, OVERLAP
from stoker._kernels.ops.turn import CONTIGUOUS

_POOL = "aten.max_pool2d_with_indices.default"
_FORMATS = ("contiguous_format", "channels_last")
# Eager's kernels for these are fastest with channels last, and keep them so.
_RESIZE = ("aten.upsample_bilinear2d.default", "aten.upsample_bicubic2d.default")


def channels_last(draft: Draft, x: Value) -> Value:
    """An image of one or two dimensions as [batch, height, width, channels]."""
    x = uncopied(x)
    if x.example.dim() == 4:
        return draft.call("permute", x, (0, 2, 3, 1))
    return draft.call("unsqueeze", draft.call("permute", x, (0, 2, 1)), 1)


def channels_first(draft: Draft, x: Value, rank: int) -> Value:
    if rank == 4:
        return draft.call("permute", x, (0, 3, 1, 2))
    return draft.call("permute", draft.call("squeeze.dim", x, 1), (0, 2, 1))


def result_like(call: Value) -> torch.Tensor:
    """The example for a kernel whose image stands for this one. It has the same storage."""
    batch, channels, *sizes = call.example.shape
    return dense_like(call, (batch, *[1, *sizes][-2:], channels))


def dense_like(call: Value, shape: tuple[int, ...]) -> torch.Tensor:
    strides = torch.empty(shape, device="meta").stride()
    example: torch.Tensor = call.example.float().as_strided(shape, strides, 0)
    return example


def uncopied(x: Value) -> Value:
    """For a kernel that lays its operand out for itself."""
    while x.op == "aten.clone.default":
        x = x.args[0]
    return x


def traced_format(draft: Draft, call: Value) -> str | None:
    """The memory format that gives a result its traced strides at every size, if one does."""
    example = call.example
    formats = _FORMATS[: 1 + (example.dim() == 4)]
    layouts = [torch.empty_like(example, memory_format=getattr(torch, name)) for name in formats]
    found = [name for name, like in zip(formats, layouts) if like.stride() == example.stride()]
    return found[0] if len(found) == 1 or (found and not draft.graph.symbols) else None


def restored(draft: Draft, call: Value, result: Value, memory_format: str) -> Value:
    """The result that stands for a call, in the call's traced layout."""
    if memory_format == "contiguous_format":
        return draft.call_as(call.example, CONTIGUOUS, result)
    return draft.dense(result, memory_format)


def pool_with_channels_last(draft: Draft) -> None:
    """Eager's kernel finds the places of maxima ten times as fast there, and finds the same."""
    turned: set[Value] = set()

    def rule(call: Value) -> Value | None:
        if call.op == "operator.getitem" and call.args[0] in turned:
            result = draft.call_as(call.example, call.op, *call.args)
            return restored(draft, call, result, "contiguous_format")
        if call.op != _POOL or draft.uses[call] < 2 or not (x := call.args[0]).is_float32(4):
            return None
        if traced_format(draft, x) != "contiguous_format" or x.example.shape[1] < 16:
            return None
        last = channels_last(draft, x)
        image = channels_first(draft, draft.call_as(result_like(x), CONTIGUOUS, last), 4)
        turned.add(pool := draft.call_as(call.example, _POOL, image, *call.args[1:], **call.kwargs))
        return pool

    draft.rewrite(rule)


def spell_out_pooled_strides(draft: Draft) -> None:
    """torch's global pooling says with `as_strided` that its channels are last, which would pass
    for a look at memory."""

    def rule(call: Value) -> Value | None:
        if call.op != "aten.as_strided.default" or call.kwargs or len(call.args) != 3:
            return None
        mean, sizes, strides = call.args
        if mean.op != "aten.mean.dim" or draft.uses[mean] != 1 or not torch.is_tensor(call.example):
            return None
        c = sizes[1] if len(sizes) == 4 and sizes[2:] == (1, 1) else None
        is_same = mean.example.shape == call.example.shape and mean.example.is_contiguous()
        if type(c) is not int or strides != (c, 1, c, c) or not is_same:
            return None
        return draft.dense(draft.call("view", mean, sizes), "channels_last")

    draft.rewrite(rule)


def after_kernels(draft: Draft) -> set[Value]:
    """The calls that depend on an image of the kernels'."""
    found: set[Value] = set()
    for call in draft.calls:
        if call.op in (CONVOLVE, DEPTHWISE, OVERLAP) or found.intersection(call.operands()):
            found.add(call)
    return found


def keep_channels_last(draft: Draft) -> None:
    """Between kernels, a copy to the traced layout would only be undone again."""
    escaping, ours = draft.escaping(), after_kernels(draft)

    def rule(call: Value) -> Value | None:
        if call not in ours or not call.is_float32(4) or call.example.shape[1] < 16:
            return None
        x: Value = call.args[0]
        if call.op in _RESIZE:
            image = draft.dense(uncopied(x), "channels_last")
            return draft.call_as(call.example, call.op, image, *call.args[1:], **call.kwargs)
        lies_last = call.op == "aten.clone.default" and x.example.stride(1) == 1
        return x if lies_last and not call.storages() & escaping else None

    draft.rewrite(rule)
