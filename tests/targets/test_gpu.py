"""What can be checked of the route for a GPU without one. scripts/check-gpu does the rest."""

import contextlib
import mmap
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from msgspec.structs import replace
from support import (
    Server,
    cli,
    compiler_script,
    forget,
    graph_of,
    log_of,
    native,
    only_native_calls,
    post,
    request_for,
    resolvers,
    run_script,
    until,
)
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import stoker
from stoker import _settings
from stoker._errors import BuildError, FormatError, SettingError, UnsupportedError
from stoker._fx import names
from stoker._fx.encode import encode
from stoker._graph import codec, model
from stoker._graph.model import Node, Ref, Tensor
from stoker._log import counts
from stoker._native.dispatch import Dispatcher
from stoker._paths import toolchains_dir
from stoker._protocol import gpus
from stoker._report.ledger import Label
from stoker._server import lookups
from stoker._store import Store
from stoker._supply.checks import trials
from stoker._targets import sums
from stoker._targets.inductor import cuda
from stoker._targets.inductor.faults import checks
from stoker._torch import versions
from stoker._worker.record import Offer, able, job_for

REHEARSING = """
from stoker._cli import main
from stoker._protocol import gpus
gpus.rehearsing = True
main()
"""
H100 = gpus.Gpu(90, 132, 65536, 2048, 232448)
ATTENTION = "aten._scaled_dot_product_efficient_attention.default"
needs_cuda_build = pytest.mark.skipif(not versions.has_cuda(), reason="needs a CUDA build of torch")
ON_GPU = replace(graph_of(), inputs=(Tensor("float32", (4,), (1,), "cuda"),))


def for_gpu(gpu):
    request = request_for(ON_GPU)
    return replace(request, parts=replace(request.parts, gpu=str(gpu)))


def test_a_cuda_graph_is_keyed_by_its_device_and_needs_a_worker_for_it(server):
    others = [H100._replace(**{name: 77}) for name in H100._fields]
    assert len({for_gpu(gpu).parts.key for gpu in (H100, *others)}) == len(others) + 1
    assert "`stoker worker` --gpu 7.7" in post(server.http, for_gpu(others[0])).text
    for wrong in ("", gpus.REHEARSAL, "sm_90", f"{H100} ", H100._replace(shared=0)):
        assert post(server.http, for_gpu(wrong)).status_code == 400


@given(
    st.builds(gpus.Gpu, *[st.integers(1, 10**8 - 1)] * 5), st.integers(0, 70), st.text(max_size=2)
)
def test_a_device_has_one_text(gpu, place, change):
    text = str(gpu)
    assert gpus.Gpu.parse(text) == gpu
    changed = text[:place] + change + text[place + 1 :]
    with contextlib.suppress(FormatError):
        assert str(gpus.Gpu.parse(changed)) == changed


@given(
    st.lists(st.tuples(st.integers(7, 19), st.integers(0, 9)), min_size=1, max_size=3),
    st.sampled_from(
        ["{}.{}", "{}{}", "sm_{}{}", "SM{}{}", "sm_{}{}a", "compute_{}{}", "{}.{}+PTX"]
    ),
    st.sampled_from([",", ", ", ";", " "]),
)
def test_capabilities_as_people_type_them(numbers, form, between):
    typed = f" {between.join(form.format(*each) for each in numbers)}\r\n"
    found = gpus.capabilities("--gpu", typed)
    assert sorted(map(gpus.dotted, found)) == sorted({"{}.{}".format(*each) for each in numbers})


@given(st.text() | st.sampled_from(["", "9", "H100", "6.1", "9.0.1", "900", "9,0"]))
def test_anything_else_is_refused_with_an_example(typed):
    assume(not re.search(r"[0-9]\.?[0-9]", typed) or typed in ("H100", "6.1", "9.0.1", "900"))
    with pytest.raises(SettingError, match=r"(?s)^--gpu is .*such as 9\.0"):
        gpus.capabilities("--gpu", typed)


def test_the_flag_is_refused_where_it_cannot_work(tmp_path):
    def refusal(*words):
        done = cli(*words, COLUMNS=300)
        assert done.returncode == 2
        return done.stderr

    assert "such as 9.0" in refusal("serve", "--port=0", "--gpu", "A100")
    cluster = ("--broker", "redis://127.0.0.1:1", "--store", tmp_path)
    assert "give --gpu to `stoker worker`" in refusal("serve", "--port=0", *cluster, "--gpu=9.0")
    if not versions.has_cuda():
        assert "--gpu needs a CUDA build of torch" in refusal("worker", *cluster, "--gpu=9.0")
        assert (
            "`--gpu` would need a CUDA build" in cli("doctor", STOKER_SERVER="", COLUMNS=300).stdout
        )


def test_a_worker_with_a_gpu_says_what_else_it_lacks(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 9.0\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(tmp_path / "ptxas"))
    for name in ("present", "lack"):
        monkeypatch.setattr(gpus, name, getattr(gpus, name).__wrapped__)
    offer, request = Offer.here(1, None), for_gpu(H100)
    lack = "a part of Triton's wheel" if versions.has_cuda() else "a CUDA build of torch"
    assert offer.gpus == () and lack in offer.objection(request.parts, request.platform)
    (tmp_path / "ptxas").touch()
    offer = Offer.here(1, None, absent=["sm_80"])
    assert (offer.gpus, offer.tunes) == (
        (("sm_80", "sm_90"), ("sm_90",)) if versions.has_cuda() else ((), ())
    )


