"""What a user gets from torch.compile(model, backend="stoker")."""

import struct

import pytest
import torch
from support import (
    cli,
    finish,
    forget,
    native,
    only_native_calls,
    run_script,
    start_script,
    until,
)
from torch import nn

import stoker
from stoker._protocol import platform
from stoker._store import Store

SCRIPT = """
    import os
    gain = float(os.environ["GAIN"])
    def wave(x):
        return x.sin() * gain
    x = torch.randn(64)
    torch.testing.assert_close(torch.compile(wave, backend="stoker")(x), wave(x))
    import stoker
    first = stoker.stats()
    if "HURRY" not in os.environ:
        assert stoker.wait(200), stoker.stats()
    last = stoker.stats()
    print(json.dumps([first.native_calls, last.local_hits, last.remote_hits, last.builds]))
"""


def test_the_public_names():
    names = "Bundle Comparison Prediction Stats StokerError compare compile export load predict"
    assert " ".join(stoker.__all__) == f"{names} stats wait"
    assert all(hasattr(stoker, name) for name in stoker.__all__)


def test_a_repeated_call_is_not_traced_sent_or_built_again():
    def wave(x, y):
        return torch.cos(x) + torch.sin(y)

    compiled, x, y = torch.compile(wave, backend="stoker"), torch.randn(10, 9), torch.randn(10, 9)
    torch.testing.assert_close(compiled(x, y), wave(x, y))
    assert (stoker.stats().eager_calls, stoker.stats().graphs[0].state) == (1, "pending")
    assert stoker.wait(200)
    before = stoker.stats()
    for _ in range(3):
        torch.testing.assert_close(compiled(x, y), wave(x, y))
    after = stoker.stats()
    assert (after.traces, after.builds, after.native_calls, after.eager_calls) == (1, 1, 3, 1)
    assert after.bytes_sent == before.bytes_sent > 0
    assert str(after).splitlines()[-1].split()[:4] == [
        after.graphs[0].key[:12],
        "wave",
        "native",
        "4",
    ]


def test_symbolic_shapes_across_a_graph_break():
    def bar(a, b):
        x = a / (torch.abs(a) + 1)
        if b.sum() < 0:
            b = b * -1
        return x * b

    compiled = torch.compile(bar, backend="stoker")

    def call_with(*lengths):
        for n in lengths:
            for sign in (1, -1):
                a, b = torch.randn(n), sign * torch.rand(n)
                torch.testing.assert_close(compiled(a, b), bar(a, b))

    call_with(2, 4)
    assert stoker.wait(200)
    before = stoker.stats()
    with only_native_calls():
        call_with(2, 4, 3, 17, 1000, 4097, 100_000)
    after = stoker.stats()
    assert (after.builds, after.traces) == (before.builds, before.traces)
    assert {graph.state for graph in after.graphs} == {"native"}


def test_later_processes_and_other_machines_need_no_build_and_no_compiler(tmp_path):
    tripwire = tmp_path / "bin" / "g++"
    tripwire.parent.mkdir()
    tripwire.write_text(f"#!/bin/sh\n: > {tmp_path / 'started'}\nexit 1\n")
    tripwire.chmod(0o755)
    bare = {"GAIN": 1.5, "PATH": tripwire.parent, "CXX": tripwire}
    assert run_script(SCRIPT, **bare) == [0, 0, 0, 1]
    assert run_script(SCRIPT, **bare, STOKER_SERVER="") == [1, 1, 0, 0]
    assert run_script(SCRIPT, **bare, STOKER_HOME=tmp_path / "elsewhere") == [0, 0, 1, 0]
    assert not (tmp_path / "started").exists()


@pytest.mark.slow
def test_equal_jobs_from_many_processes_are_built_once(server, tmp_path):
    before = server.health()["builds"]
    clients = [start_script(SCRIPT, GAIN=2.5, STOKER_HOME=tmp_path / str(n)) for n in range(3)]
    assert all(sum(finish(client)[1:]) == 1 for client in clients)
    assert server.health()["builds"] == before + 1


