"""Each capability on each of the two other targets."""

import copy
import gc
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import (
    Tagger,
    assert_as_accurate,
    assert_native_equals_eager,
    assert_same_story,
    cli,
    native,
    only_native_calls,
    resnet18,
    run_script,
    tagger_inputs,
)
from torch import nn
from torch.export import Dim
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

import stoker
from stoker import _targets

SYNC = {"policy": "sync", "strict": True}


@pytest.fixture(params=["iree", "xla"])
def target(request, monkeypatch):
    monkeypatch.setenv("STOKER_TARGET", request.param)
    return request.param


def fetched():
    return stoker.stats().builds + stoker.stats().remote_hits


def test_a_known_shape_is_neither_traced_nor_built_again(target):
    def f(x, y):
        return x.cos() + y.sin()

    run = torch.compile(f, backend="stoker", dynamic=True)
    for number, length in enumerate((5, 9, 1000)):
        x, y = torch.randn(length) * 1e4, torch.randn(length)
        before = stoker.stats().eager_calls
        torch.testing.assert_close(run(x, y), f(x, y))
        # IREE's one artifact serves every size, and XLA has a variant for each.
        assert stoker.stats().eager_calls - before == (target == "xla" or not number)
        assert stoker.wait(200)
        with only_native_calls():
            torch.testing.assert_close(run(x, y), f(x, y))
    assert (stoker.stats().traces, fetched()) == (1, 3 if target == "xla" else 1)
    assert len(stoker.stats().graphs) == 1


def test_dtypes_and_layouts(target):
    def f(big, fine, flags, small, half, turned, stepped):
        return (
            *(big + 1, big // -7, big % 5, (fine * 3).tanh(), ~flags ^ (fine > 1), flags.sum()),
            *(small + 200, small.float(), half * 3 + half, turned.exp(), stepped @ turned),
            *(stepped.max(1), torch.where(flags, fine, math.nan).amax(), stepped[:0] + 1),
        )

    wide = (torch.tensor([2**40 + 1, -3]), torch.tensor([1e-9, 1 + 1e-12], dtype=torch.float64))
    narrow = (torch.tensor([True, False]), torch.tensor([7, 250], dtype=torch.uint8))
    strided = (torch.randn(4, 3).t(), torch.randn(2, 7)[:, 1::2])
    args = (*wide, *narrow, torch.randn(9).bfloat16()[1:], *strided)
    assert_native_equals_eager(f, args)
    assert native(f)(*args)[9].stride() == (1, 3)


def test_mutation_and_views(target):
    def story(compile):
        @compile
        def f(state, x):
            state.add_(x)
            both = x * 2
            return state.t()[1], x[1:], both, both[0], x + 0, torch.ones(2)

        state, x = torch.randn(3, 2), torch.randn(3, 2)
        for _ in range(2):
            results = f(state, x)
            for result in (results[0], *results[3:]):
                result.mul_(-2)
            yield results, state, x, results[1].data_ptr() - x.data_ptr()

    assert_same_story(story)


def test_a_scatter_leaves_its_input_and_other_results_alone(target):
    def story(compile):
        @compile
        def f(x, one, index):
            zeros = torch.zeros(6)
            parts = [zeros.scatter(0, places, x[0]) for places in (index, index + 1)]
            single = one.index_add(0, index[:1], x[0, :1])
            return parts, x.flatten().scatter(0, index, -x[1]), single

        x, one = torch.randn(2, 3), torch.ones(1)
        yield f(x, one, torch.tensor([0, 2, 4])), x, one

    assert_same_story(story)


def test_convolutions_at_any_size(target):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, 1, 2))
    calls = [(torch.randn(size),) for size in ((2, 3, 20, 24), (5, 3, 33, 37))]
    assert_native_equals_eager(model.requires_grad_(False), *calls, dynamic=True)


@torch.no_grad()
def test_weights_that_change_after_the_swap_show_and_are_not_held(target):
    model, x = nn.Linear(40, 30), torch.randn(2, 40)
    run, first = native(model), StorageWeakRef(model.weight.untyped_storage())
    for change in (
        lambda: None,
        lambda: model.weight.data.mul_(2),
        lambda: setattr(model.bias, "data", torch.randn(30)),
        lambda: setattr(model, "weight", nn.Parameter(torch.randn(30, 40) / 8)),
    ):
        change()
        with only_native_calls():
            torch.testing.assert_close(run(x), model(x))
    torch._dynamo.reset()
    gc.collect()
    assert first.expired()


