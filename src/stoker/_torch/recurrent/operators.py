"""Packed sequences and recurrent layers as operators with no loop for a tracer to unroll.

Uncompiled, each calls eager's own kernel, and so has its speed and its errors. Sequences have
time first.
"""

import contextlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

MODES = ("RNN_TANH", "RNN_RELU", "GRU", "LSTM")
_GATES = dict(zip(MODES, (1, 1, 3, 4)))
_LAYER = (
    "Tensor x, Tensor? batch_sizes, Tensor h, Tensor? c, Tensor[] weights, str mode, bool bias,"
    " bool bidirectional"
)
_library = torch.library.Library("stoker", "FRAGMENT")
_ops: Any = torch.ops.stoker
# Each operator as calls of eager's kernels, which have second derivatives too.
EAGER = types.SimpleNamespace()


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    # Not torch.library.custom_op, whose first call imports Dynamo.
    name = _library.define(schema)
    setattr(EAGER, name, real)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"stoker::{name}", fake, lib=_library)


def _sized(count: Tensor) -> Tensor:
    """Makes a size of a value, whatever Dynamo's settings for `item()` are."""
    return count.new_empty((max(int(count), 0), 0))


def _sized_fake(count: Tensor) -> Tensor:
    env = torch.library.get_ctx()._shape_env
    size = env.create_unbacked_symint()
    torch.fx.experimental.symbolic_shapes._constrain_range_for_size(size, min=1)
    return count.new_empty((size, 0))


def _pack(x: Tensor, lengths: Tensor, rows: int, steps: int) -> tuple[Tensor, Tensor]:
    data, batch_sizes = torch._pack_padded_sequence(x, lengths, False)
    return data.contiguous(), batch_sizes


def _pack_fake(x: Tensor, lengths: Tensor, rows: int, steps: int) -> tuple[Tensor, Tensor]:
    return x.new_empty((rows, *x.shape[2:])), lengths.new_empty((steps,))


def _pad(data: Tensor, batch_sizes: Tensor, batch: int, length: int, value: float) -> Any:
    if length < len(batch_sizes):
        raise ValueError(
            "Expected total_length to be at least the length of the longest sequence in input,"
            f" but got total_length={length} and max sequence length being {len(batch_sizes)}"
        )
    return torch._pad_packed_sequence(data, batch_sizes, False, value, length)


def _pad_fake(data: Tensor, batch_sizes: Tensor, batch: int, length: int, value: float) -> Any:
    return data.new_empty((length, batch, *data.shape[1:])), batch_sizes.new_empty((batch,))


