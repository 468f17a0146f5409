"""New code is compared with the uncompiled graph before its results are used."""

import shutil
import subprocess
import threading
import time

import msgspec
import pytest
import torch
import torch.nn.functional as F
from support import forget, graph_of, native, only_native_calls, resolvers

import stoker
from stoker._fx.interpret import Uncompiled
from stoker._graph.model import Node, Ref
from stoker._native import overlap
from stoker._store import Store
from stoker._supply.checks import differences, trials

BUMP = 1e-3


def right(state, x):
    state.add_(x[0])
    return (x * 1.375).exp(), x.argmax(1)


def wrong_element(state, x):
    y, index = right(state, x)
    return y + (torch.arange(40) == 39) * (torch.arange(30) == 7)[:, None] * BUMP, index


def wrong_index(state, x):
    y, index = right(state, x)
    return y, index + (torch.arange(30) == 29)


def lost_write(state, x):
    state.mul_(1)
    return (x * 1.375).exp(), x.argmax(1)


def lost_nan(state, x):
    y, index = right(state, x)
    return y.nan_to_num(), index


def slow(state, x):
    y, index = right(state, x)
    waste = torch.outer(x.flatten(), x.flatten()).nan_to_num().sin()
    return y + ((waste @ waste).amax() == -7), index


def inputs():
    x = torch.randn(30, 40, generator=torch.Generator().manual_seed(1))
    x[3, 3] = torch.nan
    return torch.zeros(40), x


@pytest.fixture
def plant(server, home):
    """Has the server answer for `right` with the artifact of another function."""
    store, planted = Store(server.home, 10**12), []

    def variant_of(function):
        forget()
        native(function, {"verify": False})(*inputs())
        return store.variants(resolvers()[-1].parts.key)[0]

    def serve(variant):
        shutil.rmtree(server.home / "store/keys" / variant.parts.key)
        store.add(variant)
        # The server remembers a hit for a second.
        time.sleep(1.1)

    def plant(function):
        own, other = variant_of(right), variant_of(function)
        planted.append(own)
        serve(msgspec.structs.replace(other, parts=own.parts))
        forget()
        shutil.rmtree(home)

    yield plant
    serve(planted[0])


def backend(function, **arguments):
    return torch.compile(function, backend="stoker", **arguments)


def assert_right(run):
    ours, theirs = inputs(), inputs()
    torch.testing.assert_close((run(*ours), ours), (right(*theirs), theirs), equal_nan=True)


@pytest.mark.parametrize(
    ("fault", "says", "compile", "policy"),
    [
        (wrong_element, "output 0, 1 of 1200 elements differ by up to 0.001", backend, "sync"),
        (wrong_element, "output 0, 1 of 1200 elements differ by up to 0.001", backend, "async"),
        (wrong_index, "output 1, 1 of 30 elements differ by up to 1", stoker.compile, "async"),
        (lost_write, "the write to input 0", stoker.compile, "sync"),
        (lost_nan, "at [3, 3] it has 0 for nan", stoker.compile, "async"),
    ],
)
def test_code_that_differs_is_never_used(plant, fault, says, compile, policy, warnings_given):
    plant(fault)
    run = compile(right, options={"policy": policy})
    assert_right(run)
    assert not stoker.wait(200)
    assert_right(run)
    [warning] = warnings_given()
    assert says in warning and (stoker.stats().native_calls, stoker.stats().failures) == (0, 1)

    forget()
    assert_right(compile(right, options={"policy": "offline"}))
    assert says in stoker.stats().graphs[-1].reason and not stoker.stats().native_calls


def test_verify_off_checks_nothing(plant):
    plant(wrong_element)
    with pytest.raises(AssertionError, match="1 / 1200"), only_native_calls():
        assert_right(native(right, {"verify": False}))


