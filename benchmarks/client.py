"""What the client costs a program: at each native call, and on the way from cold to native."""

import contextlib
import copy
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks import models, programs
from benchmarks.probes import clock, compiler, main, until_native

CALLS = (
    *("SmolLM2 int8 decode step", "MiniLM 4x32", "MiniLM 4x32, frozen"),
    *("ResNet-50", "ResNet-50, frozen", "distilgpt2 1x32", "distilgpt2 1x32, frozen"),
    *("MiniLM 16x128 dynamic", "distilgpt2 decode step", "12 small layers", "two operators"),
)
PROGRAMS = ("MiniLM 4x32", "DINOv2 fine-tune", "MiniLM fine-tune")
_ROUNDS, _STEPS = 30, 32


def _timed(name: str) -> Callable[[], float]:
    """Gives the seconds of one call, as the median of several."""
    if name.startswith("SmolLM2"):
        return _decoding()
    if name in programs.PROGRAMS:
        run = programs.loaded(name, "stoker.compile")()
        return _timer(torch.enable_grad()(lambda: run(lambda: None)), 1)
    if name == "two operators":
        workload, count = models.Workload(lambda x: (x + 1).relu(), (torch.randn(8),)), 1000
    elif name == "12 small layers":
        layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(12))).eval()
        workload, count = models.Workload(layers, (torch.randn(8, 128),)), 300
    else:
        workload, count = models.load(name.partition(",")[0]), 5 if "4x32" in name else 1
    contender = "freeze" if "frozen" in name else "stoker.compile"
    seconds = _timer(call := workload.compiled(compiler(contender, workload.dynamic)), count)
    wide = [arg.double() if arg.is_floating_point() else arg for arg in workload.args]
    exact = copy.deepcopy(workload.model).double()(*wide)
    ours, eager = (
        (found - exact).abs().max() for found in (call(), workload.model(*workload.args))
    )
    assert ours <= 10 * eager or torch.allclose(call(), exact.float(), 1.3e-6, 1e-5)
    return seconds


def _timer(call: Callable[[], object], count: int) -> Callable[[], float]:
    call()
    until_native(call)

    def seconds() -> float:
        began = clock()
        for _ in range(count):
            call()
        return (clock() - began) / count

    return seconds


def _decoding() -> Callable[[], float]:
    import transformers

    from benchmarks import generation

    model = transformers.AutoModelForCausalLM.from_pretrained(models.SMOLLM2, dtype=torch.float32)
    ours = generation.ready(model, "int8", [prompt := models.tokens(1, 128)])

    def seconds() -> float:
        first = ours.generate(prompt, _STEPS + 1)[1]
        return (clock() - first) / _STEPS

    return seconds


@torch.no_grad()
def on_request(name: str) -> None:
    """Times the call once for each line of input, which has a number of threads."""
    import stoker

    torch.manual_seed(0)
    # Trainer prints its losses.
    answers, sys.stdout = sys.stdout, sys.stderr
    seconds = _timed(name)
    for line in sys.stdin:
        torch.set_num_threads(int(line))
        before, found = stoker.stats().eager_calls, seconds()
        assert stoker.wait() and stoker.stats().eager_calls == before, stoker.stats()
        print(found * 1000, file=answers, flush=True)


def in_turns(name: str, environments: list[dict[str, str]]) -> dict[int, list[list[float]]]:
    """By the number of threads, the quartiles of each environment's milliseconds."""

    def ask(process: Any, threads: int) -> float:
        # The other's threads spin for a moment.
        time.sleep(0.02)
        print(threads, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    command = [sys.executable, "-m", "benchmarks.client", "on_request", json.dumps([name])]
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        sides = [
            stack.enter_context(subprocess.Popen(command, env=e, **pipes)) for e in environments
        ]
        found = {}
        is_long = name in programs.PROGRAMS or "16x128" in name
        for threads in (1,) if name in programs.PROGRAMS else (1, 2):
            turns = range(2 + (_ROUNDS // 3 if is_long else _ROUNDS))
            rounds = [[ask(side, threads) for side in sides] for _ in turns][2:]
            found[threads] = [statistics.quantiles(times, n=4) for times in zip(*rounds)]
        for side in sides:
            side.communicate()
    return found


def _program(name: str, contender: str) -> Callable[[], object]:
    import transformers

    if name == "MiniLM 4x32":
        return torch.no_grad()(models.load(name).compiled(compiler(contender)))
    if name.startswith("DINOv2"):
        net = transformers.AutoModelForImageClassification.from_pretrained("facebook/dinov2-small")
        batch = torch.randn(2, 3, 224, 224)
    else:
        net = transformers.AutoModelForSequenceClassification.from_pretrained(models.MINILM)
        batch = models.tokens(8, 32)
    model, optimizer = compiler(contender)(net.train()), torch.optim.AdamW(net.parameters(), 1e-5)

    def step() -> None:
        model(batch, labels=torch.arange(len(batch)) % 2).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def cold(name: str, how: str) -> dict[str, float]:
    """A `busy` program calls back to back on every core, and an `idle` one waits between its calls.
    `eager` makes 20 calls without stoker."""
    import stoker

    torch.manual_seed(0)
    call = _program(name, "eager" if how == "eager" else "stoker.compile")
    start, slowest = clock(), 0.0
    for number in itertools.count(1):
        before, began = stoker.stats(), clock()
        call()
        slowest, after = max(slowest, clock() - began), stoker.stats()
        assert not after.failures and clock() - start < 900, after
        if number == 20 if how == "eager" else after.eager_calls == before.eager_calls:
            break
        if how == "idle":
            stoker.wait()
    figures = {"native": clock() - start, "slowest": slowest}
    if how != "eager":
        subprocess.run([sys.executable, "-m", "stoker", "stop"], capture_output=True, check=True)
    return figures


if __name__ == "__main__":
    main(globals())
