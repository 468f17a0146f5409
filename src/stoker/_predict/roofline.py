"""The model: a roofline, with each kind of kernel's efficiency learned as a `Curve`."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from stoker._hardware.device import Curve, Device
from stoker._predict.kernels import Kernel
from stoker._predict.work import PRODUCTS, Work

# With no data at all: the peaks themselves.
PLAIN = Curve(1e-6, 1, 1, 1, 1, 1e-9, 1e-9, 1e-9, 1e-9, 1e-9, overlap=20, spread=0.9)
# How abruptly data stops fitting in the cache.
_SHARPNESS = 5
_CORE_CACHE = 4e6
# The least spread of a curve that was measured with other operators, dtypes or hardware.
_BORROWED_SPREAD, _STAND_IN_SPREAD = 0.35, 0.6
# For a kind with no curve, as most have none on a built-in GPU: the kind that works most like it.
_STAND_INS = {
    **dict.fromkeys(PRODUCTS, "matmul"),
    **dict.fromkeys(("attention", "convolution", "convolution backward"), "batched matmul"),
    **dict.fromkeys(("erf", "trigonometric", "random"), "exponential"),
    **dict.fromkeys(("softmax", "reduction"), "layer norm"),
    **dict.fromkeys(("copy", "batch norm"), "pointwise"),
    **dict.fromkeys(
        ("strided copy", "transpose", "concatenation", "gather", "pool", "depthwise convolution"),
        "strided pointwise",
    ),
}


class Time(NamedTuple):
    seconds: float
    compute: float
    memory: float


def time(
    kernel: Kernel, curves: Sequence[Curve], device: Device, weight_bytes: int
) -> tuple[Time, int]:
    """With one curve for each of the kernel's works. Also says which of them leads."""
    computes = [compute_seconds(w, curve, device) for w, curve in zip(kernel.works, curves)]
    product = kernel.works[0].kind in PRODUCTS
    lead = 0 if product else computes.index(max(computes))
    # An epilogue runs on results that are still in registers. So does each step of a GPU's loop,
    # whose curves are eager's, and mostly count the work of finding an element.
    alone = product or device.kind == "gpu"
    curve, compute = curves[lead], computes[lead] if alone else sum(computes)

    def slowness(footprint: float) -> float:
        fitting = 1 / (1 + (footprint / (curve.reach * device.cache)) ** _SHARPNESS)
        far, near = curve.memory * device.bandwidth, curve.cached * device.vector
        return (1 - fitting) / far + fitting / near

    # Activations have just been written, but a weight was last read a whole call ago.
    memory = kernel.activations * slowness(kernel.activations + kernel.weights)
    memory += kernel.weights * slowness(kernel.activations + weight_bytes) / curve.weights
    longer, power = max(compute, memory, 1e-15), 1 + curve.overlap
    both = longer * (1 + (min(compute, memory) / longer) ** power) ** (1 / power)
    faults = kernel.fresh * device.fault
    fixed, touched = curve.fixed, kernel.activations + weight_bytes
    if device.kind == "cpu":
        # Most of it is fetching code and waking threads, which a tiny model is spared.
        fixed *= touched / (touched + _CORE_CACHE)
    return Time(fixed + both + faults, compute, memory + faults), lead


def compute_seconds(work: Work, curve: Curve, device: Device) -> float:
    small = curve.depth / work.k if work.k else 0
    if work.kind not in PRODUCTS and not work.kind.endswith(("matmul", "convolution")):
        # A copy has no FLOPs, but takes an instruction or so for each element.
        return max(work.flops, work.m) * (1 + small) / (curve.compute * device.vector)
    if work.m:
        small += curve.rows / work.m
    if work.m and work.n:
        small += curve.columns / work.n + curve.grid * device.cores / (work.batch * work.m * work.n)
    return work.flops * (1 + small) / (curve.compute * peak(work, device))


def peak(work: Work, device: Device) -> float:
    if work.kind not in PRODUCTS:
        return device.vector
    # cuDNN uses TF32 by default, and cuBLAS does not.
    dtype = "tf32" if work.dtype == "float32" and "convolution" in work.kind else work.dtype
    return device.peaks.get(dtype) or device.peaks["float32"]


def label(work: Work, compiled: bool) -> str:
    return f"{'compiled' if compiled else 'eager'} {work.dtype} {work.kind}"


def curve_for(work: Work, name: str, device: Device, compiled: bool) -> tuple[Curve, float, bool]:
    """The nearest curve, its spread, and whether it was measured with this here."""
    named = not device.operators or name.removesuffix("_") in device.operators
    exact = device.curves.get(label(work, compiled))
    if exact is not None and work.typical and named:
        return exact, exact.spread, True
    halves = work.dtype in ("float16", "bfloat16")
    dtypes = (work.dtype, *(("float16", "float32") if halves else ("float32", "float16")))
    kinds = (work.kind, _STAND_INS.get(work.kind, work.kind))
    for kind, dtype, mode in itertools.product(kinds, dtypes, (compiled, False)):
        other = label(work._replace(kind=kind, dtype=dtype), mode)
        if curve := device.curves.get(other) or device.borrowed.get(other):
            least = _BORROWED_SPREAD if kind == work.kind else _STAND_IN_SPREAD
            return curve, max(curve.spread, least), False
    return PLAIN, PLAIN.spread, False
