"""Gradients of gradients that are first asked for after the swap, through backward passes that
are not torch's own."""

import pytest
import torch
from support import native
from torch import nn
from torch.autograd import Function
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import stoker


def through_compile(model):
    return stoker.compile(model, options={"policy": "sync"})


both_routes = pytest.mark.parametrize("compile", [through_compile, native])


def assert_same_penalty(compile, model, x, *rest):
    def penalty(run):
        given = [x.clone().requires_grad_(), *getattr(model, "parameters", list)()]
        loss = run(given[0], *rest).square().sum()
        (slope,) = torch.autograd.grad(loss, given[0], create_graph=True)
        return slope, torch.autograd.grad(loss + slope.square().sum(), given)

    torch.testing.assert_close(penalty(compile(model)), penalty(model))


class Rounds(Function):
    forward = staticmethod(lambda _, x: x.round())
    backward = staticmethod(lambda _, gradient: gradient)


class SavesItsResult(Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(y := x.tanh())
        ctx.scale = scale
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0].square()) * ctx.scale, None


class SavesOfEachKind(Function):
    """What its forward computed is a constant to a second derivative, and its input is not."""

    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, x.cos())
        ctx.y = y
        ctx.mark_non_differentiable(sign := x.sign())
        return x.sin() * y, sign

    @staticmethod
    def backward(ctx, gradient, _):
        x, slope = ctx.saved_tensors
        return gradient * slope * ctx.y, gradient * x.sin()


class Reverses(Function):
    forward = staticmethod(lambda x: x.view_as(x))
    setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(*inputs))
    backward = staticmethod(lambda ctx, gradient: -gradient * ctx.saved_tensors[0].detach())


@both_routes
def test_hand_written_backward_passes(compile):
    def model(x):
        y, sign = SavesOfEachKind.apply(SavesItsResult.apply(x, 0.5), x.exp())
        return Reverses.apply(y) * sign + Rounds.apply(x * 3).sin()

    assert_same_penalty(compile, model, torch.randn(5))
    stats = stoker.stats()
    assert (stats.traces, stats.native_calls, stats.eager_calls) == (1, 2, 1)


def without_gradients(ctx, gradient):
    with torch.no_grad():
        slope = ctx.saved_tensors[0].cos()
    return gradient * slope


DEPENDS_ON_THE_MODE = {
    "no_grad": without_gradients,
    "decorated": torch.no_grad()(lambda ctx, g: g * ctx.saved_tensors[0]),
    "another function": lambda ctx, g: g * Rounds.apply(ctx.saved_tensors[0] * 3),
    "asks the mode": lambda ctx, g: g * (2 if torch.is_grad_enabled() else 3),
    "asks its gradient": lambda ctx, g: g if g.requires_grad else g.detach(),
}


@both_routes
@pytest.mark.parametrize("kind", DEPENDS_ON_THE_MODE)
def test_a_backward_that_depends_on_the_grad_mode_runs_as_python(compile, kind):
    class Sine(Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x.sin())
        backward = staticmethod(DEPENDS_ON_THE_MODE[kind])

    class Model(nn.Sequential):
        def forward(self, x):
            return Sine.apply(self[0](x)) * x

    run = compile(model := Model(nn.Linear(3, 3)))
    assert_same_penalty(lambda _: run, model, torch.randn(2, 3))
    assert stoker.stats().native_calls and "depends on the grad mode" in repr(stoker.stats())


@both_routes
def test_a_hand_written_backward_between_two_results(compile):
    def quantised(x):
        return (features := Rounds.apply(x * 3)).square().sum(), features

    x, found = torch.randn(4, requires_grad=True), []
    for loss, features in (compile(quantised)(x), quantised(x)):
        found.append(torch.autograd.grad(loss, [features, x]))
    torch.testing.assert_close(*found)
    assert stoker.stats().native_calls == 2


@both_routes
def test_a_tensor_that_is_kept_as_an_attribute_may_be_written_to(compile):
    def story(run):
        x, y = torch.arange(3.0, requires_grad=True), torch.ones(3)
        loss = run(x, y).sum()
        y += 1
        return torch.autograd.grad(loss, x)

    def model(x, y):
        return SavesOfEachKind.apply(x, y)[0]

    torch.testing.assert_close(story(compile(model)), story(model))
    assert stoker.stats().native_calls == 2


def writes_to_its_input(x):
    return (x.relu_().sin(),)


def computes_with_a_view(x):
    return (part := x[1:]), part.sin()


@both_routes
@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: (x[1:], x.sin()), None),
        (lambda x: (x.t()[0],), None),
        (computes_with_a_view, "computes with a view"),
        (writes_to_its_input, "writes to one that has gradients"),
    ],
)
def test_views_of_an_input_and_writes_to_it(compile, model, reason):
    def story(run):
        leaf = torch.linspace(-1, 2, 6, requires_grad=True)
        outputs = run(x := (leaf * 2)[2:].view(2, 2))
        loss = sum(each.pow(3).sum() for each in outputs)
        yield torch.autograd.grad(loss, [leaf, x, *outputs], retain_graph=True)
        (slope,) = torch.autograd.grad(loss, leaf, create_graph=True)
        yield torch.autograd.grad(slope.square().sum(), leaf)

    if reason and compile is native:
        compile = lambda model: native(model, {"strict": False})  # noqa: E731
    run = compile(model)
    torch.testing.assert_close([*story(run)], [*story(model)])
    assert reason in repr(stoker.stats()) if reason else stoker.stats().native_calls


class Critic(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(3, 4, 2, bidirectional=True)

    def forward(self, x, lengths=None):
        if lengths is None:
            return self.layer(x)[0]
        packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
        return pad_packed_sequence(self.layer(packed)[0])[0]


@pytest.mark.parametrize(
    ("compile", "kind", "lengths"),
    [
        (through_compile, nn.LSTM, None),
        pytest.param(through_compile, nn.GRU, torch.tensor([3, 5]), marks=pytest.mark.slow),
        pytest.param(native, nn.LSTM, torch.tensor([3, 5]), marks=pytest.mark.slow),
    ],
)
def test_recurrent_layers(compile, kind, lengths):
    assert_same_penalty(compile, Critic(kind), torch.randn(5, 2, 3), lengths)
    assert (stoker.stats().native_calls, stoker.stats().eager_calls) == (2, 1)
