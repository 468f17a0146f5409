"""What is measured, each in a process of its own: python -m benchmarks.probes FUNCTION ARGS."""

import copy
import functools
import json
import random
import re
import resource
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import architectures, models, peers

clock = time.perf_counter


def compiler(contender: str, dynamic: bool | None = None) -> Callable[..., Any]:
    def background(model: Any, **arguments: Any) -> Any:
        import stoker

        return stoker.compile(model, **arguments)

    compile = {
        "eager": lambda model, **_: model,
        "aot_eager": functools.partial(torch.compile, backend="aot_eager"),
        "stock": torch.compile,
        "stock freezing": functools.partial(torch.compile, options={"freezing": True}),
        "backend": functools.partial(torch.compile, backend="stoker"),
        "stoker.compile": background,
        "freeze": functools.partial(background, options={"freeze": True}),
        "IREE": functools.partial(background, options={"target": "iree"}),
        "XLA": functools.partial(background, options={"target": "xla"}),
    }[contender]
    return functools.partial(compile, dynamic=dynamic)


def until_native(call: Callable[[], Any]) -> None:
    import stoker

    for _ in range(8):
        stoker.wait()
        before = stoker.stats()
        call()
        after = stoker.stats()
        ran = after.eager_calls == before.eager_calls and after.native_calls > before.native_calls
        if ran and stoker.wait(0):
            return
    raise RuntimeError(f"native code did not run:\n{stoker.stats()}")


def warm_the_compilers() -> None:
    """What each side compiles only once for a machine, such as a header, is left out."""
    for contender in ("backend", "stock"):
        compiler(contender)(lambda x: x.sin())(torch.ones(100))
    layer = torch.nn.TransformerEncoderLayer(128, 4, 128, dropout=0).requires_grad_(False)
    filters = (torch.nn.Conv2d(16, 16, 3, groups=groups) for groups in (1, 16))
    image = torch.nn.Sequential(*filters).requires_grad_(False)
    for model, x in ((layer, torch.ones(8, 2, 128)), (image, torch.ones(1, 16, 8, 8))):
        (call := functools.partial(compiler("backend")(model), x))()
        until_native(call)


