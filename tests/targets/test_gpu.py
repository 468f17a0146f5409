"""What can be checked of the route for a GPU without one. scripts/check-gpu does the rest."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from support import (
    Server,
    compiler_script,
    graph_of,
    log_of,
    native,
    only_native_calls,
    post,
    request_for,
    resolvers,
    run_script,
)
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import stoker
from stoker import _settings
from stoker._errors import UnsupportedError
from stoker._fx.encode import encode
from stoker._graph import codec, model
from stoker._graph.model import Tensor
from stoker._log import counts
from stoker._native.dispatch import Dispatcher
from stoker._protocol import gpus
from stoker._report.ledger import Label
from stoker._store import Store
from stoker._targets import sums
from stoker._targets.inductor import cuda
from stoker._targets.inductor.faults import checks
from stoker._torch import versions
from stoker._worker.record import Offer

REHEARSING = """
from stoker._cli import main
from stoker._protocol import gpus
gpus.rehearsing = True
main()
"""
needs_cuda_build = pytest.mark.skipif(not versions.has_cuda(), reason="needs a CUDA build of torch")
ON_GPU = replace(graph_of(), inputs=(Tensor("float32", (4,), (1,), "cuda"),))


def for_gpu(capability):
    request = request_for(ON_GPU)
    return replace(request, parts=replace(request.parts, gpu=capability))


def test_a_cuda_graph_is_keyed_by_capability_and_needs_that_gpu(server):
    assert for_gpu("sm_10").parts.key != for_gpu("sm_11").parts.key
    assert "a GPU of capability sm_10" in post(server.http, for_gpu("sm_10")).text
    for wrong in ("", gpus.REHEARSAL):
        assert post(server.http, for_gpu(wrong)).status_code == 400


def test_a_worker_with_a_gpu_says_what_else_it_lacks(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 9.0\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    for name in ("present", "lack"):
        monkeypatch.setattr(gpus, name, getattr(gpus, name).__wrapped__)
    offer, request = Offer.here(1, None), for_gpu("sm_90")
    lack = "set CUDA_HOME" if versions.has_cuda() else "a CUDA build of torch"
    assert offer.gpus == () and lack in offer.objection(request.parts, request.platform)
    (tmp_path / "include").mkdir()
    (tmp_path / "include/cuda.h").touch()
    assert Offer.here(1, None).gpus == ("sm_90",) * versions.has_cuda()


def traced(function, *devices):
    with FakeTensorMode():
        return make_fx(function)(*(torch.empty(40, device=device) for device in devices))


@needs_cuda_build
def test_a_graph_names_no_gpu_and_uses_only_that_of_its_inputs():
    def shifted(x):
        return x + torch.ones(40, device=x.device)

    first, second = (encode(traced(shifted, device))[0] for device in ("cuda:0", "cuda:1"))
    assert model.device_of(first) == "cuda" and codec.pack(first) == codec.pack(second)
    with pytest.raises(UnsupportedError, match="spans several GPUs"):
        encode(traced(lambda x: x.new_ones(3, device="cuda:1").sum().cpu(), "cuda:0"))
    with pytest.raises(UnsupportedError, match="no input on it"):
        encode(traced(lambda x: x.new_ones(3, device="cuda:1"), "cpu"))


@needs_cuda_build
def test_a_gpu_gets_no_float64_and_no_reduction_for_a_check():
    def summed(x):
        checks.require(x > 0)
        return sums.SUMS["aten.sum.default"](x)

    on_cpu, on_gpu = (traced(summed, device).code for device in ("cpu", "cuda:0"))
    for word in ("float64", "_assert_async"):
        assert word in on_cpu and word not in on_gpu


@needs_cuda_build
def test_the_backend_captures_a_model_on_fake_cuda_tensors(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        weight, x = torch.empty(4, 4, device="cuda:0"), torch.empty(3, 4, device="cuda:0")
        graph, constants = encode(make_fx(lambda w, x: (x @ w).relu())(weight, x), {0})
    dispatcher = Dispatcher(
        Label("net"), graph, constants, _settings.read({"policy": "sync"}), list
    )
    assert dispatcher.native([weight, x]) is None
    assert dispatcher.resolver.parts.gpu == "sm_90"
    assert "a GPU of capability sm_90" in stoker.stats().graphs[0].reason


@pytest.mark.slow
def test_a_tracing_child_sees_no_gpu_and_leaves_code_that_asks_to_its_parent():
    notes = run_script("""
        import os, stoker
        from stoker._torch import cuda
        cuda.may_see_gpus = lambda: True
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"

        def plain(x):
            return x.sin()

        def asks(x):
            return x.sin() if torch.cuda.is_available() else x.cos()

        for function in (plain, asks):
            stoker.compile(function, options={"policy": "sync"})(torch.ones(4))
        assert stoker.stats().native_calls == 2 and os.environ["CUDA_VISIBLE_DEVICES"] == "0"
        print(json.dumps([graph.reason for graph in stoker.stats().graphs if graph.reason]))
    """)
    [note] = notes
    assert "it uses torch.cuda.is_available, and a forked process sees no GPU" in note


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """A server that takes CPU graphs along a GPU's route. Its compiler notes the GPUs it sees."""
    place = tmp_path_factory.mktemp("stage")
    compiler = compiler_script(place, '[ -e request ] && echo "[$CUDA_VISIBLE_DEVICES]" >>log')
    python = (sys.executable, "-c", REHEARSING)
    with Server(place, python=python, CXX=compiler, CUDA_VISIBLE_DEVICES="3") as running:
        yield running