def _rnn(
    x: Tensor,
    batch_sizes: Tensor | None,
    h: Tensor,
    c: Tensor | None,
    weights: Sequence[Tensor],
    mode: str,
    bias: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """One layer. Without a cell state, the third result is empty."""
    kernel = getattr(torch, mode.lower())
    rest = (h if c is None else (h, c), weights, bias, 1, 0.0, x.requires_grad, bidirectional)
    results = kernel(x, *rest, False) if batch_sizes is None else kernel(x, batch_sizes, *rest)
    return tuple(result.contiguous() for result in (*results, x.new_empty(0))[:3])


def _rnn_fake(x: Tensor, _: Any, h: Tensor, c: Any, weights: Sequence[Tensor], *kind: Any) -> Any:
    mode, bias, bidirectional = kind
    state, hidden = h.shape[2], (h if c is None else c).shape[2]
    gates = _GATES[mode] * hidden
    shapes = [(gates, x.shape[-1]), (gates, state), *[(gates,)] * (2 * bias)]
    shapes += [(state, hidden)] * bool(state != hidden)
    if [tuple(weight.shape) for weight in weights] != shapes * (1 + bidirectional):
        raise RuntimeError("the sizes of a recurrent layer's weights do not fit its input")
    return layer_results(x, h, c)


def layer_results(x: Tensor, h: Tensor, c: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    out = x.new_empty((*x.shape[:-1], h.shape[0] * h.shape[2]))
    return out, x.new_empty(h.shape), x.new_empty(0 if c is None else c.shape)


def _rnn_backward(
    grads: Sequence[Tensor], x: Tensor, sizes: Any, h: Tensor, c: Any, weights: Any, *kind: Any
) -> list[Tensor]:
    """The gradients of x, h, any c and the weights, from running the layer again."""
    with contextlib.ExitStack() as stack:
        # An operator's kernel runs below autograd.
        for name in ("AutogradFunctionality", "ADInplaceOrView"):
            key = getattr(torch.DispatchKey, name)
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        given = [t.detach().requires_grad_() for t in _differentiable(x, h, c, weights)]
        states = given[1 : -len(weights)]
        cell = None if c is None else states[1]
        results = _rnn(given[0], sizes, states[0], cell, given[-len(weights) :], *kind)
        used = 1 + len(states)
        found = torch.autograd.grad(results[:used], given, grads[:used])
    # Copies, because both biases may get the same tensor.
    return [grad.clone(memory_format=torch.contiguous_format) for grad in found]


def _rnn_backward_fake(
    _: Any, x: Tensor, sizes: Any, h: Any, c: Any, weights: Any, *__: Any
) -> Any:
    return [tensor.new_empty(tensor.shape) for tensor in _differentiable(x, h, c, weights)]


def _differentiable(x: Tensor, h: Tensor, c: Tensor | None, weights: Any) -> list[Tensor]:
    return [x, h, *([] if c is None else [c]), *weights]


def _scan(factors: Tensor, terms: Tensor) -> Tensor:
    """Each state is the one before it times its factor, plus its term."""
    states = terms.clone(memory_format=torch.contiguous_format)
    for before, factor, state in zip(states, factors[1:], states[1:]):
        state += factor * before
    return states


_define("scan(Tensor factors, Tensor terms) -> Tensor", _scan, lambda _, x: x.new_empty(x.shape))
_define("sized(Tensor count) -> Tensor", _sized, _sized_fake)
_define(
    "pack(Tensor x, Tensor lengths, SymInt rows, SymInt steps) -> (Tensor, Tensor)",
    _pack,
    _pack_fake,
)
_define(
    "pad(Tensor data, Tensor batch_sizes, SymInt batch, SymInt length, float value)"
    " -> (Tensor, Tensor)",
    _pad,
    _pad_fake,
)
_define(f"rnn({_LAYER}) -> (Tensor, Tensor, Tensor)", _rnn, _rnn_fake)
_define(f"rnn_backward(Tensor[] grads, {_LAYER}) -> Tensor[]", _rnn_backward, _rnn_backward_fake)


def _keep_for_pack(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(output[1])
    ctx.length, ctx.batch = inputs[0].shape[:2]


def _pack_grads(ctx: Any, grad: Tensor, _: Any) -> Any:
    return _ops.pad(grad, *ctx.saved_tensors, ctx.batch, ctx.length, 0.0)[0], None, None, None


def _keep_for_pad(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(output[1])
    ctx.rows, ctx.steps = inputs[0].shape[0], inputs[1].shape[0]


def _pad_grads(ctx: Any, grad: Tensor, _: Any) -> Any:
    return _ops.pack(grad, *ctx.saved_tensors, ctx.rows, ctx.steps)[0], None, None, None, None


def _keep_for_rnn(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:4], *inputs[4])
    ctx.kind = inputs[5:]


def _rnn_grads(ctx: Any, *grads: Tensor) -> Any:
    x, sizes, h, c, *weights = ctx.saved_tensors
    found = _ops.rnn_backward(list(grads), x, sizes, h, c, weights, *ctx.kind)
    cell = None if c is None else found[2]
    return found[0], None, found[1], cell, found[-len(weights) :], None, None, None


for _name, _grads, _keep in (
    ("pack", _pack_grads, _keep_for_pack),
    ("pad", _pad_grads, _keep_for_pad),
    ("rnn", _rnn_grads, _keep_for_rnn),
):
    torch.library.register_autograd(f"stoker::{_name}", _grads, setup_context=_keep, lib=_library)
