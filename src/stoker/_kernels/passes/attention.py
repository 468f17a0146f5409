"""Passes that give attention to stoker's kernel, and let its caches grow in place."""

import math
from collections.abc import Callable
from typing import Any

import torch

from stoker._errors import BuildError
from stoker._fx import names
from stoker._graph.model import Tensor
from stoker._kernels.draft import RESHAPES, Draft, Value, values_in
from stoker._kernels.ops.attention import APPEND, ATTEND, ATTEND_BACKWARD
from stoker._kernels.ops.declare import DTYPES
from stoker._kernels.passes.products import LEAST_WORK, Target, is_taken

ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"
_GRADIENTS = "aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
_SAME = ("aten.clone.default", "aten.alias.default", "aten.detach.default")
_WHOLE = (0, 2**63 - 1)


def grow_caches(draft: Draft, any_layout: bool) -> None:
    """An input that `grows` comes with any strides, so nothing but `append` may read it."""
    pairs = zip(draft.inputs, draft.specs)
    caches = {value for value, spec in pairs if isinstance(spec, Tensor) and spec.grows}

    def rule(call: Value) -> Value | None:
        if call.op != "aten.cat.default" or call.args[0][0] not in caches:
            return None
        (past, more), dim = call.args[0], (*call.args, 0)[1] % call.example.dim()
        more = draft.cast(more, names.enum_name(past.example.dtype))
        longer = draft.call_as(call.example, APPEND, past, more, dim)
        return longer if any_layout else draft.dense(longer)

    draft.rewrite(rule)
    readers = (call for call in draft.calls if caches.intersection(call.operands()))
    if any(call.op not in (APPEND, "aten.sym_size.int") for call in readers):
        raise BuildError("an input that grows is used for more than being extended")


def lower_attention(draft: Draft, target: Target, in_model: bool) -> None:
    """torch's own kernel, and attention that is written out as two products around a softmax.

    In bfloat16 the kernel is more exact than eager's, so outside a model it would only look wrong.
    """

    def rule(call: Value) -> Value | None:
        found = None if call.fixed else _fused(draft, call) or _written_out(draft, call)
        if found is None or not (in_model or call.example.dtype == torch.float32):
            return None
        query, key, value, mask, facts = found
        if not all(is_taken(each, 4) for each in (query, key, value)):
            return None
        q, k, v = query.example, key.example, value.example
        if (
            (k.shape, k.dtype) != (v.shape, v.dtype)
            or q.shape[::3] != k.shape[::3]
            or not k.numel()
        ):
            return None
        if q.shape[1] % k.shape[1] or (mask and not _is_mask(mask, (*q.shape[:3], k.shape[2]))):
            return None
        if target.leaves_to_torch(query, q.shape[2]):
            return None
        shared = _before_repeating(key), _before_repeating(value)
        if shared[0].example.shape == shared[1].example.shape:
            key, value = shared
        if mask and mask.example.dtype != torch.bool:
            mask = draft.cast(mask, "float32")
        operands = draft.cast(query, "float32"), key, value, mask
        facts["format"] = names.enum_name(k.dtype)
        result = draft.call_as(call.example.float(), ATTEND, *operands, **facts)
        return draft.cast(result, names.enum_name(q.dtype))

    draft.rewrite(_size_of_a_view)
    draft.rewrite(rule)


def lower_gradients(draft: Draft) -> None:
    """Those of torch's own kernel."""

    def rule(call: Value) -> Value | None:
        if call.op != _GRADIENTS or not all(each.is_float32(4) for each in call.args[:5]):
            return None
        gradient, query, key, value, result, sums, dropout, causal = call.args
        mask, scale = call.kwargs.get("attn_mask"), call.kwargs.get("scale")
        q, k = query.example, key.example
        if dropout or values_in([causal, scale]) or k.shape != value.example.shape:
            return None
        if q.numel() * k.shape[2] < LEAST_WORK or q.shape[::3] != k.shape[::3]:
            return None
        if mask and not (
            mask.example.dtype == q.dtype and _is_mask(mask, (*q.shape[:3], k.shape[2]))
        ):
            return None
        operands = query, key, value, mask, result, gradient, sums
        is_as_traced = all(each.transpose(1, 2).is_contiguous() for each in call.example)
        facts = {"causal": bool(causal), "scale": scale}
        return (
            draft.call_as(call.example, ATTEND_BACKWARD, *operands, **facts)
            if is_as_traced
            else None
        )

    draft.rewrite(rule)


# The query, the keys, the values, the mask and the kernel's other arguments.
_Found = tuple[Value, Value, Value, Value | None, dict[str, Any]]


def _size_of_a_view(call: Value) -> Value | None:
    """Asking the scores for a size that they were given would keep them alive."""
    is_asked = call.op == "aten.sym_size.int" and call.args[0].op in RESHAPES
    size = call.args[0].args[1][call.args[1]] if is_asked else None
    return size if isinstance(size, Value) and size.example == call.example else None


def _fused(draft: Draft, call: Value) -> _Found | None:
    """Its second result, which only a backward graph needs, has to be unused."""
    if call.op != "operator.getitem" or call.args[1] != 0:
        return None
    whole = call.args[0]
    if whole.op != ATTENTION or draft.uses[whole] != 1 or not is_taken(call, 4):
        return None
    given = dict(zip(("dropout_p", "is_causal"), whole.args[3:])) | whole.kwargs
    mask, causal, scale = (given.get(name) for name in ("attn_mask", "is_causal", "scale"))
    if given.get("dropout_p") or values_in([causal, scale]):
        return None
    if mask and mask.op == "aten.where.self" and [*map(_number, mask.args[1:])] == [0, -math.inf]:
        mask = mask.args[0]
    query, key, value = whole.args[:3]
    return query, key, value, mask, {"causal": bool(causal), "scale": scale}


