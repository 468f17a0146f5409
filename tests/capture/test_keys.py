"""Programs that look alike stay apart, and equal ones meet."""

import math

import pytest
import torch
from support import assert_same_story, finish, start_script
from torch import nn

import stoker


def test_constants_that_differ_in_a_late_digit_share_code_but_not_values():
    def story(compile):
        for digit in (1.0, 1.00003):
            values = (3.0, digit, 7.0) * 4
            yield compile(lambda x, v=values: x * torch.tensor(v))(torch.full((12,), 5000.0))
            torch._dynamo.reset()

    assert_same_story(story)
    assert len(stoker.stats().graphs) == 1


def test_a_float_argument_that_changes_reaches_forward_and_backward():
    def story(compile):
        clip = compile(lambda x, limit: (x.clamp(-limit, limit) * limit) ** 2)
        for limit in (0.5, 1.25, 2.0, 0.5):
            x = torch.linspace(-3, 3, 9, requires_grad=True)
            y = clip(x, limit)
            yield y, torch.autograd.grad(y.sum(), x)

    assert_same_story(story)


def test_negative_zero_after_zero():
    def story(compile):
        signed = compile(lambda x, zero: (torch.copysign(x, torch.full_like(x, zero)), x / zero))
        static = compile(lambda x, pair: x * math.copysign(1, pair[1]), dynamic=False)
        for zero in (0.0, -0.0, 0.0):
            yield signed(torch.ones(3), zero), static(torch.ones(3), (1, zero))

    assert_same_story(story)


def test_the_default_dtype_of_each_call():
    def story(compile):
        ratio = compile(lambda n: (n / 7, torch.ones(3) + n))
        try:
            for dtype in (torch.float64, torch.float32):
                torch.set_default_dtype(dtype)
                yield ratio(torch.arange(3))
        finally:
            torch.set_default_dtype(torch.float32)

    assert_same_story(story)


@pytest.mark.slow
def test_autocast_outside_and_inside_with_a_changed_default():
    def inside(a):
        with torch.autocast("cpu"):
            return a @ a.T

    def story(compile):
        a, plain, own = torch.randn(4, 4).round(), compile(lambda a: a @ a + 1), compile(inside)
        yield plain(a)
        try:
            for dtype in (torch.bfloat16, torch.float16):
                torch.set_autocast_dtype("cpu", dtype)
                yield own(a)
                with torch.autocast("cpu"):
                    yield plain(a)
        finally:
            torch.set_autocast_dtype("cpu", torch.bfloat16)

    assert_same_story(story)


def test_grad_modes_in_turn():
    def story(compile):
        layer = nn.Linear(4, 2)
        run = compile(layer)
        for mode in (torch.inference_mode, torch.enable_grad, torch.no_grad):
            with mode():
                y = run(torch.randn(3, 4))
            yield y, y.requires_grad and torch.autograd.grad(y.sum(), layer.weight)

    assert_same_story(story)


@pytest.mark.slow
def test_first_calls_of_different_sizes_reach_one_key():
    source = """
        import stoker
        conv = torch.nn.Conv1d(3, 3, 3).requires_grad_(False)
        def f({name}, other):
            return conv({name}).flatten(1).softmax(1).sum() + other
        run = torch.compile(f, backend="stoker", dynamic=True, options=dict(policy="offline"))
        run(torch.randn({batch}, 3, {length}), torch.randn({batch} + {length}))
        print(json.dumps([graph.key for graph in stoker.stats().graphs]))
    """
    first = start_script(source.format(name="x", batch=4, length=23), PYTHONHASHSEED=1)
    second = start_script(source.format(name="tokens", batch=19, length=570), PYTHONHASHSEED=2)
    [key], [other] = finish(first), finish(second)
    assert key == other is not None


def test_the_recompile_limit_shows_with_what_to_do():
    run = torch.compile(lambda x, mode: x + len(mode), backend="stoker")
    with torch._dynamo.config.patch(recompile_limit=2):
        for mode in ("a", "b", "c"):
            torch.testing.assert_close(run(torch.zeros(2), mode), torch.ones(2))
    assert not stoker.wait(200)
    assert "Raise torch._dynamo.config.recompile_limit" in stoker.stats().graphs[-1].reason
