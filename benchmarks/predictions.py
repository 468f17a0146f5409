"""Predictions beside measurements, on whole models: python -m benchmarks.predictions cpu|cuda.

It calibrates twice: in turns with its measurements, so that a drift of the machine's speed cancels
out, and once beforehand, which shows what that drift adds.
"""

import functools
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

import stoker
from benchmarks import models, probes
from benchmarks.harness import table
from stoker._hardware.device import Device
from stoker._predict import calibration, estimate, kernels, roofline
from stoker._predict import models as tracing

_TURN_SECONDS = 1


@dataclass
class Row:
    model: str
    size: str
    compiled: bool
    # What is predicted, and what is run.
    subject: Any
    args: tuple[torch.Tensor, ...]
    run: Callable[[], Any]
    times: list[float] = field(default_factory=list)
    peak: int = 0


def cpu_models() -> Iterator[tuple[str, torch.nn.Module, list[torch.Tensor]]]:
    def pretrained(name: str, kind: str = "AutoModel") -> Any:
        return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)

    def text(*shapes: tuple[int, int]) -> list[torch.Tensor]:
        return [models.tokens(*shape) for shape in shapes]

    def images(*shapes: tuple[int, int]) -> list[torch.Tensor]:
        return [torch.randn(batch, 3, side, side) for batch, side in shapes]

    first = models.FirstOutput
    yield "MiniLM", first(pretrained(models.MINILM)), text((1, 32), (4, 64), (8, 128))
    bert = pretrained("distilbert/distilbert-base-uncased")
    yield "DistilBERT", first(bert), text((1, 16), (1, 128), (2, 200))
    gpt = pretrained(models.DISTILGPT2, "AutoModelForCausalLM")
    yield "distilgpt2", first(gpt, use_cache=False), text((1, 8), (1, 64), (2, 96))
    t5 = pretrained("google-t5/t5-small", "T5EncoderModel")
    yield "T5-small encoder", first(t5), text((1, 24), (4, 48), (2, 256))
    resnet = pretrained("microsoft/resnet-50")
    yield "ResNet-50", first(resnet), images((1, 128), (1, 224), (4, 224))
    yield (
        "DINOv2-small",
        first(pretrained("facebook/dinov2-small")),
        images((1, 112), (1, 224), (2, 224)),
    )


def gpu_models() -> Iterator[tuple[str, torch.nn.Module, list[torch.Tensor]]]:
    """Real architectures with random weights, which take the same time."""
    t, first, tokens = transformers, models.FirstOutput, models.tokens
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    llama = t.LlamaConfig(vocab_size=128256, num_key_value_heads=8, **sizes)
    pictures = [torch.randn(batch, 3, 224, 224) for batch in (1, 32, 128)]
    texts = [tokens(1, 128), tokens(8, 512), tokens(32, 512)]
    with torch.device("cuda"):
        built = {
            "BERT-base": (first(t.BertModel(t.BertConfig())), texts),
            "GPT-2": (first(t.GPT2LMHeadModel(t.GPT2Config()), use_cache=False), texts),
            "Llama 1B": (first(t.LlamaForCausalLM(llama), use_cache=False), texts),
            "T5-small encoder": (first(t.T5EncoderModel(t.T5Config())), texts),
            "ResNet-50": (first(t.ResNetModel(t.ResNetConfig())), pictures),
            "ViT-base": (first(t.ViTModel(t.ViTConfig())), pictures),
        }
    for name, (model, inputs) in built.items():
        yield name, model.half(), [x.cuda().half() if x.dim() == 4 else x.cuda() for x in inputs]


def rows_for(device: str) -> list[Row]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    rows = []
    for name, model, inputs in cpu_models() if device == "cpu" else gpu_models():
        runs = [model.eval(), *[stoker.compile(model, dynamic=False)] * (device == "cpu")]
        for x, (compiled, run) in itertools.product(inputs, enumerate(runs)):
            size = "x".join(map(str, x.shape))
            rows.append(Row(name, size, bool(compiled), model, (x,), functools.partial(run, x)))
    return rows


def make_native(rows: list[Row]) -> None:
    """Once all are loaded, since loading a model changes globals that others' traces guard."""
    for row in rows:
        probes.until_native(row.run) if row.compiled else row.run()