def _written_out(draft: Draft, call: Value) -> _Found | None:
    """softmax(mask(cap(scale(query @ key.mT)))) @ value, where nothing else uses the scores."""
    if not (blend := _batched_product(call)):
        return None
    chain = [call.args[0]]

    def back(value: Value) -> Value:
        """Past what changes no value."""
        while value.op in _SAME or (_is_cast(value) and call.example.dtype == torch.bfloat16):
            chain.append(value)
            value = value.args[0]
        chain.append(value)
        return value

    def scaled(value: Value) -> tuple[Value, float]:
        factor = 1.0
        while value.op in ("aten.mul.Tensor", "aten.div.Tensor") and not value.kwargs:
            if type(number := value.args[1]) not in (int, float) or not number:
                break
            factor *= number if "mul" in value.op else 1 / number
            value = back(value.args[0])
        return value, factor

    weights, value = blend
    softmax = back(weights)
    if softmax.op != "aten._softmax.default" or softmax.args[1] not in (-1, 3):
        return None
    scores, masked, facts = back(softmax.args[0]), None, dict[str, Any](is_softmax=True)
    if found := _masking(draft, scores):
        inner, masked, facts["fill"] = found
        scores = back(inner)
    scores, facts["scale"] = scaled(scores)
    if scores.op == "aten.tanh.default":
        facts["cap"] = facts["scale"]
        scores, facts["scale"] = scaled(back(scores.args[0]))
    if not (match := _batched_product(scores)) or scores.example.shape != weights.example.shape:
        return None
    query, turned = match
    if any(draft.uses[each] != 1 for each in (*chain, scores.args[0])):
        return None
    if not is_taken(query, 4) or turned.example.shape[:2] != query.example.shape[:2]:
        return None
    swaps = turned.op == "aten.transpose.int" and {dim % 4 for dim in turned.args[1:]} == {2, 3}
    if not swaps or value.example.shape[:2] != query.example.shape[:2]:
        return None
    return query, turned.args[0], value, masked and masked(), facts


def _masking(draft: Draft, call: Value) -> tuple[Value, Callable[[], Value], float] | None:
    """The scores, what makes their mask, and what the hidden ones become."""
    if call.op == "aten.add.Tensor" and not call.kwargs and isinstance(call.args[1], Value):
        if torch.is_tensor(added := call.args[1].example) and added.is_floating_point():
            return call.args[0], lambda: call.args[1], 0
    elif call.op == "aten.masked_fill.Scalar" and type(call.args[2]) in (int, float):
        return call.args[0], lambda: draft.call("logical_not", call.args[1]), call.args[2]
    elif call.op == "aten.where.self" and (fill := _number(call.args[2])) is not None:
        return call.args[1], lambda: call.args[0], fill
    return None


def _batched_product(call: Value) -> tuple[Value, Value] | None:
    """The operands of a `matmul` of two 4-D tensors, which torch traces as a `bmm` among views."""
    if call.op not in RESHAPES or call.args[0].op != "aten.bmm.default" or not is_taken(call, 4):
        return None
    operands = []
    for flat in call.args[0].args:
        if flat.op not in RESHAPES or not is_taken(whole := flat.args[0], 4):
            return None
        if whole.example.shape != (*call.example.shape[:2], *flat.example.shape[1:]):
            return None
        whole = whole.args[0] if whole.op == "aten.clone.default" else whole
        if whole.op != "aten.expand.default" or whole.args[0].example.shape != whole.example.shape:
            return None
        operands.append(whole.args[0])
    return operands[0], operands[1]


def _before_repeating(heads: Value) -> Value:
    """Keys or values as they were before each head was repeated for its group."""
    steps = [heads]
    for ops in (
        RESHAPES,
        ["aten.clone.default"],
        ["aten.expand.default"],
        ["aten.unsqueeze.default"],
    ):
        if steps[-1].op not in ops:
            # One head is repeated without a copy.
            if ops == ["aten.clone.default"]:
                continue
            return heads
        inner = steps[-1].args[0]
        while _is_whole_slice(inner):
            inner = inner.args[0]
        steps.append(inner)
    expanded, shared = steps[1].example.shape, steps[-1].example.shape
    batch, count, *rest = heads.example.shape
    if len(expanded) != 5 or steps[-2].args[1] not in (2, -3) or len(shared) != 4:
        return heads
    repeats = (batch, shared[1], count // shared[1], *rest)
    return steps[-1] if expanded == repeats and shared == (*repeats[:2], *rest) else heads


def _is_whole_slice(call: Value) -> bool:
    return call.op == "aten.slice.Tensor" and call.args[2:] == _WHOLE


def _is_cast(call: Value) -> bool:
    return call.op == "aten._to_copy.default" and all(is_taken(v, 4) for v in (call, call.args[0]))


def _number(call: Any) -> Any:
    is_number = isinstance(call, Value) and call.op == "aten.scalar_tensor.default"
    return call.args[0] if is_number and type(call.args[0]) in (int, float) else None


def _is_mask(mask: Value, scores: tuple[int, ...]) -> bool:
    if not any(mask.is_one_of((torch.bool, *DTYPES), rank) for rank in (1, 2, 3, 4)):
        return False
    return all(size in (1, whole) for size, whole in zip(mask.example.shape[::-1], scores[::-1]))
