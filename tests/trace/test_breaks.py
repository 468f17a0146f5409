"""Code with graph breaks runs as Python, around the modules that it calls."""

import copy
import gc
import weakref

import pytest
import torch
from support import only_native_calls, run_script
from torch import nn
from torch.utils.checkpoint import checkpoint

import stoker

SYNC = {"policy": "sync", "strict": True}


def reasons():
    return " ".join(f"{graph.name}: {graph.reason}" for graph in stoker.stats().graphs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def __call__(self, *args):
        return super().__call__(*args)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Talkative(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers, self.relu = nn.ModuleList(layers or (Block() for _ in range(3))), nn.ReLU()

    def forward(self, x, text="step"):
        for layer in self.layers:
            print(text)
            x = self.relu(layer(x))
        return x


@torch.no_grad()
def test_no_call_waits_and_nothing_is_printed_twice(capfd, warnings_given):
    net, x = Talkative(), torch.randn(2, 4)
    expected, run = net(x, "eager"), stoker.compile(net)
    for text, settled in (("one", False), ("two", True)):
        torch.testing.assert_close(run(x, text), expected)
        assert stoker.wait(200) is settled, stoker.stats()
    with only_native_calls():
        torch.testing.assert_close(run(x, "three"), expected)
    assert (
        capfd.readouterr().out.split() == ["eager"] * 3 + ["one"] * 3 + ["two"] * 3 + ["three"] * 3
    )
    assert (stoker.stats().traces, stoker.stats().native_calls) == (1, 3)
    assert "runs as Python" in reasons() and "graph break" in reasons() and not warnings_given()


@pytest.mark.parametrize("options", [{}, pytest.param({"freeze": True}, marks=pytest.mark.slow)])
@torch.no_grad()
def test_nested_breaks_hooks_and_changed_weights(options):
    inner, x = Talkative(), torch.randn(2, 4)
    net = Talkative(inner, Block())
    run = stoker.compile(net, options=SYNC | options)
    for change in (
        lambda: None,
        lambda: inner.layers[1].linear.weight.mul_(2),
        lambda: inner.layers[0].register_forward_hook(lambda *seen: seen[2] * 3),
    ):
        change()
        before = stoker.stats().native_calls
        torch.testing.assert_close(run(x), net(x))
        assert stoker.stats().native_calls - before == 4
    assert "in this process" not in reasons()


def test_gradients_flow_through_the_python_between_modules():
    net, x = Talkative(), torch.randn(2, 4, requires_grad=True)
    runs = stoker.compile(net, options=SYNC), net
    found = [torch.autograd.grad(f(x).square().sum(), [x, *net.parameters()]) for f in runs]
    torch.testing.assert_close(*found)
    assert (stoker.stats().native_calls, stoker.stats().eager_calls) == (6, 0)


class Choice(nn.Module):
    def forward(self, x):
        return x.sin() if x.sum().item() > 0 else x.cos()


@torch.no_grad()
def test_a_small_module_that_breaks_stays_eager_and_says_so():
    net, x = nn.Sequential(Block(), Choice()), torch.randn(2, 4)
    torch.testing.assert_close(stoker.compile(net, options=SYNC)(x), net(x))
    assert (stoker.stats().native_calls, stoker.stats().eager_calls) == (1, 1)
    assert "Choice: a branch on a tensor's value at" in reasons() and stoker.wait(0)


@torch.no_grad()
def test_what_is_disabled_stays_eager():
    first, second, x = Block(), Block(), torch.randn(2, 4)
    helper = torch.compiler.disable(lambda y: second(y))

    def function(y):
        return torch.compiler.disable(second)(helper(first(y)))

    torch.testing.assert_close(stoker.compile(function, options=SYNC)(x), function(x))
    assert stoker.stats().native_calls == 1


def test_a_checkpoint_between_breaks_recomputes_what_it_ran():
    block, x = Block(), torch.randn(2, 4, requires_grad=True)

    def function(y):
        print()
        return checkpoint(block, block(y), use_reentrant=False)

    runs = stoker.compile(function, options=SYNC), function
    torch.testing.assert_close(*(torch.autograd.grad(f(x).square().sum(), x) for f in runs))
    assert stoker.stats().native_calls == 2 and "checkpoint" in reasons()


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return self.block(x) * 2

    def embed(self, x):
        """Goes straight to a submodule."""
        return self.block(x)


@torch.no_grad()
def test_a_method_that_goes_straight_to_a_submodule():
    net, x = Holder(), torch.randn(2, 4)
    run = stoker.compile(net, options=SYNC)
    with only_native_calls():
        for each in (run, run.embed, run, copy.deepcopy(run).embed):
            torch.testing.assert_close(each(x), net(x) if each is run else net.embed(x))
    # The model's own trace holds with and without the gate on nn.Module.
    assert (stoker.stats().native_calls, stoker.stats().traces) == (4, 2)
    assert run.embed.__doc__ == net.embed.__doc__
    torch.testing.assert_close(
        torch.compile(run.embed, backend="eager", fullgraph=True)(x), net.embed(x)
    )
    inside = torch.compile(lambda x: (run(x), run.embed(x)), backend="eager", fullgraph=True)
    torch.testing.assert_close(inside(x), (net(x), net.embed(x)))


@torch.no_grad()
def test_a_dropped_model_is_freed():
    run = stoker.compile(Talkative(), options=SYNC)
    run(torch.randn(2, 4))
    weight = weakref.ref(run.layers[0].linear.weight)
    gc.disable()
    try:
        del run
        assert weight() is None and stoker.stats().native_calls == 3
    finally:
        gc.enable()


def test_fullgraph_raises():
    with pytest.raises(Exception, match="print"):
        stoker.compile(Talkative(), fullgraph=True, options=SYNC)(torch.randn(2, 4))


SCRIPT = """
    import sys, stoker
    sys.path.insert(0, {folder!r})
    import helper
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(5, 5)
        def forward(self, x):
            return helper.last(self.linear(x))
    net, x = Net(), torch.randn(3, 5)
    run, first = stoker.compile(net), None
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(run(x), net(x))
            first = stoker.stats().native_calls if first is None else first
            stoker.wait(200)
    assert stoker.wait(0), stoker.stats()
    stats = stoker.stats()
    found = ["as Python" in repr(stats), "torch._dynamo" in sys.modules]
    print(json.dumps([first, stats.traces, *found]))
"""


def test_the_next_process_starts_native_until_the_break_is_edited_away(tmp_path):
    script, helper = SCRIPT.format(folder=str(tmp_path)), tmp_path / "helper.py"
    helper.write_text("def last(x):\n    return x if x.sum().item() > 0 else -x\n")
    assert run_script(script) == [0, 1, True, False]
    assert run_script(script) == [1, 0, True, False]
    helper.write_text("def last(x):\n    return x * 2\n")
    assert run_script(script) == [0, 1, False, False]


@pytest.mark.filterwarnings("ignore")
def test_the_operators_around_quantised_layers_are_compiled():
    layers = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 2))
    net, x = torch.ao.quantization.quantize_dynamic(layers.eval()), torch.randn(3, 4)
    run = stoker.compile(lambda x: net(x * 2).tanh(), options={"policy": "sync"})
    torch.testing.assert_close(run(x), net(x * 2).tanh())
    assert stoker.stats().native_calls