def measure(rows: list[Row], device: str, calibrating: subprocess.Popen[bytes]) -> None:
    """In turns with that process, which is stopped meanwhile, until it ends."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    uncompiled, chance = stoker.stats().eager_calls, random.Random(0)
    queue = (row for _ in itertools.count() for row in chance.sample(rows, len(rows)))
    while calibrating.poll() is None:
        time.sleep(_TURN_SECONDS)
        calibrating.send_signal(signal.SIGSTOP)
        end = time.monotonic() + _TURN_SECONDS
        while time.monotonic() < end:
            row = next(queue)
            for _ in range(2):
                wait()
                began = time.perf_counter()
                row.run()
                wait()
                row.times.append(time.perf_counter() - began)
        calibrating.send_signal(signal.SIGCONT)
    assert not calibrating.returncode and stoker.stats().eager_calls == uncompiled, stoker.stats()


def peaks(rows: list[Row], device: str) -> Iterator[int]:
    """The weights and inputs, and the growth of the process or of the GPU's allocations."""
    for row in rows:
        row.run()
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            row.run()
            grown = torch.cuda.max_memory_allocated() - before
        else:
            grown = probes.peak_growth(row.run)
        tensors = [*row.subject.parameters(), *row.subject.buffers(), *row.args]
        yield grown + sum({t.data_ptr(): t.nbytes for t in tensors}.values())


def measure_memory(rows: list[Row], device: str) -> None:
    if device == "cuda":
        found = list(peaks(rows, device))
    else:
        # So that the process shrinks with each tensor that is freed. It would slow timed calls.
        env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "16384"}
        command = [sys.executable, "-m", "benchmarks.predictions", "memory"]
        found = json.loads(subprocess.check_output(command, env=env).splitlines()[-1])
    for row, peak in zip(rows, found, strict=True):
        row.peak = peak


def plain_seconds(trace: Any, device: Device) -> float:
    return sum(
        max(
            kernel.works[0].flops / roofline.peak(kernel.works[0], device),
            (kernel.activations + kernel.weights) / device.bandwidth,
        )
        for kernel in kernels.plan(trace, device.kind == "gpu", False).kernels
    )


def report(title: str, rows: list[Row], hardware: str | None) -> None:
    lines, errors = [], {}
    for row in rows:
        found = stoker.predict(row.subject, row.args, hardware=hardware, compiled=row.compiled)
        device = tracing.device_for(hardware, (row.subject, row.args))
        trace, real = (
            tracing.trace(row.subject, row.args, {}, device),
            calibration.typical(row.times),
        )
        mode = "compiled" if row.compiled else "eager"
        figures = {
            "time": abs(found.seconds / real - 1),
            "plain roofline's time": abs(plain_seconds(trace, device) / real - 1),
            "within the band": found.low <= real <= found.high,
            "peak memory": abs(found.peak_bytes / row.peak - 1),
        }
        for name, error in figures.items():
            errors.setdefault(mode, {}).setdefault(name, []).append(error)
        lines.append(
            {
                "model": row.model,
                "input": row.size,
                "mode": mode,
                "measured, ms": f"{real * 1e3:.1f}",
            }
            | {"predicted": f"{found.seconds / real - 1:+.0%}", "peak, MB": f"{row.peak / 1e6:.0f}"}
            | {"predicted peak": f"{found.peak_bytes / row.peak - 1:+.1%}"}
        )
        if row.model == "ResNet-50":
            once = functools.partial(estimate.estimate, trace, device, row.compiled)
            errors[mode]["cost"] = [statistics.median(timeit.repeat(once, number=1, repeat=9))]
    table(f"{title}: {found.hardware}", lines)
    summary = [
        {"profile": title, "mode": mode}
        | {name: f"{statistics.mean(e):.1%}" for name, e in each.items() if name != "cost"}
        | {"to predict ResNet-50": f"{each['cost'][0] * 1e3:.1f} ms"}
        for mode, each in errors.items()
    ]
    table("Mean absolute errors", summary, "predictions")


@torch.no_grad()
def main(device: str, *others: str) -> None:
    make_native(rows := rows_for("cpu" if device == "memory" else device))
    if device == "memory":
        return print(json.dumps(list(peaks(rows, "cpu"))))
    calibrate = [sys.executable, "-m", "stoker", "calibrate", "--device", device]
    with tempfile.TemporaryDirectory() as folder:
        began, earlier = time.monotonic(), f"{folder}/earlier.json"
        subprocess.run([*calibrate, "--output", earlier], check=True)
        print(f"Calibrating took {time.monotonic() - began:.0f} s")
        # Twice the default, since it is stopped for half of the time.
        with subprocess.Popen([*calibrate, "--seconds", "200"]) as calibrating:
            try:
                measure(rows, device, calibrating)
            finally:
                calibrating.kill()
        measure_memory(rows, device)
        report("calibrated in turns", rows, None)
        report("calibrated beforehand", rows, earlier)
    for hardware in others:
        report(hardware, rows, hardware)


if __name__ == "__main__":
    main(*sys.argv[1:])