def test_the_embedded_server_outlives_a_short_script(embedded, home):
    assert run_script(SCRIPT, GAIN=3.5, HURRY=1)[0] == 0
    until(lambda: Store(home, 1).count() == 1)
    assert run_script(SCRIPT, GAIN=3.5) == [1, 1, 0, 0]
    assert cli("status").returncode == 0
    assert "has stopped" in cli("stop").stdout
    assert cli("status").returncode == 1


@torch.no_grad()
def test_no_tensor_leaves_and_a_fine_tune_is_a_hit(server, monkeypatch, tmp_path):
    class Private(nn.Linear):
        def forward(self, secret_name):
            return super().forward(secret_name) * torch.tensor([1234.5, 2345.5, 3456.5])

    model, tuned, x = Private(5, 3), Private(5, 3), torch.randn(2, 5)
    torch.testing.assert_close(native(model)(x), model(x))
    [variant] = server.http.get(f"/v1/keys/{stoker.stats().graphs[0].key}").json()["variants"]
    sent = server.http.get(f"/v1/blobs/{variant['notes']['graph']}").content
    for value in [*model.weight.flatten().tolist(), *x.flatten().tolist(), 1234.5]:
        assert not any(struct.pack(form, value) in sent for form in ("<f", ">f", "<d", ">d"))
    assert b"secret" not in sent and b"Private" not in sent

    forget()
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "elsewhere"))
    torch.testing.assert_close(native(tuned)(x), tuned(x))
    stats = stoker.stats()
    assert (stats.remote_hits, stats.builds, stats.bytes_sent, stats.native_calls) == (1, 0, 0, 1)


def test_offline_uses_only_the_local_store():
    x = torch.randn(3)
    with pytest.raises(stoker.StokerError, match="offline"):
        native(torch.tanh, {"policy": "offline"})(x)
    assert stoker.stats().bytes_sent == 0
    forget()
    native(torch.tanh)(x)
    forget()
    with only_native_calls():
        torch.testing.assert_close(native(torch.tanh, {"policy": "offline"})(x), x.tanh())


def test_the_kill_switch_beats_options(monkeypatch, home):
    monkeypatch.setenv("STOKER_POLICY", "off")
    torch.testing.assert_close(native(torch.exp)(torch.zeros(2)), torch.ones(2))
    stats = stoker.stats()
    assert (stats.eager_calls, stats.failures, stats.graphs[0].reason) == (
        1,
        0,
        "the policy is off",
    )
    assert not stoker.wait() and not home.exists()


@pytest.mark.slow
def test_other_platforms_are_built_too(monkeypatch, home):
    lowest = platform.host_platforms()[-1]
    monkeypatch.setenv("STOKER_PLATFORM", lowest)
    native(torch.cosh)(torch.ones(40))
    assert stoker.wait(200)
    variants = Store(home, 1).variants(stoker.stats().graphs[0].key)
    assert {variant.platform for variant in variants} == {lowest, platform.host_platforms()[0]}

    forget()
    monkeypatch.setattr(platform, "host_platforms", lambda: (lowest,))
    with only_native_calls():
        result = native(torch.cosh, {"policy": "offline"})(torch.ones(40))
    torch.testing.assert_close(result, torch.ones(40).cosh())


def test_what_cannot_be_encoded_runs_uncompiled_and_says_why(warnings_given):
    def widen(x):
        return x.view(torch.bits1x8).clone().view(torch.uint8)

    x = torch.arange(4, dtype=torch.uint8)
    assert torch.equal(torch.compile(widen, backend="stoker")(x), x)
    [graph] = stoker.stats().graphs
    assert (graph.state, stoker.stats().eager_calls, stoker.wait()) == ("eager", 1, False)
    assert "bits1x8" in graph.reason and "bits1x8" in warnings_given()[0]
