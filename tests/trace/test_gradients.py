"""Calls with gradients, traced in the background like any other."""

import contextlib
import copy

import pytest
import torch
from support import halving, native, only_native_calls, run_script
from torch import nn
from torch.utils.checkpoint import checkpoint

import stoker

SYNC = {"policy": "sync", "strict": True}


def assert_in_the_background():
    assert stoker.stats().traces and "in this process" not in repr(stoker.stats())


class Net(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.3), nn.Tanh())
        self.norm, self.head, self.checkpoints = nn.BatchNorm1d(6), nn.Linear(6, 2), checkpoints

    def forward(self, x):
        y = checkpoint(self.block, x, use_reentrant=False) if self.checkpoints else self.block(x)
        return self.head(self.norm(y))


def training(run, swap, mode=contextlib.nullcontext):
    """Each step has two forward passes before its one backward pass."""
    torch.manual_seed(1)
    optimizer, losses = torch.optim.SGD(run.parameters(), 0.1), []
    for step in range(4):
        assert step != 2 or swap(), stoker.stats()
        with mode():
            loss = (run(torch.randn(5, 4)) - run(torch.randn(5, 4))).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses, run.state_dict(), torch.get_rng_state()


@pytest.mark.parametrize("checkpoints", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_swap_in_the_middle_of_training_changes_nothing(checkpoints):
    net = Net(checkpoints)
    expected = training(copy.deepcopy(net), lambda: True)
    torch.testing.assert_close(training(stoker.compile(net), lambda: stoker.wait(200)), expected)
    assert_in_the_background()
    assert (stoker.stats().native_calls, stoker.stats().traces) >= (8, 1)


@pytest.mark.slow
def test_autocast():
    net = nn.Linear(4, 2)
    mode = lambda: torch.autocast("cpu", torch.bfloat16)  # noqa: E731
    expected = training(copy.deepcopy(net), lambda: True, mode)
    actual = training(stoker.compile(net), lambda: stoker.wait(200), mode)
    rounded = lambda found: ([*map(torch.Tensor.bfloat16, (*found[0], *found[1].values()))])  # noqa: E731
    torch.testing.assert_close(rounded(actual), rounded(expected))
    assert_in_the_background()
    assert stoker.stats().native_calls >= 8


def several(a, b):
    first, second = (a * 2).sin(), b.exp().t()
    return first, first[1:], second, second[0], first.detach(), a.argmax(), a


@pytest.mark.parametrize(
    ("used", "target"),
    [
        *[(used, "inductor") for used in [(0,), (1,), (3,), (0, 1, 2, 3)]],
        *[pytest.param((1, 3), target, marks=pytest.mark.slow) for target in ("iree", "xla")],
    ],
)
def test_outputs_that_are_views_or_unused(used, target):
    def story(run):
        torch.manual_seed(0)
        a, b = torch.randn(4, requires_grad=True), torch.randn(2, 3, requires_grad=True)
        outputs = run(a, b)
        loss = sum(outputs[place].square().sum() for place in used)
        loss.backward(retain_graph=True)
        loss.backward()
        outputs[0].detach().zero_()
        outputs[2].detach().zero_()
        return outputs, [out.requires_grad for out in outputs], outputs[-1] is a, a.grad, b.grad

    run = stoker.compile(several, options=SYNC | {"target": target})
    with only_native_calls():
        torch.testing.assert_close(story(run), story(several))
    assert_in_the_background()


def test_a_write_to_an_output_is_differentiated_and_one_to_a_saved_input_raises():
    def story(run):
        x = torch.arange(4.0, requires_grad=True)
        whole, part = run(x)
        part *= 3
        whole.sum().backward()
        outputs = run(y := x * 1)
        y += 1
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            outputs[0].sum().backward()
        return whole, x.grad

    def function(x):
        return (y := x.sin()), y[:2]

    with only_native_calls():
        torch.testing.assert_close(story(stoker.compile(function, options=SYNC)), story(function))


@pytest.mark.slow
def test_sizes_that_vary():
    net = nn.Sequential(nn.Linear(4, 4), nn.GELU())
    run = stoker.compile(net, options=SYNC)
    for rows in (3, 5, 8, 2):
        x = torch.randn(rows, 4, requires_grad=True)
        with only_native_calls():
            found = [torch.autograd.grad(f(x).sum(), [x, *net.parameters()]) for f in (run, net)]
        torch.testing.assert_close(*found)
    assert stoker.stats().traces == 2


def test_both_halves_are_native_after_a_wait():
    run, x = stoker.compile(torch.tanh), torch.randn(7, requires_grad=True)
    run(x).sum().backward()
    assert stoker.wait(200)
    with only_native_calls():
        torch.testing.assert_close(torch.autograd.grad(run(x).sum(), x)[0], x.grad)


def penalty(run):
    x = torch.arange(3.0, requires_grad=True)
    (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
    return torch.autograd.grad((slope * x).sum(), x)


def test_a_call_with_a_double_backward_stays_eager():
    run = stoker.compile(torch.sin)
    for _ in range(2):
        torch.testing.assert_close(penalty(run), penalty(torch.sin))
        assert stoker.wait(200)
    assert "differentiated again" in repr(stoker.stats())
    assert (stoker.stats().traces, stoker.stats().failures) == (0, 0)


def through_compile(model):
    return stoker.compile(model, options=SYNC)


both_routes = pytest.mark.parametrize("compile", [through_compile, native])


def assert_same(story, compile):
    found = []
    for wrap in (compile, lambda model: model):
        torch.manual_seed(0)
        found.append(list(story(wrap)))
    torch.testing.assert_close(*found)
    assert stoker.stats().native_calls


@both_routes
@pytest.mark.parametrize("checkpoints", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_double_backward_after_the_swap(compile, checkpoints):
    def story(compile):
        net, x = Net(checkpoints), torch.randn(5, 4, requires_grad=True)
        loss = compile(net)(x).square().sum()
        yield torch.rand(2)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()
        yield slope, [each.grad for each in (x, *net.parameters())], net.state_dict(), torch.rand(2)

    assert_same(story, compile)


def stages(x):
    first = x.tanh()
    second = (first * x).exp()
    return (second.sum() + first.mean()).square(), second, first, (x - x.flip(0)).abs().sqrt()


@both_routes
def test_gradients_at_results_that_others_are_computed_from(compile):
    def story(compile):
        run, seen = compile(stages), []
        x = torch.randn(3).requires_grad_()
        yield torch.autograd.grad(*(lambda out: (out[0], [out[2]]))(run(x)))
        loss, second, first, _ = run(x)
        yield torch.autograd.grad(loss + second[0], [first, x, second], retain_graph=True)
        first.retain_grad()
        second.register_hook(lambda gradient: seen.append(gradient.clone()) or gradient * 3)
        del second
        (loss + first[1]).backward()
        yield first.grad, x.grad, seen

    assert_same(story, compile)


@both_routes
def test_an_output_that_the_loss_does_not_use_adds_nothing(compile):
    """The last one has an infinite slope in its middle."""

    def story(compile):
        x = torch.randn(3, requires_grad=True)
        for used in ([0], [1, 2]):
            x.grad = None
            outputs = compile(stages)(x)
            sum(outputs[place].sum() for place in used).backward()
            yield x.grad

    with only_native_calls():
        assert_same(story, compile)


@both_routes
def test_a_weight_that_changes_before_the_backward_pass(compile):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    run, x = compile(net), torch.randn(3, 4)
    for _ in range(3):
        loss = run(x).sum()
        with torch.no_grad():
            net[2].weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()
    assert stoker.stats().native_calls == 3


def test_under_a_checkpoint_of_the_callers(warnings_given):
    run, x = stoker.compile(torch.sigmoid), torch.randn(3, requires_grad=True)
    expected = torch.autograd.grad(x.sigmoid().sum(), x)
    for _ in range(2):
        y = checkpoint(run, x, use_reentrant=False)
        assert stoker.wait(200)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)
    assert stoker.stats().native_calls and "checkpoint" in warnings_given()[0]


def test_a_forgotten_no_grad_costs_a_hint(warnings_given):
    net, x = nn.Linear(3, 3).eval(), torch.randn(2, 3)
    run = stoker.compile(net)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            run(x)
            assert stoker.wait(200)
            with only_native_calls():
                torch.testing.assert_close(run(x), net(x))
    [warning] = warnings_given()
    assert "no_grad" in warning


SCRIPT = """
    import sys, stoker
    net, x = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Tanh()), torch.randn(3, 5)
    runs = (stoker.compile(net), net)
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), net.parameters()) for f in runs))
    assert stoker.wait(200), stoker.stats()
    stats = stoker.stats()
    print(json.dumps([stats.native_calls, stats.traces, "torch._dynamo" in sys.modules]))
"""


def test_the_next_run_starts_native():
    assert run_script(SCRIPT) == [0, 1, False]
    assert run_script(SCRIPT) == [2, 0, False]


def test_a_custom_operators_backward_is_never_taken_from_an_old_trace():
    for slope in (2.0, -7.0):
        halving("halve", slope)
        torch._dynamo.reset()
        x = torch.randn(3, requires_grad=True)
        run = stoker.compile(lambda x: torch.ops.stoker_tests.halve(x).sum(), options=SYNC)
        with only_native_calls():
            assert torch.autograd.grad(run(x), x)[0].tolist() == [slope] * 3
    assert "does not guard the code of stoker_tests.halve" in repr(stoker.stats())


def test_gradients_are_traced_after_dynamo_and_autograd_have_run_in_the_process():
    found = run_script("""
        import stoker
        torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(2))
        x = torch.ones(3, requires_grad=True)
        x.sum().backward()
        run = stoker.compile(lambda x: (x * x).sum(), options={"policy": "sync"})
        run(x).backward()
        stats = stoker.stats()
        print(json.dumps([x.grad.tolist(), stats.native_calls, stats.failures]))
    """)
    assert found == [[3.0] * 3, 2, 0]


@pytest.mark.parametrize("at_the_result", [False, True])
def test_only_a_gradient_at_a_result_runs_the_forward_pass_again(at_the_result):
    def scored(x, w):
        return (logits := x @ w), logits.square().mean()

    found, x = [], torch.randn(3, 4)
    for run in (scored, stoker.compile(scored, options={"policy": "sync"})):
        logits, loss = run(x, w := torch.ones(4, 2, requires_grad=True))
        found.append(torch.autograd.grad(loss, [w, logits][: 1 + at_the_result]))
    torch.testing.assert_close(*found)
    assert stoker.stats().native_calls >= 1 and stoker.stats().eager_calls == at_the_result
