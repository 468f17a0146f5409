"""Learning curves from measured kernels."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
from msgspec.structs import replace

from stoker._hardware.device import Curve, Device
from stoker._predict import roofline
from stoker._predict.kernels import Kernel

# How far each of a curve's numbers is expected to lie from its start, as a logarithm.
_FREEDOM = {
    **{"fixed": 1.0, "compute": 2.0, "memory": 0.7, "weights": 0.5, "cached": 0.7, "reach": 0.5},
    **{"rows": 2.0, "columns": 2.0, "depth": 2.0, "grid": 2.0, "overlap": 1.0},
}
# The error that one measurement is expected to have. Beyond it, errors count less and less.
_NOISE = 0.08
_ROUNDS, _MOST_BANDWIDTH = 40, 0.95


class Sample(NamedTuple):
    label: str
    kernel: Kernel
    weight_bytes: int
    device: Device
    seconds: float


def fit_all(
    samples: Iterable[Sample], starts: Mapping[str, Curve], default: Curve, freedom: float = 1
) -> dict[str, Curve]:
    alike: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        alike[sample.label].append(sample)
    return {
        name: fit(alike[name], starts.get(name) or _start(alike[name], default), freedom)
        for name in sorted(alike)
    }


def _start(samples: Sequence[Sample], default: Curve) -> Curve:
    """At the best rate seen. Far from it, computing would never seem to matter, and never move."""
    rates = [
        sum(roofline.compute_seconds(w, roofline.PLAIN, s.device) for w in s.kernel.works)
        / s.seconds
        for s in samples
    ]
    return replace(default, compute=1.3 * float(numpy.quantile(rates, 0.9)))


def fit(samples: Sequence[Sample], start: Curve, freedom: float) -> Curve:
    """Levenberg and Marquardt's method, on the logarithms of the numbers and of the times."""
    origin = numpy.log([getattr(start, name) for name in _FREEDOM])
    scales = numpy.array(list(_FREEDOM.values())) * freedom
    wanted = numpy.log([sample.seconds for sample in samples])

    def curve_at(point: Any) -> Curve:
        numbers = dict(zip(_FREEDOM, numpy.exp(origin + scales * point.clip(-6, 6)).tolist()))
        numbers["overlap"] = min(max(numbers["overlap"], 0.01), 10)
        # Where no sample is bound by memory, nothing else keeps a GPU below its datasheet.
        if samples[0].device.kind == "gpu":
            numbers["memory"] = min(numbers["memory"], _MOST_BANDWIDTH)
            numbers["weights"] = min(numbers["weights"], _MOST_BANDWIDTH / numbers["memory"])
        return Curve(**numbers)

    def errors(point: Any) -> Any:
        curve = curve_at(point)
        return numpy.log([seconds(sample, curve) for sample in samples]) - wanted

    def residuals(point: Any) -> Any:
        scaled = errors(point) / _NOISE
        return numpy.concatenate([scaled / (1 + scaled**2) ** 0.25, point])

    point, damping = numpy.zeros(len(origin)), 1.0
    now, identity = residuals(point), numpy.eye(len(origin))
    for _ in range(_ROUNDS):
        slopes = numpy.stack([(residuals(point + 1e-4 * way) - now) / 1e-4 for way in identity], 1)
        while damping < 1e6:
            step = numpy.linalg.solve(slopes.T @ slopes + damping * identity, -slopes.T @ now)
            if (new := residuals(point + step)) @ new < now @ now:
                break
            damping *= 5
        else:
            break
        gain, point, now, damping = now @ now - new @ new, point + step, new, damping / 3
        if gain < 1e-2:
            break
    # With few samples, a fit looks better than it is.
    spread = math.sqrt((errors(point) ** 2).sum() / max(len(samples) - 4, 1))
    curve = curve_at(point)
    numbers = {name: float(f"{getattr(curve, name):.4g}") for name in _FREEDOM}
    return Curve(**numbers, spread=round(min(spread, 2), 3))


def seconds(sample: Sample, curve: Curve) -> float:
    curves = [curve] * len(sample.kernel.works)
    return roofline.time(sample.kernel, curves, sample.device, sample.weight_bytes)[0].seconds
