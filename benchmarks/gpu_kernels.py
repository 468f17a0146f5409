"""Fit the built-in GPUs to a table of kernel times, and print the errors on what was left out."""

import argparse
import csv
import functools
import json
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import torch
from torch.nn import functional

from benchmarks.harness import table
from stoker._hardware import catalogue
from stoker._hardware.device import Curve
from stoker._predict import fitting, kernels, models, roofline
from stoker._predict.fitting import Sample

CREDIT = (
    "Fitted to kernel times that CentML measured and published under Apache-2.0, as"
    " tests/sample_data.csv in CentML/centml-python-client (commit 861e93e)."
)
OPERATORS = {
    **{name: getattr(torch, name) for name in ("add", "mul", "relu", "addmm", "bmm")},
    **{name: getattr(functional, name) for name in ("silu", "linear")},
    "layer_norm": lambda x, scale, shift: functional.layer_norm(x, scale.shape, scale, shift),
}
_START, _FOLDS, _LEAST_SECONDS = Curve(rows=8, grid=4000), 5, 20e-6
Rows = Sequence[tuple[str, Sample]]


def read(path: Path) -> Rows:
    """Each sample, with a name for its operator and shapes."""

    @functools.cache
    def kernel(op: str, shapes: str) -> kernels.Kernel:
        args = [torch.empty(s, dtype=torch.float16, device="meta") for s in json.loads(shapes)]
        trace = models.trace(OPERATORS[op], tuple(args), {}, catalogue.datasheets()["H100"])
        [only] = kernels.plan(trace, on_gpu=True, compiled=False).kernels
        return only

    rows = []
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            found, device = (
                kernel(row["op"], row["input_shapes"]),
                catalogue.datasheets()[row["gpu"]],
            )
            label, seconds = roofline.label(found.works[0], False), int(row["microseconds"]) / 1e6
            rows.append((row["op"] + row["input_shapes"], Sample(label, found, 0, device, seconds)))
    return rows


def fit(samples: Sequence[Sample]) -> dict[str, dict[str, Curve]]:
    """Each GPU's curves start from those that suit all of them."""
    shared = fitting.fit_all(samples, {}, _START)
    names = dict.fromkeys(sample.device.name for sample in samples)
    own = {
        n: fitting.fit_all([s for s in samples if s.device.name == n], shared, _START)
        for n in names
    }
    return {catalogue.ANY_GPU: shared, **own}


def errors(samples: Sequence[Sample], curve: Callable[[Sample], Curve]) -> dict[str, list[float]]:
    found = defaultdict(list)
    for sample in samples:
        if sample.seconds >= _LEAST_SECONDS:
            error = abs(fitting.seconds(sample, curve(sample)) / sample.seconds - 1)
            found[sample.device.name].append(error)
    return found


def shapes_left_out(rows: Rows) -> dict[str, list[float]]:
    names, found = sorted({name for name, _ in rows}), defaultdict(list)
    random.Random(0).shuffle(names)
    for fold in range(_FOLDS):
        left_out = set(names[fold::_FOLDS])
        curves = fit([sample for name, sample in rows if name not in left_out])
        tested = [sample for name, sample in rows if name in left_out]
        for gpu, each in errors(tested, lambda s, c=curves: c[s.device.name][s.label]).items():
            found[gpu] += each
    return found


def gpu_left_out(samples: Sequence[Sample]) -> dict[str, list[float]]:
    found = {}
    for gpu in catalogue.datasheets():
        curves = fitting.fit_all([s for s in samples if s.device.name != gpu], {}, _START)
        found |= errors(
            [s for s in samples if s.device.name == gpu], lambda s, c=curves: c[s.label]
        )
    return found


def plain(sample: Sample) -> float:
    kernel, device = sample.kernel, sample.device
    seconds = max(
        kernel.works[0].flops / device.peaks["float16"], kernel.activations / device.bandwidth
    )
    return abs(seconds / sample.seconds - 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/fit-gpus", description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV of gpu, op, input_shapes, microseconds")
    parser.add_argument("--write", action="store_true", help="replace the built-in curves")
    options = parser.parse_args()
    rows = read(options.table)
    samples = [sample for _, sample in rows]
    large = [sample for sample in samples if sample.seconds >= _LEAST_SECONDS]
    methods = {
        "plain roofline": {
            gpu: [plain(s) for s in large if s.device.name == gpu] for gpu in catalogue.datasheets()
        },
        "shapes left out": shapes_left_out(rows),
        "the GPU left out": gpu_left_out(samples),
    }
    report = []
    for method, found in methods.items():
        each = {gpu: found[gpu] for gpu in catalogue.datasheets()}
        each["all"] = [error for listed in found.values() for error in listed]
        report.append({"": method} | {gpu: f"{statistics.mean(e):.1%}" for gpu, e in each.items()})
    table(f"Mean absolute error on the {len(large)} kernels of 20 us or more", report)
    if options.write:
        operators = tuple(sorted({sample.kernel.steps[0].name for sample in samples}))
        data = msgspec.json.encode(catalogue.Fits(CREDIT, operators, fit(samples)))
        (catalogue.DATA / "fits.json").write_bytes(data.replace(b"},", b"},\n") + b"\n")


if __name__ == "__main__":
    main()
