import copy
import itertools

import pytest
import torch
from support import assert_same_story, finish, native, start_script
from torch import nn
from torch.utils.checkpoint import checkpoint

import stoker
from stoker._native.dispatch import Dispatcher


def convnet():
    layers = (nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3))
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_any_mix_of_swapped_and_unswapped_halves(monkeypatch, dynamic):
    net = convnet()
    twin, run = copy.deepcopy(net), native(net, dynamic=dynamic)
    native_call, swapped = Dispatcher.native, {}

    def held_back(graph, args):
        graph.variants or graph.bind()
        return native_call(graph, args) if swapped["backward" in graph.name] else None

    monkeypatch.setattr(Dispatcher, "native", held_back)
    for step, halves in enumerate(itertools.product((False, True), repeat=2)):
        swapped.update(enumerate(halves))
        x = torch.randn(5 + step * dynamic, 2, 6, 6).to(memory_format=torch.channels_last)
        before, seen = stoker.stats().native_calls, []
        for call, model in ((run, net), (twin, twin)):
            torch.manual_seed(step)
            loss = call(x).square().mean()
            grads = torch.autograd.grad(loss, list(model.parameters()))
            seen.append((loss, grads, model.state_dict(), torch.get_rng_state()))
        torch.testing.assert_close(*seen)
        assert stoker.stats().native_calls - before == sum(halves)


def test_each_random_draw_happens_once_in_its_own_half():
    def noisy(w):
        torch.rand(2)
        return nn.functional.dropout(w.exp(), 0.5).sum() + (w * torch.rand(8)).sum()

    def story(compile):
        w = torch.randn(8, requires_grad=True)
        loss = compile(noisy)(w)
        yield loss, torch.get_rng_state()
        yield torch.autograd.grad(loss, w), torch.get_rng_state()

    assert_same_story(story)


def test_autocast():
    def story(compile):
        net = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2))
        with torch.autocast("cpu", dtype=torch.bfloat16):
            y = compile(net)(torch.randn(4, 8))
        yield y, [g.bfloat16() for g in torch.autograd.grad(y.sum(), list(net.parameters()))]

    assert_same_story(story)


def test_checkpointing_with_dropout():
    def story(compile):
        net = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5), nn.Tanh())
        run = compile(lambda x: checkpoint(net, x, use_reentrant=False).sum())
        for _ in range(2):
            loss = run(torch.randn(7, 6))
            yield loss, torch.autograd.grad(loss, list(net.parameters())), torch.rand(1)

    assert_same_story(story)


def test_a_compiled_optimizer():
    def story(compile):
        net = nn.Linear(4, 3)
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.05)
        step = compile(lambda: optimizer.step())
        for _ in range(3):
            net(torch.randn(5, 4)).square().sum().backward()
            step()
            optimizer.zero_grad()
            yield net.state_dict()

    assert_same_story(story)


def test_a_hand_written_backward_and_an_input_without_gradient():
    class Sign(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sign()

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.saved_tensors[0].abs() < 1)

    def story(compile):
        run, w = compile(lambda w, x: (x.detach() @ Sign.apply(w)).cos().sum()), torch.randn(5)
        for rows in (2, 4, 7):
            inputs = (w.requires_grad_(), torch.randn(rows, 5, requires_grad=True))
            yield torch.autograd.grad(run(*inputs), inputs, allow_unused=True)

    assert_same_story(story)


@pytest.mark.slow
def test_two_ddp_ranks_swap_at_different_times_and_share_their_builds(server, tmp_path):
    source = """
        import copy, os, stoker, torch.distributed as dist
        from torch import nn
        from torch.nn.parallel import DistributedDataParallel as DDP
        from stoker._supply.fetch import Fetch
        import threading

        rank, release, fetch = int(os.environ["RANK"]), threading.Event(), Fetch.run
        Fetch.run = lambda self: release.wait() and fetch(self)
        dist.init_process_group("gloo", os.environ["MEET"], rank=rank, world_size=2)
        torch.manual_seed(0)
        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x).tanh()
        net = Net(11, 5)
        twin = copy.deepcopy(net)
        runs = [(torch.compile(DDP(net), backend="stoker"), net), (DDP(twin), twin)]
        torch.manual_seed(rank)
        native = []
        for step in range(4):
            if step == 1 + 2 * rank:
                release.set()
                assert stoker.wait(200), stoker.stats()
            x, before = torch.randn(6, 11), stoker.stats().native_calls
            for run, model in runs:
                run(x).square().mean().backward()
                torch.optim.SGD(model.parameters(), lr=0.1).step()
                model.zero_grad()
            torch.testing.assert_close(net.state_dict(), twin.state_dict())
            native.append(stoker.stats().native_calls - before)
        dist.destroy_process_group()
        print(json.dumps(native))
    """
    before = server.health()["builds"]
    shared = {"MEET": (tmp_path / "meet").as_uri(), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [start_script(source, RANK=n, STOKER_HOME=tmp_path / str(n), **shared) for n in (0, 1)]
    assert [finish(rank) for rank in ranks] == [[0, 2, 2, 2], [0, 0, 0, 2]]
    assert server.health()["builds"] == before + 2
