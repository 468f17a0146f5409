"""From a trace to a Prediction."""

import math
from collections.abc import Sequence

from stoker._hardware.device import Device
from stoker._predict import kernels, roofline
from stoker._predict.prediction import OpPrediction, Prediction
from stoker._predict.steps import Trace
from stoker._predict.work import UNKNOWN

# Four in five measurements should lie within this many spreads.
_BAND = 1.28
# What no fit sees: other programs, clocks, and kernels' effects on each other.
_LEAST_SPREAD = 0.12
# Hosts differ more than devices do.
_LAUNCH_SPREAD = 0.35
# In launches of an eager operator: a view, a compiled kernel on a GPU, and a compiled call.
VIEW, _COMPILED_KERNEL, _COMPILED_CALL = 0.4, 0.5, 3


def estimate(trace: Trace, device: Device, compiled: bool) -> Prediction:
    on_gpu = device.kind == "gpu"
    plan = kernels.plan(trace, on_gpu, compiled)
    ops, launches, lows, highs = [], [], [], []
    for kernel in plan.kernels:
        # A GPU's compiled code calls eager's kernel where it has nothing to fuse.
        mode = compiled and (not on_gpu or len(kernel.steps) > 1)
        found = [
            roofline.curve_for(work, step.name, device, mode)
            for step, work in zip(kernel.steps, kernel.works)
        ]
        time, lead = roofline.time(
            kernel, [curve for curve, *_ in found], device, plan.weight_bytes
        )
        _, spread, measured = found[lead]
        ops.append(
            OpPrediction(
                "+".join(dict.fromkeys(step.name for step in kernel.steps)),
                tuple(operand.shape for operand in kernel.steps[lead].reads[:8]),
                time.seconds,
                sum(work.flops for work in kernel.works),
                kernel.activations + kernel.weights,
                "compute" if time.compute > time.memory and kernel.works[lead].flops else "memory",
                not measured,
            )
        )
        width = math.exp(_BAND * max(spread, _LEAST_SPREAD))
        # Nothing is faster than the plain roofline.
        lows.append(time.seconds / (1 if found[lead][0] is roofline.PLAIN else width))
        highs.append(time.seconds * width)
        eager = 1 + VIEW * kernel.steps[0].views
        launches.append(device.launch * (_COMPILED_KERNEL * on_gpu if compiled else eager))
    start = device.launch * _COMPILED_CALL * compiled

    def waited(times: Sequence[float], host: float) -> float:
        """A GPU works through its queue while the host adds to it."""
        issued = done = start * host
        for launch, seconds in zip(launches, times):
            issued += launch * host
            done = max(done, issued) + seconds if on_gpu else done + launch * host + seconds
        return done

    times, slower = [op.seconds for op in ops], math.exp(_BAND * _LAUNCH_SPREAD)
    return Prediction(
        device.name,
        compiled,
        seconds=waited(times, 1),
        low=waited(lows, 1 / slower),
        high=waited(highs, slower),
        device_seconds=sum(times),
        launch_seconds=start + sum(launches),
        peak_bytes=plan.peak_bytes,
        fits=plan.peak_bytes <= device.memory,
        ops=tuple(ops),
        notes=(*trace.notes, *_unknown(plan, ops)),
    )


def _unknown(plan: kernels.Plan, ops: Sequence[OpPrediction]) -> list[str]:
    unknown = [op for kernel, op in zip(plan.kernels, ops) if kernel.works[0].kind == UNKNOWN]
    if not unknown:
        return []
    share = sum(op.seconds for op in unknown) / sum(op.seconds for op in ops)
    names = ", ".join(sorted({op.name for op in unknown}))
    return [f"Only the bytes are known of {names}. They count for {share:.1%}, and may take more."]
