"""The tests that test_standin.py runs under standin.py, in a process that has started CUDA."""

from gpu import interpreter  # isort: skip  # It has to come before Triton.

import copy
import ctypes
import os
import threading
from pathlib import Path

import httpx
import pytest
import torch
import torch.nn.functional as F
from gpu import artifacts, programs, standin
from gpu.interpreter import interpreting, moved, to_gpu, to_host
from msgspec.structs import replace
from support import build, forget, native, only_native_calls, resolvers, run_script
from targets import test_faults

import stoker
from stoker._fx import attention
from stoker._graph import codec
from stoker._protocol import messages
from stoker._targets.inductor import libraries
from stoker._targets.inductor.manifest import Manifest
from stoker._targets.inductor.replay import can_replay
from stoker._torch import versions

UNCHECKED = {"verify": False}
SYNC = {"policy": "sync", **UNCHECKED}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path))
    torch.manual_seed(0)
    yield
    forget()


def manifest_of(resolver):
    [variant] = (store := programs.servers_store()).variants(resolver.parts.key)
    return codec.unpack(store.get(variant.blobs["manifest"]), Manifest, "manifest")


@pytest.mark.parametrize(
    ("program", "depth", "graphs"),
    [
        (programs.minilm, 6, 1),
        (programs.resnet50, (3, 4, 6, 3), 1),
        # Further layers would add calls, and no kernel. From 9 on, it is built in pieces.
        (programs.smollm2, 9 if versions.since(16) else 2, 2),
        (programs.training, 1, 2),
    ],
    ids=["minilm", "resnet50", "smollm2", "training"],
)
def test_a_program_is_built_for_each_capability(program, depth, graphs):
    found, store = programs.variants_of(program("cuda", depth)), programs.servers_store()
    assert len(found) == graphs
    with httpx.Client(base_url=os.environ["STOKER_SERVER"], timeout=60, trust_env=False) as http:
        for traced in found.values():
            for gpu in standin.GPUS.values():
                parts, graph = replace(traced.parts, gpu=str(gpu)), store.get(traced.notes["graph"])
                request = messages.BuildRequest(parts, graph, traced.hints, traced.platform)
                assert (status := build(http, request))["state"] == "done", status
                [variant] = store.variants(parts.key)
                code, library = store.get(variant.notes["cpp"]), store.get(variant.blobs["model"])
                assert variant.is_untuned
                assert artifacts.assert_launchable(code.decode(), library, gpu) >= 4
                assert (b"stoker::run_steps(inputs" in code) == (depth == 9)
                with libraries.memory_file(library) as path:
                    assert ctypes.CDLL(path, os.RTLD_NOW).stoker_launch


def assert_same(function, *calls, **kwargs):
    """As in test_faults.py, with eager on the CPU."""
    compiled = native(function, UNCHECKED, **kwargs)
    for args in calls:
        ours, eager, before = moved(to_gpu, args), copy.deepcopy(args), interpreter.eager_launches()
        with interpreting() as seen, only_native_calls():
            actual = moved(to_host, (compiled(*ours), ours))
        assert seen.streams and not seen.errors and interpreter.eager_launches() == before
        torch.testing.assert_close(actual, (function(*eager), eager), equal_nan=True)


@pytest.mark.parametrize(
    "fault",
    """copies_of_written_inputs scatters_in_place second_writes whole_writes clamped_indices
    flat_positions reversed_indices neutral_constants small_arguments overflow whole_zeros
    compared_bools""".split(),  # noqa: SIM905
)
def test_interpreted_kernels_equal_eager_in_the_table_of_faults(fault, monkeypatch):
    class Compared(BaseException):
        """What a test does afterwards needs eager's kernels."""

    def once(*args, **kwargs):
        assert_same(*args, **kwargs)
        raise Compared

    monkeypatch.setattr(test_faults, "assert_same", once)
    with pytest.raises(Compared):
        getattr(test_faults, f"test_{fault}")()


def test_interpreted_kernels_equal_eager_in_a_layer_at_any_size():
    def layer(table, at, weight, scale):
        x = F.layer_norm(F.embedding(at, table), [24])
        return F.gelu(x @ weight).softmax(-1) * scale, (x.half() + 256) - 256

    table, weight = torch.randn(50, 24), torch.randn(24, 40)
    calls = [(table, torch.randint(50, sizes), weight, 0.5) for sizes in ((3, 7), (5, 19))]
    assert_same(layer, *calls, dynamic=True)
    assert stoker.stats().builds == 1


def test_interpreted_kernels_equal_eager_in_pieces():
    def deep(x, *weights):
        for weight in weights:
            for _ in range(8):
                x = (x * weight).sin() / 2 + x.mean(1, keepdim=True) / 4
        return x

    assert_same(deep, [torch.randn(3, 20), *(torch.rand(20) for _ in range(9))])
    [variant] = (store := programs.servers_store()).variants(resolvers()[0].parts.key)
    assert b"pieces, of which" in store.get(variant.notes["log"])


def test_a_negative_index_trips_the_kernels_assertion():
    def indexed(x, a, b, c, d, labels):
        picked = F.embedding(a, x), x.index_select(1, b), x.gather(0, c[None])
        return picked, x.scatter(1, d[None], 1.0), F.nll_loss(x, labels, ignore_index=-2)

    good = [torch.randn(3, 4), *(torch.tensor([0, 2, 1]) for _ in "abcd"), torch.tensor([3, -2, 0])]
    assert_same(indexed, good)
    [variant] = (store := programs.servers_store()).variants(resolvers()[0].parts.key)
    assert b"__assertfail" in store.get(variant.blobs["model"])
    for place in range(1, len(good)):
        bad = copy.deepcopy(good)
        bad[place][-1] = -1
        with pytest.raises((IndexError, RuntimeError)):
            indexed(*bad)
        with interpreting() as seen:
            native(indexed, UNCHECKED)(*moved(to_gpu, bad))
        assert "index out of bounds" in str(seen.errors), place


