"""What kind of kernel a step is, and how much it computes and moves."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker._predict.steps import Operand, Step

UNKNOWN = "unknown"
# Kinds whose peak is that of matrix products.
PRODUCTS = frozenset(
    {"matmul", "linear", "matvec", "batched matmul", "attention", "recurrent"}
    | {"convolution", "1x1 convolution", "convolution backward"}
)
# Each kind of loop with its FLOPs for an element, and its operators. Others go by torch's tags.
_LOOPS = {
    "exponential": (8, "exp exp2 expm1 sigmoid silu elu celu softplus log log2 log10 log1p"),
    "erf": (16, "gelu erf erfc erfinv mish log_sigmoid_forward"),
    "trigonometric": (16, "tanh sin cos tan asin acos atan atan2 sinh cosh lgamma digamma"),
    "pointwise": (1, "where masked_fill fill zero full zeros ones arange scalar_tensor tril triu"),
    "copy": (0, "copy clone _to_copy cat stack constant_pad_nd repeat flip roll slice_scatter"),
    "gather": (0, "embedding index index_select gather take masked_select"),
    "random": (16, "bernoulli native_dropout uniform normal rand randn randint"),
    "layer norm": (8, "native_layer_norm native_group_norm _fused_rms_norm"),
    "batch norm": (2, "native_batch_norm _native_batch_norm_legit_no_training cudnn_batch_norm"),
    "softmax": (12, "_softmax _log_softmax _safe_softmax"),
    "pool": (1, "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d"),
    "reduction": (1, "sum mean amax amin max min all any argmax argmin prod linalg_vector_norm"),
}
# These were never measured, but are much like a kind that was.
_ALIKE = {
    "copy": "select_scatter reflection_pad2d stoker.pack stoker.pad embedding_dense",
    "gather": "upsample_nearest2d upsample_bilinear2d upsample_bicubic2d nll_loss_forward",
    "layer norm": "_native_batch_norm_legit _native_batch_norm_legit_functional var_mean var std",
    "reduction": "_adaptive_avg_pool2d cumsum norm mse_loss",
    "pointwise": "slice select _fused_adam _fused_adamw _fused_sgd nll_loss",
}
_KINDS = {name: kind for kind, (_, names) in _LOOPS.items() for name in names.split()}
_NEAR_KINDS = {name: kind for kind, names in _ALIKE.items() for name in names.split()}
# In place, these touch only as many elements as they are given.
_SCATTERS = ("index_put_", "index_add_", "index_copy_", "scatter_", "scatter_add_")


class Work(NamedTuple):
    kind: str
    dtype: str
    flops: int
    # A product's rows, columns and depth, and how many products there are.
    m: int = 0
    n: int = 0
    k: int = 0
    batch: int = 1
    # Whether the operator is one that its kind is measured with.
    typical: bool = True


def work_of(step: Step, on_gpu: bool) -> Work:
    if formula := _FORMULAS.get(step.name.removesuffix("_")):
        return formula(step, step.arguments, on_gpu)
    if "attention" in step.name and "query" in step.arguments:
        return _attention(step, step.arguments)
    if step.name.startswith("stoker.rnn"):
        return _recurrent(step, step.arguments)
    return _loop(step)


def traffic(step: Step) -> tuple[list[Operand], list[Operand]]:
    """What it really reads and writes of its operands."""
    name, reads, writes = step.name, step.reads, step.writes
    if name.endswith("_like") or name.startswith("new_") or name in ("zero_", "fill_"):
        return [], writes
    if name in ("copy_", "bernoulli_", "uniform_", "normal_"):
        return reads[1:], writes
    if name in _SCATTERS:
        return reads[1:], [_as_many(writes[0], max(reads[1:], key=lambda read: read.numel))]
    if _KINDS.get(name) == "gather" and writes[0].numel < reads[0].numel:
        return [_as_many(reads[0], writes[0]), *reads[1:]], writes
    return reads, writes


def _as_many(operand: Operand, other: Operand) -> Operand:
    return operand._replace(shape=(other.numel,), strides=(1,))


def _loop(step: Step) -> Work:
    name, given = step.name.removeprefix("_foreach_").removesuffix("_"), step.arguments
    forward = name.removesuffix("_data").removesuffix("_backward")
    base = forward.removeprefix("new_").removesuffix("_like")
    kind, typical = _KINDS.get(base), name == forward and not step.name.startswith("_foreach_")
    if (base == "pow" and given.get("exponent") not in (2, 3, 0.5, -1, -2, -0.5)) or (
        base == "gelu" and given.get("approximate") == "tanh"
    ):
        kind = "trigonometric"
    elif kind == "batch norm" and (given.get("training") or name != forward):
        kind, typical = "layer norm", False
    elif "pointwise" in step.tags and kind in (None, "reduction"):
        kind = "pointwise"
    elif kind is None:
        guess = "reduction" if "reduction" in step.tags else UNKNOWN
        guess = "pointwise" if step.name.startswith("_foreach_") else guess
        guess = "gather" if f"{name}_" in _SCATTERS else guess
        kind, typical = _NEAR_KINDS.get(base, guess), False
    reads, writes = traffic(step)
    operands = [*reads, *writes]
    if not operands:
        return Work(UNKNOWN, "float32", 0, typical=False)
    largest = max(operands, key=lambda operand: ("float" in operand.dtype, operand.numel))
    elements = max(operand.numel for operand in operands)
    if step.name.startswith("_foreach_"):
        elements = sum(o.numel for o in max(reads[: len(writes)], writes, key=_count))
    if kind == "pool" and name == forward:
        elements = writes[0].numel * math.prod((given["kernel_size"] * 2)[:2])
    flops = elements * _LOOPS.get(kind, (1,))[0]
    if kind in ("pointwise", "copy") and not step.name.startswith("_foreach_"):
        kind = _layout(kind, name, reads, writes[0])
    row = largest.shape[-1] if largest.shape and kind in ("layer norm", "softmax") else 0
    return Work(kind, largest.dtype, flops, elements, 0, row, typical=typical)


def _count(operands: list[Operand]) -> int:
    return sum(operand.numel for operand in operands)


def _layout(kind: str, name: str, reads: list[Operand], out: Operand) -> str:
    """A loop that cannot treat its operands as flat arrays has to work out each address."""

    def order(operand: Operand) -> list[int]:
        return [stride for size, stride in zip(operand.shape, operand.strides) if size > 1]

    if name in ("cat", "stack", "constant_pad_nd"):
        return "concatenation"
    if all(read.numel == 1 or order(read) == order(out) for read in reads):
        return kind
    inner = min(range(len(order(out))), key=order(out).__getitem__, default=0)
    whole = [read for read in reads if read.shape == out.shape and out.numel > 1]
    if any(order(read)[inner] > 1 for read in whole):
        return "transpose"
    return f"strided {kind}"


def _matmul(step: Step, given: dict[str, Any], on_gpu: bool) -> Work:
    a, b = step.reads[1:3] if step.name.startswith(("add", "badd")) else step.reads[:2]
    m, k = (1, *a.shape)[-2:]
    n, batch = b.shape[-1] if len(b.shape) > 1 else 1, math.prod(a.shape[:-2])
    if on_gpu and a.itemsize == 2 and min(m, n) > 1 and (n % 2 or k % 2):
        # Tensor cores cannot load rows that begin at an odd element.
        kind = "unaligned matmul"
    elif len(a.shape) == 3:
        kind = "batched matmul"
    elif min(m, n) == 1:
        kind = "matvec"
    else:
        kind = "linear" if b.strides[0] == 1 and not on_gpu else "matmul"
    return Work(kind, a.dtype, 2 * batch * m * n * k, m, n, k, batch)


def _convolution(step: Step, given: dict[str, Any], _: bool) -> Work:
    x, weight, groups = given["input"], given["weight"], given["groups"]
    out = given.get("grad_output") or step.writes[0]
    # A transposed convolution slides its filters over the input, and not over the output.
    slid = x if given["transposed"] else out
    m, n, k = slid.numel // max(slid.shape[1], 1), weight.shape[0], math.prod(weight.shape[1:])
    if "output_mask" in given:
        flops = 2 * m * n * k * sum(given["output_mask"][:2])
        return Work("convolution backward", x.dtype, flops, m, n, k, typical=groups == 1)
    if groups > 1 and weight.shape[1] == 1:
        kind = "depthwise convolution"
    else:
        kind = "1x1 convolution" if k == weight.shape[1] else "convolution"
    typical = not given["transposed"] and len(x.shape) <= 4
    return Work(kind, x.dtype, 2 * m * n * k, m, n // groups, k, groups, typical)


def _attention(step: Step, given: dict[str, Any]) -> Work:
    query, key, value = given["query"], given["key"], given["value"]
    m, n, k, batch = query.shape[-2], key.shape[-2], query.shape[-1], math.prod(query.shape[:-2])
    flops = 2 * batch * m * n * (k + value.shape[-1])
    # A causal kernel skips the blocks that lie wholly above the diagonal.
    flops = flops * min(n, (m + 256) // 2) // max(n, 1) if given.get("is_causal") else flops
    backward = "backward" in step.name
    flops = flops * 5 // 2 if backward else flops
    return Work("attention", query.dtype, flops, m, n, k, batch, typical=not backward)


def _recurrent(step: Step, given: dict[str, Any]) -> Work:
    x, h, backward = given["x"], given["h"], step.name.endswith("backward")
    matrices = sum(weight.numel for weight in given["weights"] if len(weight.shape) == 2)
    flops = 2 * math.prod(x.shape[:-1]) * matrices * (3 if backward else 1)
    return Work("recurrent", x.dtype, flops, h.shape[1], 0, h.shape[2], typical=not backward)


_FORMULAS: dict[str, Callable[[Step, dict[str, Any], bool], Work]] = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot"), _matmul),
    **dict.fromkeys(("_int_mm", "_scaled_mm", "_addmm_activation"), _matmul),
    **dict.fromkeys(("convolution", "_convolution", "convolution_backward"), _convolution),
}