@pytest.mark.slow
def test_training(target):
    def story(compile):
        model = nn.Sequential(
            *(nn.Conv2d(2, 4, 3, stride=2, padding=1, groups=2), nn.BatchNorm2d(4), nn.ReLU()),
            *(nn.MaxPool2d(3, 2, 1), nn.Flatten(2), nn.Dropout(0.3), nn.LayerNorm(4)),
        )
        table = nn.Embedding(5, 4)

        @compile
        def loss(x, tokens):
            rows = (model(x) + table(tokens))[:, None]
            mixed = functional.scaled_dot_product_attention(rows, rows, rows, is_causal=True)
            return functional.cross_entropy(mixed.flatten(0, 2), tokens.flatten() % 4)

        for _ in range(2):
            x = torch.randn(3, 2, 8, 8, requires_grad=True)
            loss(x, torch.randint(5, (3, 4))).backward()
            yield (
                x.grad,
                table.weight.grad,
                [p.grad for p in model.parameters()],
                model.state_dict(),
            )

    assert_same_story(story)


def test_an_index_out_of_range_raises_as_in_eager(target):
    def f(x, a, b, c, d):
        return functional.embedding(a, x), x[b], x.gather(0, c[None]), x.index_add(0, d, x[:1])

    run, x, good = native(f), torch.randn(3, 2), [torch.tensor([2]) for _ in range(4)]
    for place, index in ((0, -1), (0, 3), (1, -4), (2, 2**40), (3, 3)):
        given = [*good[:place], torch.tensor([index]), *good[place + 1 :]]
        with pytest.raises((IndexError, RuntimeError)) as eager:
            f(x, *given)
        with pytest.raises(eager.type, match=r"out of (range|bounds)"):
            run(x, *given)
        with only_native_calls():
            torch.testing.assert_close(run(x, *good), f(x, *good))


def test_control_flow_and_symbolic_ints(target):
    def f(x, k):
        chosen = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return chosen[1 : x.shape[0] // 2] * (x.shape[0] / 4) + k, k * 2, x.cumsum(0)

    calls = [(sign * torch.rand(n), k) for sign, n, k in ((1, 8, 3), (-1, 13, -5))]
    assert_native_equals_eager(f, *calls, dynamic=True, fullgraph=True)


@torch.no_grad()
@pytest.mark.slow
def test_the_packed_lstm_is_a_loop(target, tmp_path):
    model, batch, time = Tagger().eval(), Dim("batch"), Dim("time")
    shapes = ({0: batch, 1: time}, {0: batch}, {1: batch}, {1: batch})
    stoker.export(model, tagger_inputs(63, [63]), dynamic_shapes=shapes).save(tmp_path / "lstm")
    run = stoker.load(tmp_path / "lstm", options=SYNC)
    for case in ((63, [63]), (63, [7]), (9, [2, 8, 5, 8]), (9, [1, 1, 9, 1])):
        args = tagger_inputs(*case)
        with only_native_calls():
            torch.testing.assert_close(run(*args), model(*args))
    assert fetched() == (2 if target == "xla" else 1)
    with pytest.raises(RuntimeError, match="greater than 0"):
        run(*tagger_inputs(9, [4, 0, 1, 1]))
    loop = {"iree": "scf.for", "xla": "stablehlo.while"}[target]
    assert loop in cli("show", tmp_path / "lstm", "--ir").stdout


@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "ways"),
    [(nn.LSTM, 1), (nn.GRU, 1), (nn.RNN, 2)],
)
@pytest.mark.slow
def test_a_loop_keeps_each_step_of_the_state_that_it_carries(target, kind, ways):
    layer = kind(3, 4, bidirectional=ways == 2)

    def steps(x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(layer(packed)[0])[0], x.cumsum(0), x.cumsum(1)

    run = native(steps)
    # The second call makes the batch symbolic, while the time stays fixed.
    for lengths in ([4, 2, 5], [3, 5]):
        args = torch.randn(5, len(lengths), 3), torch.tensor(lengths)
        with only_native_calls():
            torch.testing.assert_close(run(*args), steps(*args))


@torch.no_grad()
def test_under_stoker_compile_from_many_threads(target):
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    run, inputs = stoker.compile(model, options=SYNC), list(torch.randn(12, 2, 5, 16))
    with only_native_calls(), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda x: run(x)), inputs))
    torch.testing.assert_close(results, [model(x) for x in inputs])


def test_an_operator_that_the_target_lacks_is_named(target, warnings_given):
    run, x = torch.compile(torch.linalg.eigvalsh, backend="stoker"), torch.eye(3)
    run(x)
    assert not stoker.wait(200)
    torch.testing.assert_close(run(x), torch.ones(3))
    assert "lacks aten._linalg_eigh" in stoker.stats().graphs[0].reason in warnings_given()[0]