def test_a_job_goes_to_a_worker_with_the_gpu_for_as_long_as_there_is_one():
    without = replace(Offer.here(1, None), gpus=("sm_80", "sm_90"), gpu_lack=None, tunes=())
    having, request = replace(without, tunes=("sm_90",)), for_gpu(H100)
    tuned, plain = job_for(request, [without, having]), job_for(request, [without])
    assert tuned.id != plain.id and tuned.queue in set(having.queues) - set(without.queues)
    assert plain.queue in set(having.queues) & set(without.queues)
    assert job_for(for_gpu(H100._replace(capability=80)), [having]).queue in without.queues
    with pytest.raises(BuildError, match="no worker has the GPU"):
        able([without], tuned)


def attention_graph(dropout, *outputs):
    call = Node(ATTENTION, (Ref(0), Ref(0), Ref(0), None, True, *dropout))
    items = (Node("operator.getitem", (Ref(1), place)) for place in outputs)
    graph, results = graph_of(call, *items), [Ref(2 + at) for at in range(len(outputs))]
    return replace(graph, body=replace(graph.body, outputs=tuple(results)))


def test_attention_is_random_only_with_dropout():
    calls = (
        attention_graph(dropout, 0).body.nodes[0] for dropout in ((), (0.0,), (0.1,), (Ref(0),))
    )
    assert [*map(names.draws, calls)] == [False, False, True, True]


def test_the_check_leaves_out_the_seeds_that_attention_never_wrote():
    def difference(*ours):
        def results(*values):
            return lambda _: [torch.tensor(value) for value in values]

        graph = attention_graph((), 0, 2, 3)
        return trials.run(graph, results(*ours), results(1, 2, 3), [torch.ones(4)], False, False)

    assert difference(1, 7, 8).conclusive and not difference(1, 7, 8).difference
    assert "in output 0" in difference(7, 2, 3).difference


def test_a_trial_that_native_code_refuses_counts_as_eager():
    graph, settings = graph_of(), _settings.read({"policy": "sync"})
    dispatcher = Dispatcher(Label("net"), graph, [], settings, lambda args: [args[0].sin()])
    for _ in range(4):
        dispatcher([torch.ones(4, dtype=torch.float64)])
    assert (stoker.stats().native_calls, stoker.stats().eager_calls) == (0, 4)
    assert dispatcher.variants.table.loaded[0].trials


def test_a_snapshot_survives_memory_that_a_driver_keeps_out_of_children():
    with mmap.mmap(-1, 4096) as pinned, only_native_calls():
        pinned.madvise(mmap.MADV_DONTFORK)
        stoker.compile(torch.sin, options={"policy": "sync"})(torch.ones(4))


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
    """A server that takes CPU graphs along a GPU's route. Its compiler notes the GPUs it sees
    and its arguments, and fails on a GPU for an arcsine."""
    place = tmp_path_factory.mktemp("stage")
    compiler = compiler_script(
        place,
        """[ -e request ] && printf '[%s]\\n%s\\n' "$CUDA_VISIBLE_DEVICES" "$*" >>log""",
        """[ "$CUDA_VISIBLE_DEVICES" ] && grep -qs 'asin' graph.cpp && exit 1""",
    )
    python = (sys.executable, "-c", REHEARSING)
    with Server(place, python=python, CXX=compiler, CUDA_VISIBLE_DEVICES="3") as running:
        yield running


@pytest.fixture
def rehearsal(stage, monkeypatch):
    monkeypatch.setenv("STOKER_SERVER", stage.url)
    monkeypatch.setattr(gpus, "rehearsing", True)


def stored(stage):
    return Store(stage.home, 10**12).variants(resolvers()[-1].parts.key)


def latest_log(stage):
    return log_of(stage, {"notes": stored(stage)[0].notes})


def gpus_seen(stage):
    return set(re.findall(r"(?m)^\[\d*\]$", latest_log(stage)))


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
    # The host code is for the client's CPU, and a new process finds what jobs share.
    assert set(re.findall(r"-march=(\S+)", latest_log(stage))) == {stored(stage)[0].platform}
    assert f"-I{toolchains_dir()}/" in latest_log(stage)

    # A job for a CPU comes from the warm parent, which has never looked at a GPU.
    monkeypatch.setattr(gpus, "rehearsing", False)
    native(lambda x: x * 2)(at)
    assert gpus_seen(stage) == {"[]"}


def is_untuned(function):
    """Of the code that a new process runs."""
    forget()
    with only_native_calls():
        native(function)(torch.zeros(4))
    assert stoker.wait()
    return resolvers()[-1].variants.table.loaded[0].variant.is_untuned


@pytest.mark.slow
def test_tuned_code_takes_the_place_of_code_that_was_built_without_the_gpu(
    rehearsal, stage, monkeypatch
):
    python = (sys.executable, "-c", REHEARSING)
    with Server(stage.home, python=python, CUDA_VISIBLE_DEVICES="") as without:
        monkeypatch.setenv("STOKER_SERVER", without.url)
        assert is_untuned(torch.tanh) and without.health()["builds"] == 1
    monkeypatch.setenv("STOKER_SERVER", stage.url)
    # The first asks for it, and the second fetches it.
    assert is_untuned(torch.tanh)
    until(lambda: len(stored(stage)) == 2)
    time.sleep(lookups._FRESH_SECONDS)
    assert is_untuned(torch.tanh) and not is_untuned(torch.tanh)


@pytest.mark.slow
def test_a_worker_that_fails_on_its_gpu_builds_without_it(rehearsal, stage):
    assert is_untuned(torch.asin) and gpus_seen(stage) == {"[]"}
    assert "tuning failed" in (stage.home / "server.log").read_text()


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
    assert done.stdout.count("ok   tuned ") == done.stdout.count("ok   untuned ") >= 9
