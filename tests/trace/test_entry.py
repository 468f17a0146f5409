"""stoker.compile steps aside where torch.compile does."""

import pytest
import torch
from support import only_native_calls, run_script
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import stoker

X = torch.randn(2, 3)


@pytest.fixture
def pair():
    net = nn.Sequential(nn.Linear(3, 3)).requires_grad_(False)
    run = stoker.compile(net, options={"policy": "sync", "strict": True})
    with only_native_calls():
        run(X)
    return net, run


def test_a_dispatch_mode_sees_each_operator(pair):
    _, run = pair
    with FlopCounterMode(display=False) as counter:
        run(X)
    stats = stoker.stats()
    assert (counter.get_total_flops(), stats.native_calls, stats.eager_calls) == (36, 1, 1)
    assert "dispatch mode" in stats.graphs[-1].reason and stoker.wait(0)


@pytest.mark.filterwarnings("ignore")
def test_fx_and_the_jit_trace_the_model_itself(pair):
    net, run = pair
    traces = [torch.fx.symbolic_trace(model) for model in (run, nn.Sequential(run))]
    # torch 2.16 has no JIT tracer.
    if hasattr(torch.jit, "trace"):
        traces += [torch.jit.trace(f, X, check_trace=False) for f in (run, lambda x: run(x))]
    for traced in traces:
        torch.testing.assert_close(traced(X + 1), net(X + 1))
    assert (stoker.stats().native_calls, stoker.stats().traces) == (1, 1)


def test_stances(pair):
    net, run = pair
    wide, graphs = torch.randn(4, 5, 3), []
    with torch.compiler.set_stance("force_eager"):
        run(X)
    with torch.compiler.set_stance("eager_on_recompile"):
        run(X)
        torch.testing.assert_close(run(wide), net(wide))
    with torch.compiler.set_stance("fail_on_recompile"):
        run(X)
        with pytest.raises(RuntimeError, match="fail_on_recompile"):
            run(wide)
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        torch.testing.assert_close(run(X), net(X))
    stats = stoker.stats()
    assert (stats.native_calls, stats.eager_calls, stats.traces, len(graphs)) == (3, 2, 1, 1)


def test_the_outer_one_of_compile_and_disable_decides(pair):
    net, run = pair
    function = stoker.compile(lambda x: net(x), options={"policy": "sync"})
    for disabled in map(torch.compiler.disable, (run, function)):
        torch.testing.assert_close(disabled(X), net(X))
    assert (stoker.stats().native_calls, stoker.stats().traces) == (1, 1)
    with only_native_calls():
        stoker.compile(torch.compiler.disable(lambda x: net(x)), options={"policy": "sync"})(X)


@pytest.mark.parametrize("name", ["TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"])
@pytest.mark.slow
def test_torchs_switches_turn_off_saved_traces_too(name):
    script = """
        import stoker
        stoker.compile(lambda x: x * 2, options={"policy": "sync"})(torch.ones(4))
        print(json.dumps([stoker.stats().native_calls, stoker.stats().graphs[0].reason]))
    """
    assert run_script(script) == [1, None]
    assert run_script(script, **{name: 1}) == [0, f"{name} is set"]


def test_a_slice_of_a_compiled_sequential_is_that_slice():
    net = nn.Sequential(nn.Tanh(), nn.ReLU())
    torch.testing.assert_close(stoker.compile(net)[:1](X), X.tanh())
