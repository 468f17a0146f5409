"""The option `precision`: what is rounded, the measured error, and stepping up."""

import copy
import math
import threading
from unittest import TestCase

import pytest
import torch
from support import (
    Server,
    forget,
    kernels_called,
    native,
    only_native_calls,
    resolvers,
    until,
)
from torch import nn

import stoker
from benchmarks import emulation
from stoker._kernels.library import PANELS
from stoker._protocol import platform
from stoker._supply.checks import errors, trials

pytestmark = pytest.mark.skipif(platform.host_platforms()[0] not in PANELS, reason="needs AVX2")
MOST = {"bfloat16": 0.006, "int8": 0.02}


def mlp():
    return nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 100)).eval()


def error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def row():
    [found] = stoker.stats().graphs
    return found


def prepared():
    [each] = resolvers()[-1].variants.table.loaded[0].frozen._prepared.values()
    return each.tensors


def rounded(model, precision, **options):
    """Its first call is native, and not a check."""
    return native(model, {"precision": precision, "verify": False, **options})


class Layers(nn.Module):
    """Each kind of layer that is rounded. Only the stem's three channels are too few."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 3, padding=1)
        self.winograd = nn.Conv2d(32, 48, 3, padding=1)
        self.strided = nn.Conv2d(48, 50, (3, 2), stride=2, padding=1, dilation=(1, 2))
        self.point, self.norm = nn.Conv2d(50, 64, 1), nn.BatchNorm2d(64)
        self.line = nn.Conv1d(64, 64, 3, padding=1)
        self.lstm = nn.LSTM(64, 100, proj_size=60, bidirectional=True)
        self.head = nn.Linear(120, 150)

    def forward(self, x):
        x = self.norm(self.point(self.strided(self.winograd(self.stem(x)).relu()))).relu()
        x = self.line(x.flatten(2))
        return x, self.head(self.lstm(x.permute(2, 0, 1))[0])


@torch.no_grad()
def check_layers(precision):
    model, x = Layers().eval(), torch.randn(2, 3, 19, 17)
    with only_native_calls():
        results = rounded(model, precision)(x)
    for actual, expected in zip(results, model(x)):
        assert actual.dtype == torch.float32 and actual.stride() == expected.stride()
        assert 1e-4 < error(actual, expected) < MOST[precision]
    packings = resolvers()[-1].variants.table.loaded[0].frozen.recipe._packings
    assert [packing.format for packing in packings].count(precision) == 11
    assert stoker.wait(100) and row().precision == precision
    assert row().error == pytest.approx(max(map(error, results, model(x))), rel=0.01)


@pytest.mark.parametrize("precision", MOST)
def test_each_kind_of_layer_is_rounded(precision):
    check_layers(precision)


@pytest.mark.slow
def test_each_kind_of_layer_with_emulated_vnni_and_bf16(tmp_path, monkeypatch):
    with Server(tmp_path / "server", CXX=emulation.compiler(tmp_path)) as server:
        monkeypatch.setenv("STOKER_SERVER", server.url)
        for precision in MOST:
            check_layers(precision)
            forget()
        check_bfloat16_model(freeze=False)


@torch.no_grad()
def test_only_an_input_that_cannot_be_negative_loses_its_sign():
    between = [nn.ReLU(), nn.Identity(), nn.ReLU6(), nn.Hardtanh(), nn.MaxPool2d(2)]
    between.append(nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)))
    layers = [layer for each in between for layer in (each, nn.Conv2d(32, 32, 1))]
    model, x = nn.Sequential(*layers).eval(), torch.randn(1, 32, 8, 8)
    assert error(rounded(model, "int8")(x), model(x)) < MOST["int8"] and stoker.wait(100)
    found = ["no_sign" in node.kwargs for node in kernels_called()["convolve"]]
    assert found == [True, False, True, False, False, True]


@pytest.mark.parametrize(("precision", "share"), [("bfloat16", 0.5), ("int8", 17 / 64)])
@torch.no_grad()
def test_any_number_of_rows_from_small_weights(precision, share):
    model = nn.Sequential(nn.Linear(128, 256, bias=False), nn.ReLU()).eval()
    run = native(model, {"precision": precision, "verify": False}, dynamic=True)
    for rows in (7, 2, 300):
        x = torch.randn(rows, 128)
        with only_native_calls():
            assert error(run(x), model(x)) < MOST[precision]
    assert sum(tensor.nbytes for tensor in prepared()) == share * model[0].weight.nbytes
    x[0, 3], x[1, 3] = math.nan, -math.inf
    assert not (run(x).isfinite() & ~model(x).isfinite()).any()
    assert stoker.wait(100)


@torch.no_grad()
def test_the_error_is_measured_off_the_callers_path(monkeypatch):
    threads, run_both = [], trials.run
    monkeypatch.setattr(
        trials, "run", lambda *a: threads.append(threading.current_thread()) or run_both(*a)
    )
    monkeypatch.setenv("STOKER_PRECISION", " INT8 ")
    model, x = mlp(), torch.randn(9, 128)
    run = stoker.compile(model)
    assert torch.equal(run(x), model(x)) and stoker.wait(200)
    with only_native_calls():
        measured = error(run(x), model(x))
    assert (row().precision, row().error) == ("int8", pytest.approx(measured, rel=1e-3))
    assert "int8" in repr(stoker.stats()) and f"{measured:.2g}" in repr(stoker.stats())
    assert stoker.wait(100)

    # A later process needs only to round the weights, and measures its own calls.
    forget()
    run = stoker.compile(model)
    run(x)
    assert stoker.wait(100)
    with only_native_calls():
        for _ in range(10):
            run(x)
    assert stoker.wait(100) and row().error == pytest.approx(measured, rel=1e-3)
    assert len(threads) == 5 and threading.current_thread() not in threads


@pytest.mark.parametrize("policy", ["async", "sync"])
@pytest.mark.parametrize(("tolerance", "reached"), [(0.0035, "bfloat16"), (1e-5, "full")])
@torch.no_grad()
def test_a_graph_steps_up_before_it_gives_too_large_an_error(
    policy, tolerance, reached, warnings_given
):
    model, x = mlp(), torch.randn(9, 128)
    options = {"precision": "int8", "tolerance": tolerance, "policy": policy, "strict": True}
    run = stoker.compile(model, options=options)
    for _ in range(3):
        assert error(run(x), model(x)) <= tolerance
        assert stoker.wait(200)
    with only_native_calls():
        assert error(run(x), model(x)) <= tolerance
    assert (row().state, row().precision) == ("native", reached)
    assert (row().error is None) == (reached == "full") and "tolerance" in row().reason
    assert len(warnings_given()) == 1 + (reached == "full") and not stoker.stats().failures
    assert "to bfloat16 precision: its error in int8 was 0.00" in warnings_given()[0]


@torch.no_grad()
def test_a_fine_tune_shares_the_code_and_is_measured_by_itself():
    first, second, x = mlp(), mlp(), torch.randn(9, 128)
    # Huge weights for an input that is zero leave int8 no bits for their neighbours.
    x[:, ::32], second[0].weight[:, ::32] = 0, 100
    runs = [native(model, {"precision": "int8"}) for model in (first, second)]
    for _ in range(5):
        runs[0](x)
    assert stoker.wait(100) and row().precision == "int8"
    with only_native_calls():
        runs[1](x)
    assert stoker.wait(200) and row().precision == "bfloat16"
    for run, model in zip(runs, (first, second)):
        with only_native_calls():
            assert error(run(x), model(x)) < MOST["bfloat16"]
    assert stoker.wait(100)


@torch.no_grad()
def test_a_graph_that_draws_random_numbers_is_measured_in_a_call():
    model, x = mlp(), torch.randn(9, 128)
    rounded(lambda x: model(x) + torch.rand(100), "int8")(x)
    assert row().precision == "int8" and 1e-4 < row().error < MOST["int8"]


def test_what_is_not_rounded_says_why():
    model, x = mlp(), torch.randn(9, 128)
    torch.testing.assert_close(rounded(model, "int8")(x), model(x))
    with torch.no_grad():
        torch.testing.assert_close(rounded(model, "int8", target="xla")(x), model(x))
        rounded(lambda x: x.sin(), "int8")(x)
    graphs = stoker.stats().graphs
    assert {(g.state, g.precision, g.error) for g in graphs} == {("native", "full", None)}
    for graph, word in zip(graphs, ("gradients", "xla", "none of its layers"), strict=True):
        assert "full precision" in graph.reason and word in graph.reason


class Attending(Layers):
    def forward(self, x):
        x, out = super().forward(x)
        heads = out.transpose(0, 1).unflatten(-1, (3, 50)).transpose(1, 2)
        return x, nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


@torch.no_grad()
def check_bfloat16_model(freeze):
    model, x = Attending().eval().bfloat16(), torch.randn(2, 3, 19, 17).bfloat16()
    exact = copy.deepcopy(model).double()(x.double())
    with only_native_calls():
        results = native(model, {"freeze": freeze, "verify": False})(x)
    for actual, eager, wide in zip(results, model(x), exact):
        assert actual.dtype == torch.bfloat16 and error(actual, wide) <= 1.05 * error(eager, wide)
    assert (row().precision, row().error) == ("full", None)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_bfloat16_model_is_as_accurate_as_in_eager(freeze):
    check_bfloat16_model(freeze)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_autocast_takes_the_kernels(freeze):
    model, x = mlp(), torch.randn(2, 128)
    run, exact = native(model, {"freeze": freeze}), model(x)
    with torch.autocast("cpu"), only_native_calls():
        actual, eager = [run(x) for _ in range(2)][1], model(x)
    assert actual.dtype == torch.bfloat16 and error(actual, exact) <= 1.05 * error(eager, exact)
    [variant] = resolvers()[-1].store.variants(resolvers()[-1].parts.key)
    code = stoker._supply.http.Client(resolvers()[-1].settings).blob(variant.notes["cpp"])
    assert code.count(b"stoker::linear(") == 2


@torch.no_grad()
def test_a_bundle_keeps_its_precision_and_steps_up_without_a_server(tmp_path, monkeypatch):
    model, x, path = mlp(), torch.randn(9, 128), tmp_path / "bundle"
    stoker.export(model, (x,), options={"precision": "int8", "tolerance": 0.05}).save(path)
    monkeypatch.setenv("STOKER_POLICY", "offline")
    monkeypatch.setenv("STOKER_PRECISION", "bfloat16")
    for options, reached in (({}, "int8"), ({"tolerance": 0}, "full")):
        assert stoker.wait(100)
        forget()
        monkeypatch.setenv("STOKER_HOME", str(tmp_path / reached))
        bundle = stoker.load(path, options=options)
        for _ in range(4):
            assert stoker.wait(100)
            bundle(x)
        with only_native_calls():
            assert error(bundle(x), model(x)) < (MOST["int8"] if reached == "int8" else 1e-6)
        assert row().precision == reached
        assert resolvers()[-1].settings.tolerance == options.get("tolerance", 0.05)
    assert "no account of int8" in repr(stoker.predict(bundle, (x,), hardware="H100"))


def test_a_prediction_says_that_it_is_for_full_precision():
    model, x = mlp(), torch.randn(9, 128)
    for given, says in (
        (model, False),
        (stoker.compile(model, options={"precision": "int8"}), True),
    ):
        assert ("no account of int8" in repr(stoker.predict(given, (x,), hardware="H100"))) == says


def test_compare(capsys):
    model, x = nn.Sequential(mlp(), nn.BatchNorm1d(100), nn.Dropout()), torch.randn(9, 128)
    found = stoker.compare(model, (x,), options={"strict": True})
    assert [r.name for r in found.rows] == ["eager", "default", "freeze", "bfloat16", "int8"]
    eager, default, freeze, bfloat16, int8 = (r.error for r in found.rows)
    assert eager == 0 and max(default, freeze) < 1e-6 < bfloat16 < int8 < MOST["int8"]
    assert all(r.speedup == found.rows[0].seconds / r.seconds and not r.reason for r in found.rows)
    assert repr(found).split()[:4] == ["name", "time", "speed-up", "error"]
    assert "building int8 (4 of 4)" in capsys.readouterr().err and stoker.stats().native_calls > 20
    assert model[1].training and not model[1].num_batches_tracked


def test_the_error_of_results():
    inf, least = math.inf, torch.finfo(torch.float32).min

    def of(*pairs):
        return errors.error_of(*([torch.tensor(each) for each in side] for side in zip(*pairs)))

    assert of(([3.0, 4.5], [3.0, 4.0]), ([1.0], [1.0]), ([1], [2])) == pytest.approx(0.1)
    assert of(([2.0, -inf, math.nan, least], [1.0, -inf, inf, least])) == 1
    assert of(([1.0, math.nan], [1.0, 1.0])) == of(([1.0], [inf])) == of(([1.0], [0.0])) == inf
    assert of(([0.0], [0.0])) == of(([], [])) == 0
    assert of(([1, 2, 3, 4], [1, 2, 3, 5])) == 0.25


@torch.no_grad()
def test_the_tolerance_keeps_holding():
    model, x = mlp(), torch.randn(9, 128)
    model[0].weight[:, 5] = 0
    run = native(model, {"precision": "int8"})
    for _ in range(20):
        run(x)
    assert stoker.wait(100) and row().precision == "int8"
    x[:, 5] = 1e6
    until(lambda: error(run(x), model(x)) < 0.1 and row().precision == "bfloat16")
    with only_native_calls():
        assert stoker.wait(200) and error(run(x), model(x)) < MOST["bfloat16"]


def test_samples_take_under_a_fiftieth_of_the_calls_time(monkeypatch):
    meter, samples = errors.Meter(None, TestCase().id), 0
    monkeypatch.setattr(errors.time, "perf_counter", lambda: 0.01)
    for calls in range(1, 100_001):
        if meter.wants_sample(calls, 0, in_background=True):
            samples += 1
            meter.charge(0.05)
    assert 0.01 < samples * 0.05 / 1000 < 0.02


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.out = nn.Linear(1024, 3072), nn.Linear(1024, 1024)
        self.up, self.down = nn.Linear(1024, 1280), nn.Linear(1280, 1024)
        self.small, self.words = nn.Linear(1024, 256), nn.Linear(256, 4000)
        self.few = nn.Linear(4000, 40)

    def forward(self, x):
        q, k, v = self.heads(x).unflatten(-1, (3, 8, 128)).permute(2, 0, 3, 1, 4)
        x = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.few(self.words(self.small(self.down(self.up(self.out(x)).relu()))))


@torch.no_grad()
def test_int4_gives_bits_by_structure_and_has_a_tolerance_of_its_own():
    model = Block().eval()
    run = native(model, {"precision": "int4"}, dynamic=False)
    for x in [torch.randn(1, 1, 1024) * 10] * 2:
        actual = run(x)
    formats = [call.kwargs["format"] for call in kernels_called()["linear"]]
    assert formats == ["int5", "int4", "int4", "int5", "int6", "int6", "int8"]
    assert 0.03 < error(actual, model(x)) < 0.2 and row().precision == "int4"
    settings = resolvers()[-1].settings
    assert (settings.tolerance, settings.stepped_up().tolerance) == (0.4, 0.1)
    assert settings.stepped_up().rounding == "int8"
