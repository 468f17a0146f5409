"""Reductions and pooling, spelled so that they count and round as eager's kernels do."""

import functools
import math
from typing import Any

import torch

from stoker._targets import sums
from stoker._targets.inductor.faults.remedy import Call
from stoker._torch import operators
from stoker._torch.symbols import surely


def long_sum(call: Call) -> Any:
    return sums.SUMS[str(call.op)](*call.args, **call.kwargs)


def _total(op: Any, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> Any:
    return op(tensor.double()).float() if sums.would_drift(tensor, None, dtype) else NotImplemented


# As decompositions, these reach the totals that others take, such as those of losses.
TOTALS_IN_FLOAT64 = {
    op: functools.partial(_total, op)
    for op in (torch.ops.aten.sum.default, torch.ops.aten.mean.default)
}


def flat_position(call: Call) -> Any:
    tensor = call["self"]
    if call["dim"] is not None or tensor.dim() < 2:
        return call.run()
    position = call.op(tensor.reshape(-1), 0)
    return position.reshape([1] * tensor.dim()) if call["keepdim"] else position


def spread_in_float64(call: Call) -> Any:
    tensor = call["self"]
    if not tensor.is_floating_point() or not tensor.is_cpu:
        return call.run()
    dims = call["dim"] or list(range(tensor.dim()))
    variance, _ = _moments(tensor, dims, _correction(call))
    result = variance.sqrt() if operators.short_name(call.op) == "std" else variance
    return (result if call["keepdim"] else result.squeeze(dims)).to(tensor.dtype)


def _correction(call: Call) -> Any:
    if call["unbiased"] is not None:
        return int(call["unbiased"])
    return 1 if call["correction"] is None else call["correction"]


def _moments(tensor: torch.Tensor, dims: list[int], correction: Any) -> Any:
    """The variance and the mean, in two passes. Inductor's single pass takes no float64."""
    wide, count = tensor.double(), math.prod(tensor.shape[dim] for dim in dims)
    mean = wide.sum(dims, keepdim=True) / count
    freedom = torch.sym_max(count - correction, 0)
    return (wide - mean).square().sum(dims, keepdim=True) / freedom, mean


def has_no_freedom(call: Call) -> bool:
    tensor = call["self"]
    dims = call["dim"] or range(tensor.dim())
    count = math.prod(tensor.shape[dim] for dim in dims) if tensor.dim() else 1
    return surely(count <= max(1, _correction(call)))


def is_one_number(call: Call) -> bool:
    """Eager has a kernel of its own for this, whose mean is rounded to float32."""
    tensor = call["self"]
    reduced = {dim % max(tensor.dim(), 1) for dim in call["dim"] or range(tensor.dim())}
    kept = [size for dim, size in enumerate(tensor.shape) if dim not in reduced]
    return surely(math.prod(kept) == 1)


def batch_norm(call: Call) -> Any:
    """The forms that compute the batch's own statistics. Eager adds those up in float64."""
    x, weight, bias = call["input"], call["weight"], call["bias"]
    if not call["training"] or x.dtype != torch.float32 or not x.is_cpu:
        return call.run()
    dims, shape = [0, *range(2, x.dim())], [-1, *[1] * (x.dim() - 2)]
    variance, mean = (each.reshape(-1) for each in _moments(x, dims, 0))
    results = [mean.float(), (variance + call["eps"]).rsqrt().float()]
    out = (x - results[0].reshape(shape)) * results[1].reshape(shape)
    out = out if weight is None else out * weight.reshape(shape)
    out = out if bias is None else out + bias.reshape(shape)
    if call["running_mean"] is not None:
        count, momentum = math.prod(x.shape[dim] for dim in dims), call["momentum"]
        for name, new in (("mean", mean), ("var", variance * count / (count - 1))):
            results.append((momentum * new + (1 - momentum) * call[f"running_{name}"]).float())
    return [out, *results]


def from_zero(call: Call) -> Any:
    return call.run() + 0


def rounds_up(call: Call) -> bool:
    return bool(call["ceil_mode"])


def outgrows_image(call: Call) -> bool:
    """Generated code would walk the whole window, however little of it meets the image."""
    return rounds_up(call) and not surely(call["kernel_size"][-1] <= 2 * call["self"].shape[-1])


def gradient_at_labels(call: Call) -> Any:
    gradient = call.run()
    dim = min(1, gradient.dim() - 1)
    classes = torch.arange(gradient.shape[dim], device=gradient.device)
    classes = classes.view(-1, *[1] * (gradient.dim() - dim - 1))
    labels = call["target"].unsqueeze(1) if dim else call["target"]
    return torch.where(classes == labels, gradient, 0)
