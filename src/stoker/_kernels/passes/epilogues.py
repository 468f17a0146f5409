"""The pass that moves scales, shifts, residuals and activations into the kernel before them."""

import math
from typing import Any, NamedTuple

import torch

from stoker._kernels.draft import PERMUTE, RESHAPES, TURNS, Draft, Value
from stoker._kernels.ops.convolve import CONVOLVE, DEPTHWISE, OVERLAP
from stoker._kernels.ops.declare import SHAPED_LIKE
from stoker._kernels.ops.enlarge import ENLARGE
from stoker._kernels.ops.linear import LINEAR
from stoker._kernels.ops.norms import GROUP_NORM
from stoker._kernels.ops.turn import CONTIGUOUS
from stoker._kernels.passes import layouts

_BATCH_NORM = "aten._native_batch_norm_legit_no_training.default"
_KERNELS = (LINEAR, CONVOLVE, DEPTHWISE, OVERLAP, ENLARGE, GROUP_NORM)
_SQUEEZE, _CLONE = "aten.squeeze.dim", "aten.clone.default"
_SAME = (_CLONE, CONTIGUOUS, SHAPED_LIKE)
_PLAIN = {"sigmoid": "sigmoid", "silu": "silu", "hardswish": "hard_swish"}


def activation_of(call: Value) -> tuple[str, float, float] | None:
    """As kernels take it."""
    name, rest = call.op.removeprefix("aten.").removesuffix(".default"), call.args[1:]
    if name == "gelu":
        return ("tanh_gelu" if call.kwargs.get("approximate") == "tanh" else "gelu", 0.0, 0.0)
    if call.kwargs or not all(type(number) in (int, float) for number in rest):
        return None
    if name in ("relu", "hardtanh"):
        low, high = (0, math.inf) if name == "relu" else (*rest, *(-1, 1)[len(rest) :])
        return ("clamp", float(low), float(high)) if low <= high else None
    if name == "leaky_relu":
        return (name, float((*rest, 0.01)[0]), 0.0)
    return (_PLAIN[name], 0.0, 0.0) if name in _PLAIN else None


class _Path(NamedTuple):
    """A kernel's result, and the steps that rearrange it. Nothing else uses any of them."""

    kernel: Value
    steps: list[Value]

    def has(self, *parts: str) -> bool:
        return bool(self.kernel.kwargs.keys() & parts)

    def order(self) -> list[int] | None:
        """The dimensions of the last step, as they lie in the kernel's memory. None unless the
        innermost is surely the kernel's channels."""
        order, is_turned = list(range(self.kernel.example.dim())), False
        for step in self.steps:
            rank = step.example.dim()
            if step.op in TURNS:
                dims = _permutation(step)
                order, is_turned = [dims.index(dim) for dim in order], True
            elif step.op not in _SAME:
                keeps = (
                    step.args[1] in range(rank) and len(order) > rank
                    if step.op == _SQUEEZE
                    else step.args[1][-1:] == (self.kernel.kwargs["n"],)
                )
                if is_turned or not keeps:
                    return None
                order = list(range(rank))
        return order


def _permutation(step: Value) -> list[int]:
    rank = step.example.dim()
    if step.op == PERMUTE:
        return [dim % rank for dim in step.args[1]]
    a, b = (dim % rank for dim in step.args[1:])
    return [b if dim == a else a if dim == b else dim for dim in range(rank)]


def _changes_nothing(call: Value) -> bool:
    """As dropout in eval mode does."""
    by_one = call.op in ("aten.div.Tensor", "aten.mul.Tensor") and call.args[1] in (1, 1.0)
    return (call.op == _CLONE or by_one) and not call.kwargs