@pytest.mark.parametrize("compile", [backend, stoker.compile])
def test_no_call_pays_for_the_check_and_later_processes_make_none(compile, monkeypatch, home):
    threads, run_both = [], trials.run

    def watched(*args, **kwargs):
        threads.append(threading.current_thread())
        return run_both(*args, **kwargs)

    monkeypatch.setattr(trials, "run", watched)
    run = compile(right)
    assert_right(run)
    assert stoker.wait(200)
    with only_native_calls():
        assert_right(run)
    forget()
    subprocess.run(["chmod", "-R", "a-w", home], check=True)
    with only_native_calls():
        assert_right(compile(right))
    subprocess.run(["chmod", "-R", "u+w", home], check=True)
    assert len(threads) == 1 and threads[0] is not threading.main_thread()


def test_weights_that_change_under_the_check_are_no_difference():
    net, x, run_both = torch.nn.Linear(8, 8).requires_grad_(False), torch.randn(2, 8), trials.run

    def disturbed(graph, code, *args, **kwargs):
        monkeypatch.undo()
        step = lambda args: (net.weight.data.add_(1), code(args))[1]  # noqa: E731
        return run_both(graph, step, *args, **kwargs)

    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(trials, "run", disturbed)
    run = backend(net)
    run(x)
    assert stoker.wait(200) and trials.run is run_both
    with only_native_calls():
        torch.testing.assert_close(run(x), net(x))