@torch.no_grad()
def start(name: str, contender: str) -> dict[str, float]:
    """From the call of compile, with the model loaded. Imports that it causes are included."""
    workload = models.load(name)
    began = clock()
    call = workload.compiled(compiler(contender))
    call()
    figures = {"first": clock() - began}
    figures["native"] = figures["first"]
    if contender in ("backend", "stoker.compile"):
        import stoker

        if stoker.stats().eager_calls:
            stoker.wait()
            figures["native"] = clock() - began
        until_native(call)
        stats = stoker.stats()
        weights = sum(weight.nbytes for weight in workload.model.parameters())
        figures |= {"sent": stats.bytes_sent, "weights": weights, "traces": stats.traces}
        figures |= {"builds": stats.builds, "remote_hits": stats.remote_hits}
    else:
        call()
    figures["after first"] = figures["native"] - figures["first"]
    return figures | {"memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


@torch.no_grad()
def ragged(contender: str, seconds: float) -> list[tuple[float, float]]:
    """When each of 500 requests began, and how long it took. They arrive evenly over `seconds`."""
    torch.set_num_threads(1)
    model, chance = models.load("MiniLM 4x32").model, random.Random(0)
    batches = [models.tokens(chance.randint(1, 8), chance.randint(4, 48)) for _ in range(500)]
    began, timings = clock(), []
    run = compiler(contender)(model)
    for number, batch in enumerate(batches):
        if number:
            time.sleep(max(0, began + seconds * number / len(batches) - clock()))
        sent = clock() if number else began
        run(batch)
        timings.append((sent - began, clock() - sent))
    if contender == "stoker.compile":
        import stoker

        assert stoker.stats().native_calls and stoker.wait(0), stoker.stats()
    return timings


def interleaved(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """The quartiles of each contender's milliseconds."""
    times, order, chance = {name: [] for name in calls}, list(calls), random.Random(0)
    for _ in range(rounds):
        chance.shuffle(order)
        for name in order:
            # The last contender's threads spin for a moment.
            time.sleep(0.005)
            began = clock()
            calls[name]()
            times[name].append((clock() - began) * 1000)
    return {name: statistics.quantiles(values, n=4) for name, values in times.items()}


@torch.no_grad()
def steady(name: str, contenders: list[str]) -> dict[int, dict[str, list[float]]]:
    """Each contender's milliseconds on 1 and 2 threads. All are checked against float64."""
    workload, found = (architectures if name in architectures.FAMILIES else models).load(name), {}
    wide = [arg.double() if arg.is_floating_point() else arg for arg in workload.args]
    exact = copy.deepcopy(workload.model).double()(*wide)
    eager_error = (workload.model(*workload.args) - exact).abs().max()
    # With shared weights, one contender would warm the cache for another, and stock's use of their
    # addresses would have `freeze` compare them all at each call.
    own = {contender: copy.deepcopy(workload) for contender in contenders}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        calls = {contender: _ready(own[contender], contender) for contender in contenders}
        for contender, call in calls.items():
            error = (call() - exact).abs().max()
            assert error <= 10 * eager_error, (contender, error, eager_error)
        began = clock()
        calls["eager"]()
        found[threads] = interleaved(calls, max(9, min(30, int(2 / (clock() - began)))))
        found[threads]["FLOP limit"] = [peers.flop_limit(workload)] * 3
    return found


def _ready(workload: models.Workload, contender: str) -> Callable[[], torch.Tensor]:
    if contender == "ONNX Runtime":
        return peers.onnx_runtime(workload)
    if contender == "OpenVINO":
        return peers.openvino(workload, exact=True)
    if contender.startswith("bare "):
        return peers.bare_runtime(_ready(workload, contender.removeprefix("bare ")))
    call = workload.compiled(compiler(contender, workload.dynamic))
    # Dynamo reads this from the global settings, not from `options`.
    with torch._inductor.config.patch(freezing=contender == "stock freezing"):
        call()
    if contender not in ("eager", "stock", "stock freezing"):
        until_native(call)
    return call


@torch.no_grad()
def overhead() -> dict[str, list[float]]:
    """Microseconds a call, for two operators on 8 elements."""
    torch.set_num_threads(1)
    x, calls = torch.randn(8), {}
    for contender in ("eager", "stock", "backend", "stoker.compile"):
        run = compiler(contender)(lambda x: (x + 1).relu())
        run(x)
        calls[contender] = lambda run=run: [run(x) for _ in range(1000)]
    for contender in ("backend", "stoker.compile"):
        until_native(calls[contender])
    return interleaved(calls, 40)


@torch.no_grad()
def scaling(*depths: int) -> list[dict[str, float]]:
    """The least milliseconds that the client spends on each step, for graphs that take turns."""
    graphs = [_client_steps(layers) for layers in depths]
    best = [dict.fromkeys(steps, float("inf")) for steps in graphs]
    for _ in range(20):
        for steps, least in zip(graphs, best):
            for name, step in steps.items():
                least[name] = min(least[name], min(timeit.repeat(step, number=1, repeat=3)) * 1000)
    return best


def _client_steps(layers: int) -> dict[str, Callable[[], Any]]:
    from torch._dynamo.backends.common import aot_autograd

    from stoker import _settings, _targets
    from stoker._capture.backend import dispatcher
    from stoker._fx.encode import encode
    from stoker._graph import codec
    from stoker._protocol import key
    from stoker._report.ledger import Label
    from stoker._targets.inductor import libraries

    def measure(module: Any, _: Any) -> Any:
        run = dispatcher(Label("layers"), module, (), _settings.read({"policy": "sync"}))
        return traced.append((module, run)) or run

    traced: list[Any] = []
    torch._dynamo.reset()
    workload = models.plain(layers)
    workload.compiled(functools.partial(torch.compile, backend=aot_autograd(fw_compiler=measure)))()
    [(module, run)] = traced

    def load_anew() -> None:
        libraries._loaded.clear()
        store = run.resolver.store
        [variant] = store.variants(run.resolver.parts.key)
        blobs = {name: store.get(blob) for name, blob in variant.blobs.items()}
        _targets.load("inductor", run.graph, blobs)(())

    return {
        "encode": lambda: encode(module),
        "key": lambda: key.local_parts(codec.pack(run.graph), "inductor", {}).key,
        "load": load_anew,
    }


@torch.no_grad()
def lstm() -> dict[str, dict[str, list[float]]]:
    torch.manual_seed(0)
    model, found = models.PackedLSTM().eval(), {}
    runs = {name: compiler(name)(model) for name in ("eager", "stoker.compile", "freeze")}
    for batch in (1, 8, 32):
        args = models.ragged_batch(batch)
        calls = {name: functools.partial(run, *args) for name, run in runs.items()}
        for name in ("stoker.compile", "freeze"):
            until_native(calls[name])
            torch.testing.assert_close(calls[name](), calls["eager"]())
        for threads in (1, 2):
            torch.set_num_threads(threads)
            found[f"{batch} {threads}"] = interleaved(calls, 30)
    return found


def memory(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_growth(action: Callable[[], Any]) -> int:
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    action()
    return memory("VmHWM") - before


@torch.no_grad()
def save(name: str, path: str) -> dict[str, float]:
    import stoker

    workload = models.load(name)
    began = clock()
    workload.model(*workload.args)
    first = clock() - began
    # The first call can be inexact, for the reason in stoker/_background/openmp.py.
    torch.save((workload.args, workload.model(*workload.args)), f"{path}.call")
    bundle = stoker.export(workload.model, workload.args)
    state = [tensor.untyped_storage() for tensor in workload.model.state_dict().values()]
    weights = sum({storage.data_ptr(): storage.nbytes() for storage in state}.values())
    # Weights that are mapped from a file and not yet read would count as the save's.
    sum(tensor.sum() for tensor in workload.model.state_dict().values())
    extra = peak_growth(lambda: bundle.save(path))
    return {"eager": first, "weights": weights, "size": Path(path).stat().st_size, "extra": extra}


@torch.no_grad()
def load(path: str) -> dict[str, float]:
    args, expected = torch.load(f"{path}.call")
    began, loaded = clock(), []
    import stoker

    grown = peak_growth(lambda: loaded.append(stoker.load(path)))
    result = loaded[0](*args)
    first = clock() - began
    assert stoker.stats().native_calls and (result - expected).abs().max() < 1e-3
    return {"first": first, "grown": grown}


def main(probes: dict[str, Any]) -> None:
    print(json.dumps(probes[sys.argv[1]](*json.loads(sys.argv[2]))))


if __name__ == "__main__":
    main(globals())