@pytest.fixture
def rehearsal(stage, monkeypatch):
    monkeypatch.setenv("STOKER_SERVER", stage.url)
    monkeypatch.setattr(gpus, "rehearsing", True)


def gpus_seen(stage):
    [variant, *_] = Store(stage.home, 10**12).variants(resolvers()[-1].parts.key)
    return set(re.findall(r"(?m)^\[\d*\]$", log_of(stage, {"notes": variant.notes})))


def step(state, x, at):
    state.add_(x[at].sum(0))
    return state[1:], torch.linalg.vector_norm(x.sort().values + torch.rand_like(x), dim=1)


@pytest.mark.slow
def test_the_route_keeps_the_runtimes_promises(rehearsal, stage, monkeypatch):
    compiled, at = native(step, {"verify": False}, dynamic=True), torch.tensor([0, 2])

    def compare(rows, start):
        x, states = torch.randn(rows, 8), [torch.ones(16)[start : start + 8] for _ in range(2)]
        torch.manual_seed(rows)
        expected = step(states[0], x, at)
        torch.manual_seed(rows)
        with only_native_calls():
            view, norms = compiled(states[1], x, at)
        torch.testing.assert_close((states[1], (view, norms)), (states[0], expected))
        assert view.data_ptr() == states[1][1:].data_ptr()

    # The second starts 4 bytes off what a GPU's kernels assume, and is written to.
    compare(5, 4), compare(7, 5)
    with pytest.raises(IndexError):
        compiled(torch.ones(12)[4:], torch.ones(5, 8), torch.tensor([0, 9]))
    assert gpus_seen(stage) == {"[3]"}

    # A job for a CPU comes from the warm parent, which has never looked at a GPU.
    monkeypatch.setattr(gpus, "rehearsing", False)
    native(lambda x: x * 2)(at)
    assert gpus_seen(stage) == {"[]"}


class Recording(cuda.Host):
    """As in a CUDA graph, a replay runs on the same addresses, and fills the same results."""

    can_record = True

    def record(self, index, run):
        results = [torch.empty_like(result) for result in run()]
        return lambda: [kept.copy_(new) for kept, new in zip(results, run())], results


@pytest.mark.slow
def test_calls_whose_addresses_recur_are_replayed(rehearsal, monkeypatch):
    monkeypatch.setattr(cuda, "Host", Recording)
    # The caller empties its list of arguments, which this kind of recording reads again.
    run = cuda.Launcher.run
    monkeypatch.setattr(cuda.Launcher, "run", lambda it, args, *rest: run(it, [*args], *rest))
    options = {"mode": "reduce-overhead", "verify": False}
    compiled, x, results = native(lambda x: x.cos() * 2, options), torch.zeros(64), []
    with only_native_calls():
        for value in range(4):
            results.append(compiled(x.fill_(value)))
        assert counts["replays"] == 3
        results.append(compiled(torch.full([64], 4.0)))
        # An input that has to be copied first lies elsewhere each time.
        crooked = torch.full([65], 5.0)[1:]
        results += [compiled(crooked) for _ in range(3)]
    assert counts["replays"] == 3
    expected = torch.tensor([0.0, 1, 2, 3, 4, 5, 5, 5]).cos() * 2
    torch.testing.assert_close(torch.stack(results), expected[:, None].expand(-1, 64))

    inside = []
    threads = [threading.Thread(target=lambda: inside.append(compiled(x))) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    torch.testing.assert_close(inside, [results[3]] * 4)


@pytest.mark.slow
def test_the_script_for_a_gpu():
    script = Path(__file__).parents[2] / "scripts/check-gpu"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    command = [sys.executable, script, "--device", device, "--no-timing"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("\nok ") >= 5