def test_what_torch_would_spell_wrongly_stays_uncompiled(target):
    def resized(x):
        return functional.interpolate(x, scale_factor=1.2)

    def sampled(x):
        return x[..., torch.linspace(0.9, 8.9, 5, dtype=torch.long)]

    def doubled(x):
        return [functional.interpolate(x, None, 2, mode) for mode in ("nearest", "bilinear")]

    assert_native_equals_eager(doubled, [torch.randn(1, 2, 4, 10)])
    for function in (resized, sampled):
        with pytest.raises(stoker.StokerError, match="not supported"):
            native(function)(torch.randn(1, 2, 4, 10))


def test_a_missing_extra_gets_its_pip_line(target, monkeypatch):
    monkeypatch.setitem(_targets._PACKAGES, target, ("not-installed==1",) * 2)
    monkeypatch.setattr(_targets, "missing", _targets.missing.__wrapped__)
    with pytest.raises(stoker.StokerError, match=rf"pip install 'stoker\[{target}\]'"):
        native(torch.sin)(torch.ones(2))


@pytest.mark.slow
def test_a_forked_child_and_other_backends_still_work(target):
    script = """
        import os, sys, stoker
        torch.set_num_threads(2)
        f, x = lambda x: (x @ x).tanh(), torch.randn(256, 256) / 16
        run = torch.compile(f, backend="stoker", options={"policy": "sync", "strict": True})
        torch.testing.assert_close(run(x), f(x))
        if not (pid := os.fork()):
            __import__("signal").alarm(60)
            os._exit(not torch.allclose(run(x), f(x), atol=1e-5) or stoker.stats().eager_calls)
        torch.testing.assert_close(torch.compile(f, backend="aot_eager")(x), f(x))
        compilers = [name for name in ("jax", "iree.compiler") if name in sys.modules]
        print(json.dumps([os.waitpid(pid, 0)[1], compilers]))
    """
    assert run_script(script) == [0, []]


def test_an_iree_bundle_runs_with_numpy_and_with_irees_own_tools(tmp_path):
    def f(x, index, state):
        state += 1
        return {"rows": x[index].t() * 2, "state": state}

    args, path = (torch.ones(3, 2), torch.tensor([0, 1]), torch.zeros(1)), tmp_path / "bundle"
    shapes = ({0: Dim("n")}, None, None)
    stoker.export(f, args, dynamic_shapes=shapes, options={"target": "iree"}).save(path)
    script = f"""
import json, sys
sys.modules["torch"] = None
import numpy, stoker
run, state = stoker.load({str(path)!r}), numpy.zeros(1, "float32")
x = numpy.arange(8, dtype="float32").reshape(2, 4).T
out = run(x, numpy.array([3, -4]), state)
try:
    run(x, numpy.array([4, 0]), state)
except stoker.StokerError as error:
    print(json.dumps([out["rows"].tolist(), out["state"] is state, state.tolist(), str(error)[:8]]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == '[[[6.0, 0.0], [14.0, 8.0]], true, [1.0], "an index"]\n', done.stderr

    stoker.export(torch.nn.ReLU(), (torch.ones(2),), options={"target": "iree"}).save(path)
    assert cli("show", path, "--extract", tmp_path / "out").returncode == 0
    [module] = tmp_path.glob("out/*.vmfb")
    tool = Path(sys.executable).with_name("iree-run-module")
    command = [tool, f"--module={module}", "--function=main", "--input=2xf32=-1 3"]
    assert "2xf32=0 3" in subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_the_example_without_torch():
    example = Path(__file__).parents[2] / "examples/without_torch.py"
    assert subprocess.run([sys.executable, example], capture_output=True).stdout.count(b"\n") == 5


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_resnet18(target, training):
    model, x = resnet18().train(training), torch.randn(4, 3, 64, 64)

    def step(model, compile, x):
        with torch.set_grad_enabled(training):
            logits = compile(model)(x).logits
        if not training:
            return logits
        grads = torch.autograd.grad(logits.square().mean(), list(model.parameters()))
        return torch.cat([each.flatten() for each in (logits, *grads)])

    run = native(copy.deepcopy(model))
    step(run, lambda model: model, x)
    before = stoker.stats()
    with only_native_calls():
        actual = step(run, lambda model: model, x)
    eager = step(copy.deepcopy(model), lambda model: model, x)
    assert_as_accurate(actual, eager, step(model.double(), lambda model: model, x.double()))
    assert (stoker.stats().traces, stoker.stats().bytes_sent) == (before.traces, before.bytes_sent)