class _Fusion:
    def __init__(self, draft: Draft, any_layout: bool) -> None:
        self.draft, self.any_layout = draft, any_layout

    def rule(self, call: Value) -> Value | None:
        if not torch.is_tensor(call.example) or call.example.dtype != torch.float32:
            return None
        if activation := activation_of(call):
            path = self._path(call.args[0], call)
            fits = path and not path.has("activation")
            return self._fused(call, path, activation=activation) if path and fits else None
        if call.op == "operator.getitem" and call.args[1] == 0 and call.args[0].op == _BATCH_NORM:
            return self._normalised(call, call.args[0])
        if call.op in ("aten.add.Tensor", "aten.mul.Tensor") and not call.kwargs:
            for own, other in (call.args, call.args[::-1]):
                if (path := self._path(own, call)) and (fused := self._with(call, path, other)):
                    return fused
        return None

    def _path(self, value: Any, user: Value) -> _Path | None:
        if not isinstance(value, Value) or not torch.is_tensor(value.example):
            return None
        if not self.any_layout and value.example.stride() != user.example.stride():
            return None
        steps: list[Value] = []
        while self.draft.uses[value] <= 1:
            if value.op in _KERNELS:
                return _Path(value, steps[::-1])
            if not _changes_nothing(value):
                if value.op not in (*RESHAPES, *TURNS, _SQUEEZE, *_SAME):
                    break
                steps.append(value)
            value = value.args[0]
        return None

    def _with(self, call: Value, path: _Path, other: Any) -> Value | None:
        order, shape, draft = path.order(), call.example.shape, self.draft
        own = (path.steps or [path.kernel])[-1].example
        if not (order and isinstance(other, Value) and torch.is_tensor(other.example)):
            return None
        if own.shape != shape or other.example.dtype != torch.float32:
            return None
        n, sizes = path.kernel.kwargs["n"], other.example.shape
        by_channel = [n if dim == order[-1] else 1 for dim in range(len(shape))]
        if other.fixed and [*[1] * (len(shape) - len(sizes)), *sizes] == by_channel:
            if path.has("residual", "activation"):
                return None
            part = "scale" if "mul" in call.op else "shift"
            return self._scaled(call, path, **{part: draft.reshaped(other, n)})
        if "mul" in call.op or sizes != shape or path.has("residual"):
            return None
        # Where the result goes back to its traced layout, the residual would have to come from it.
        if any(step.op == CONTIGUOUS for step in path.steps):
            return None
        if not self.any_layout and other.example.stride() != call.example.stride():
            return None
        facts: dict[str, Any] = {"adds_last": True} if path.has("activation") else {}
        is_turned = order != sorted(order)
        facts["residual"] = draft.call("permute", other, tuple(order)) if is_turned else other
        return self._fused(call, path, other if draft.graph.symbols else None, **facts)

    def _normalised(self, call: Value, norm: Value) -> Value | None:
        """BatchNorm as a scale and a shift."""
        draft, (x, weight, bias, mean, variance, _, epsilon) = self.draft, norm.args
        path = self._path(x, call)
        if not path or draft.uses[norm] != 1 or path.has("residual", "activation"):
            return None
        n, given = path.kernel.kwargs["n"], norm.operands()[1:]
        if not all(each.fixed and each.is_float32(1) and len(each.example) == n for each in given):
            return None
        if (path.order() or [0])[-1] != 1:
            return None
        scale = draft.call("rsqrt", draft.call("add.Tensor", variance, epsilon))
        scale = draft.call("mul.Tensor", scale, weight) if weight else scale
        return self._scaled(call, path, draft.call("neg", mean), scale, bias)

    def _scaled(
        self,
        call: Value,
        path: _Path,
        offset: Value | None = None,
        scale: Value | None = None,
        shift: Value | None = None,
    ) -> Value:
        """The kernel, followed by (x + offset) * scale + shift."""

        def both(op: str, first: Value | None, second: Value | None) -> Value | None:
            return self.draft.call(op, first, second) if first and second else first or second

        own = both("add.Tensor", path.kernel.kwargs.get("shift"), offset)
        facts = {
            "scale": both("mul.Tensor", path.kernel.kwargs.get("scale"), scale),
            "shift": both("add.Tensor", own and both("mul.Tensor", own, scale), shift),
        }
        return self._fused(call, path, None, **{name: v for name, v in facts.items() if v})

    def _fused(self, call: Value, path: _Path, like: Value | None = None, **more: Any) -> Value:
        draft, kernel = self.draft, path.kernel
        example = layouts.dense_like(call, tuple(kernel.example.shape))
        value = draft.call_as(example, kernel.op, *kernel.args, **kernel.kwargs | more)
        for step in path.steps:
            example = call.example.as_strided(step.example.shape, step.example.stride(), 0)
            value = draft.call_as(example, step.op, value, *step.args[1:], **step.kwargs)
        return draft.call_as(value.example, SHAPED_LIKE, value, like) if like else value


def fuse_epilogues(draft: Draft, any_layout: bool) -> None:
    draft.rewrite(_Fusion(draft, any_layout).rule)