def test_side_effects_and_random_draws_happen_once(home):
    calls = []

    @torch.library.custom_op("stoker_tests::ticket", mutates_args=())
    def ticket(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x + len(calls) + torch.rand(1)

    ticket.register_fake(lambda x: torch.empty_like(x))

    def step(state):
        state.add_(F.dropout(ticket(state.cos()), 0.5))
        return ticket(state) * torch.rand(8)

    seen = []
    for run in (step, native(step)):
        calls.clear()
        torch.manual_seed(0)
        state = torch.zeros(8)
        seen.append([run(state), run(state), state, len(calls), torch.get_rng_state()])
    torch.testing.assert_close(*seen)
    assert stoker.stats().native_calls == 2 and len(list(home.glob("checks/*"))) == 1


@pytest.mark.parametrize("policy", ["async", "sync"])
def test_code_that_is_clearly_slower_is_set_aside(plant, policy, warnings_given):
    plant(slow)
    for _ in range(2):
        run = backend(right, options={"policy": policy})
        assert_right(run)
        assert stoker.wait(200)
        before = stoker.stats()
        assert_right(run)
        [graph] = stoker.stats().graphs
        assert graph.state == "eager" and "times as long" in graph.reason
        assert stoker.stats().eager_calls == before.eager_calls + 1
        assert not before.failures and not warnings_given()
        forget()
    for options in ({"strict": True}, {"target": "inductor"}):
        with only_native_calls():
            assert_right(backend(right, options=options))
        forget()


def judged(nodes, x, change):
    """What the check says of a graph's own results, once changed."""
    graph = graph_of(*nodes)
    uncompiled = Uncompiled(graph.body)
    outcome = trials.run(graph, lambda args: [change(*args)], uncompiled, [x], False, rounds=False)
    assert outcome.conclusive
    return outcome.difference


def test_a_tie_is_no_difference():
    top = [Node("aten.topk.default", (Ref(0), 2)), Node("operator.getitem", (Ref(1), 1))]
    x = torch.tensor([1.0, 5, 5, 5])
    for chosen in ([1, 2], [3, 2], [2, 1]):
        assert not judged(top, x, lambda _, chosen=chosen: torch.tensor(chosen))
    assert judged(top, torch.tensor([1.0, 2, 5, 6]), lambda _: torch.tensor([3, 1]))

    best = [Node("aten.sin.default", (Ref(0),)), Node("aten.argmax.default", (Ref(1),))]
    assert not judged(best, torch.tensor([0, 1, 1 + 1e-7, 0]), lambda _: torch.tensor(1))
    assert judged(best, torch.tensor([0, 1, 1.001, 0]), lambda _: torch.tensor(1))


def test_rounding_and_unwritten_memory_are_no_difference():
    nodes = [Node("aten.add.Tensor", (Ref(0), 1000.1)), Node("aten.sub.Tensor", (Ref(1), 1000.1))]
    x = torch.rand(4) / 100
    assert not judged(nodes, x, lambda x: x.clone())
    assert judged(nodes, x, lambda x: x + 0.1)
    norm = Node("aten.native_layer_norm.default", (Ref(0), (4,), None, None, 1e-5))
    nodes = [norm, Node("operator.getitem", (Ref(1), 0))]
    far = torch.tensor([0.1, 0.3, 0.2, 0.7]) + 1e5
    assert not judged(nodes, far, lambda x: F.layer_norm(x, [4]) + 0.02)
    assert judged(nodes, far - 1e5, lambda x: F.layer_norm(x, [4]) + 0.02)
    empty = [Node("aten.empty_like.default", (Ref(0),))]
    assert not judged(empty, x, lambda _: torch.tensor([torch.nan, 1e30, 0, -5]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
def test_one_element_is_noticed_beside_a_masks_huge_values(dtype):
    expected = torch.randn(64, 64).masked_fill(torch.rand(64, 64) < 0.6, -1e30).to(dtype)
    expected[5, 5] = 1
    actual = expected.clone()
    actual[5, 5] = 1.25
    place, text = differences.find([actual], [expected], lambda *_: [expected], lenient=True)
    assert place == 0 and "at [5, 5]" in text


def test_a_warm_up_on_zeros_is_not_all_that_is_checked(plant):
    plant(right_on_zeros)
    run = stoker.compile(right)
    run(torch.zeros(40), torch.zeros(30, 40))
    assert not stoker.wait(200) and "differs" in stoker.stats().graphs[-1].reason
    assert_right(run)


def right_on_zeros(state, x):
    return right(state, x * 1.01)


def test_a_copy_keeps_the_bytes_of_booleans():
    mask = torch.tensor([[0, 255], [2, 1]], dtype=torch.uint8).t()
    assert torch.equal(overlap.copy_of(mask.view(torch.bool)).view(torch.uint8), mask)


def in_dynamo(patch):
    """It takes one function for another."""
    from torch._dynamo.output_graph import OutputGraph

    def create_proxy(self, kind, target, *args, **kwargs):
        return stock(self, kind, torch.sinh if target is torch.sin else target, *args, **kwargs)

    stock = OutputGraph.create_proxy
    patch.setattr(OutputGraph, "create_proxy", create_proxy)


def in_aot_autograd(patch):
    """It gets only the backward graph wrong."""
    from torch.fx.experimental.proxy_tensor import PythonKeyTracer

    def create_node(self, kind, target, *args, **kwargs):
        wrong = torch.ops.aten.cosh.default if target is torch.ops.aten.cos.default else target
        return stock(self, kind, wrong, *args, **kwargs)

    stock = PythonKeyTracer.create_node
    patch.setattr(PythonKeyTracer, "create_node", create_node)


@pytest.mark.parametrize("first", [torch.zeros, torch.randn])
@pytest.mark.parametrize(("fault", "says"), [(in_dynamo, "result"), (in_aot_autograd, "gradient")])
def test_a_trace_that_differs_from_eager_is_never_used(fault, says, first, monkeypatch, home):
    fault(monkeypatch)
    run = stoker.compile(lambda x: torch.sin(x) * 2)
    for x in (first(5).requires_grad_(), *(torch.randn(5, requires_grad=True) for _ in "12")):
        torch.testing.assert_close(y := run(x), x.sin() * 2)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos() * 2)
        assert not stoker.wait(200)
    [graph] = stoker.stats().graphs
    assert "traces it wrongly" in graph.reason and says in graph.reason
    assert (stoker.stats().failures, list(home.glob("traces/*/*"))) == (1, [])


def test_a_trace_that_cannot_be_compared_with_eager_says_so(tmp_path):
    def logged(x):
        if not torch.compiler.is_compiling():
            (tmp_path / "log").write_text("called")
        return x * 8.5

    run = stoker.compile(logged, options={"policy": "sync"})
    with only_native_calls():
        assert run(torch.ones(3)).tolist() == [8.5] * 3
    assert "not compared with eager, which failed: PermissionError" in repr(stoker.stats())
