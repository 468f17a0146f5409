"""Writes, views and inputs that share memory."""

import pytest
import torch
from support import assert_same_story, native
from torch import nn

import stoker
from stoker._capture import aliasing


def drain(target, source):
    target.mul_(2).sub_(1)
    return target + source


@pytest.mark.parametrize("dynamic", [False, True])
def test_overlapping_views_after_separate_tensors(dynamic):
    def story(compile):
        run, pool = compile(drain, dynamic=dynamic), torch.randn(12)
        yield run(torch.randn(6), torch.randn(6))
        for first, second in ((0, 3), (3, 0), (0, 6), (0, 3)):
            yield run(pool[first : first + 6], pool[second : second + 6]), pool

    assert_same_story(story)


def test_separate_tensors_after_overlapping_views_and_one_tensor_twice():
    def story(compile):
        run, pool, twice = compile(drain), torch.randn(9), torch.randn(6)
        yield run(pool[:6], pool[3:]), pool
        yield run(pool[1:7], pool[2:8]), pool
        yield run(torch.randn(6), torch.randn(6))
        yield run(twice, twice), twice

    assert_same_story(story)


def test_too_many_kinds_of_overlap_stay_right_and_say_so(monkeypatch):
    monkeypatch.setattr(aliasing, "MAX_RETRACES", 0)
    run, pool = native(drain, {"strict": False}), torch.arange(9.0)
    run(torch.randn(6), torch.randn(6))
    expected = pool.clone()
    torch.testing.assert_close(run(pool[:6], pool[3:]), drain(expected[:6], expected[3:]))
    assert stoker.stats().eager_calls == 1 and "overlap" in stoker.stats().graphs[-1].reason


def test_a_returned_view_of_a_written_input_still_writes_through():
    def advance(state):
        state += 1
        return state[:, 1], state

    def story(compile):
        run, state = compile(advance), torch.randn(4, 3)
        for _ in range(2):
            version = state._version
            column, same = run(state)
            yield same is state, column._is_view(), state._version > version
            column.zero_()
            yield state

    assert_same_story(story)


def test_results_alias_exactly_as_in_eager():
    def results(x):
        y = x.exp()
        return x + 0, x * 1, x.clone(), y, y.clone(), y.t(), y

    def story(compile):
        x = torch.randn(3, 3)
        tensors = [x, *compile(results)(x)]
        yield tensors, [[a.data_ptr() == b.data_ptr() for a in tensors] for b in tensors]

    assert_same_story(story)


def test_storage_offsets():
    def story(compile):
        pool = torch.arange(20.0)
        absolute = compile(lambda x: x.as_strided((2,), (1,), 5) * 2)
        relative = compile(lambda x: x[1:] * 2)
        for start in (0, 4, 3, 0):
            yield absolute(pool[start : start + 8]), relative(pool[start : start + 8])

    assert_same_story(story)


def test_running_statistics_move_once_and_only_in_training():
    def story(compile):
        norm = nn.BatchNorm2d(2)
        run = compile(norm)
        for training in (True, False, True):
            norm.train(training)
            yield run(torch.randn(3, 2, 4, 4) + 3), norm.state_dict()

    assert_same_story(story)


@torch.no_grad()
def test_tied_weights_that_change_after_the_swap():
    def story(compile):
        net = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))
        net[1].weight = net[0].weight
        run, ids = compile(net), torch.tensor([1, 6])
        yield run(ids)
        net[0].weight.data.mul_(3)
        yield run(ids)
        net[1].bias.data = torch.randn(7)
        yield run(ids)
        net.load_state_dict({name: -value for name, value in net.state_dict().items()})
        yield run(ids)

    assert_same_story(story)


def test_functionalize():
    def shifted(x):
        y = x.clone()
        y.view(-1)[::2].add_(1)
        x.mul_(2)
        return y

    def story(compile):
        x = torch.randn(2, 4)
        yield compile(torch.func.functionalize(shifted))(x), x
        torch._dynamo.reset()
        yield torch.func.functionalize(compile(shifted))(x), x

    assert_same_story(story)


def test_the_bytes_of_a_mask_are_written_in_eager():
    mask, options = torch.tensor([True, False]), {"policy": "sync", "verify": False}
    stoker.compile(lambda mask: mask.view(torch.int8).mul_(3), options=options)(mask)
    assert mask.view(torch.int8).tolist() == [3, 0]


def test_a_write_to_an_unsafe_chunk_reaches_the_whole():
    def gates(x):
        x.unsafe_chunk(2)[1].sigmoid_()
        torch.unsafe_split(x, 1)[0].zero_()
        return x * 2

    def story(compile):
        yield compile(gates)(x := torch.randn(4, 3)), x

    assert_same_story(story)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.unfold(0, 2, 3),
        lambda x: x.expand_as(x)[1:],
        lambda x: x.expand(1, 8),
        lambda x: x[3].expand(1, 1),
        lambda x: x[None].expand(3, 2, 8)[1, 0],
    ],
)
@pytest.mark.parametrize("check", [{}, {"verify": False}])
def test_a_write_through_unfold_or_expand_stays_uncompiled_and_right(view, check):
    def bump(x):
        view(x).fill_(0.5)
        return x * 2

    for compile in (stoker.compile, lambda f, **more: torch.compile(f, backend="stoker", **more)):
        ours, theirs = torch.arange(8.0) * 1e9, torch.arange(8.0) * 1e9
        result = compile(bump, options={"policy": "sync", **check})(ours)
        torch.testing.assert_close((result, ours), (bump(theirs), theirs))
        assert "unfold" in stoker.stats().graphs[-1].reason
    with pytest.raises(stoker.StokerError, match="unfold"):
        stoker.export(bump, (torch.arange(8.0),))