def test_a_size_is_not_rounded_in_another_way():
    compiled = stoker.compile(lambda x: x * round(len(x) * 0.005, 2), dynamic=True, options=SYNC)
    compiled(torch.ones(45).cuda())
    assert "cannot round a symbolic number" in str(stoker.stats())
    assert not stoker.stats().native_calls


def test_a_call_runs_on_the_callers_stream_also_from_a_new_thread():
    compiled, x = native(lambda x: x.cos() + 1, UNCHECKED), torch.randn(40)
    given, side, results = to_gpu(x), torch.cuda.Stream(), []

    def call():
        with torch.cuda.stream(side):
            results.append(to_host(compiled(given)))

    with interpreting() as seen, only_native_calls():
        compiled(given)
        (thread := threading.Thread(target=call)).start()
        thread.join()
    assert seen.streams == [0, side.cuda_stream]
    torch.testing.assert_close(results, [x.cos() + 1])


def test_attention_is_native_both_ways_and_can_be_replayed():
    """torch's operators run here but for their kernels, so the seeds lie where they really do."""

    def attend(x):
        return F.scaled_dot_product_attention(x, x * 2, x + 1)

    compiled = stoker.compile(attend, options=SYNC)
    x = torch.empty(2, 4, 32, 16, device="cuda", requires_grad=True)
    with only_native_calls():
        out = compiled(x)
        # Newer versions keep them on the GPU.
        assert any(each.is_cpu for each in out.grad_fn.saved_tensors) or versions.since(12)
        torch.autograd.grad(out, x, torch.empty_like(out))
    assert stoker.stats().native_calls == 2
    forward, backward = sorted(resolvers(), key=lambda each: each.row.name)
    assert len(attention.state_outputs(forward.variants.graph)) == 2
    assert len(attention.state_inputs(backward.variants.graph)) == 2
    assert not manifest_of(forward).sites
    with torch.no_grad(), only_native_calls():
        compiled(x)
    for each in (backward, resolvers()[-1]):
        assert can_replay(each.variants.graph, manifest_of(each))


SERVED = """
import stoker, sys
model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.ReLU()).cuda()
compiled, x = stoker.compile(model, options={"verify": False}), torch.ones(3, 8).cuda()
with torch.no_grad():
    compiled(x)
    first = stoker.stats().native_calls
    assert stoker.wait(), stoker.stats()
    compiled(x)
stats = stoker.stats()
print(json.dumps([first, stats.native_calls, stats.traces, "torch._dynamo" in sys.modules]))
"""


def test_no_call_waits_for_tracing_and_the_trace_serves_other_processes(tmp_path):
    from cryptography.hazmat.primitives import serialization as pem
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    from stoker._protocol.signing import Signer

    forms = pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()
    (key := tmp_path / "key").write_bytes(Ed25519PrivateKey.generate().private_bytes(*forms))
    assert run_script(SERVED, STOKER_PUBLISH_KEY=key) == [0, 1, 1, False]
    assert run_script(SERVED) == [1, 2, 0, False]
    # The server's code is not signed, so only the trace is of use to this one.
    shared = SERVED.partition("    first =")[0] + (
        "stoker.wait()\nprint(json.dumps([stoker.stats().traces, len(stoker.stats().graphs)]))"
    )
    given = {"STOKER_HOME": tmp_path / "other", "STOKER_PUBLIC_KEY": Signer(key).public_key}
    assert run_script(shared, **given) == [0, 1]
    assert list(Path(given["STOKER_HOME"]).glob("traces/*/*.shared"))


def test_a_constant_is_moved_to_the_gpu_once():
    def shifted(x):
        half = torch.tensor(0.5, device=x.device, dtype=torch.half)
        return x * torch.tensor([1.0, 2, 3, 4], device=x.device) + half + x.new_tensor([2, 2, 2, 1])

    compiled, x = stoker.compile(shifted, options=SYNC), torch.randn(4)
    with interpreting(), only_native_calls():
        results = [to_host(compiled(to_gpu(x))) for _ in range(2)]
    torch.testing.assert_close(results, [shifted(x)] * 2)
    assert not any(graph.reason for graph in stoker.stats().graphs)
    assert can_replay(resolvers()[0].variants.graph, manifest_of(resolvers()[0]))


def test_a_trace_holds_only_with_the_settings_that_chose_its_kernels():
    compiled, x = stoker.compile(lambda x: x.cos() + 1, options=SYNC), torch.ones(40).cuda()
    compiled(x), compiled(x)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        compiled(x)
    assert (stoker.stats().traces, stoker.stats().native_calls) == (2, 3)


def test_a_call_whose_tracing_needs_the_gpu_says_so():
    limit = torch.ones(()).cuda()

    @torch.compiler.assume_constant_result
    def read():
        return limit.item()

    with pytest.warns(match="traced in this process.*needs the GPU itself, for cuda\\w+ in read"):
        stoker.compile(lambda x: x.cos() + read(), options=SYNC)(torch.ones(40).cuda())
    assert stoker.stats().native_calls == 1


def test_a_model_on_the_cpu_is_still_traced_in_the_background():
    compiled, x = stoker.compile(torch.sin, options={"policy": "sync"}), torch.randn(9)
    assert torch.cuda.is_initialized()
    with only_native_calls():
        torch.testing.assert_close(compiled(x), x.sin())
    assert not any(graph.reason for graph in stoker.stats().graphs)
