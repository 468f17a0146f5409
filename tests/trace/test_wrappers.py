"""A wrapper is the thing that it wraps, and options reach only what that owns."""

import copy
from unittest import mock

import pytest
import torch
from support import only_native_calls
from torch import nn
from torch.nn.utils import parametrize

import stoker

SYNC = {"policy": "sync", "strict": True}
X = torch.linspace(-1, 1, 8).view(2, 4)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Pipeline:
    def __init__(self):
        self.net, self.rate = nn.Linear(4, 4), 1

    def __call__(self, x):
        return self.net(x) * self.rate

    def __len__(self):
        return self.rate


def test_attributes_of_a_callable_object():
    plain = Pipeline()
    run = stoker.compile(plain, options=SYNC)
    run.rate, run.extra = 3, "text"
    assert isinstance(run, Pipeline) and run == plain and hash(run) == hash(plain)
    assert (plain.rate, plain.extra, len(run), repr(run)) == (3, "text", 3, repr(plain))
    with only_native_calls():
        torch.testing.assert_close(run(X), plain.net(X) * 3)
        torch.testing.assert_close(copy.deepcopy(run)(X), plain.net(X) * 3)
    del run.extra
    assert not hasattr(plain, "extra")


def test_attributes_of_a_function():
    def scaled(x, shift=0):
        return x * scaled.gain + shift

    run = stoker.compile(scaled, options=SYNC)
    run.gain, run.__defaults__ = 2, (1,)
    with only_native_calls():
        torch.testing.assert_close(run(X), X * 2 + 1)


@pytest.fixture
def kind():
    class Encoder(nn.Linear):
        def embed(self, x):
            return self(x).mean(0)

    return Encoder


@pytest.mark.parametrize("through", ["the model", "the wrapper", "the wrapper's type"])
def test_changes_to_the_class(kind, through):
    net = kind(4, 4)
    run = stoker.compile(net, options=SYNC)
    target = {"the model": kind, "the wrapper": run.__class__}.get(through, type(run))
    earlier, expected = run.forward, net(X)
    with only_native_calls():
        with mock.patch.object(target, "embed", lambda self, x: self(x).sum(0)):
            torch.testing.assert_close([run.embed(X), net.embed(X)], [expected.sum(0)] * 2)
        with mock.patch.object(target, "forward", lambda _, x: x.sin()):
            torch.testing.assert_close([run(X), run.forward(X), net(X)], [X.sin()] * 3)
            torch.testing.assert_close(earlier(X), expected)
        torch.testing.assert_close([run.embed(X), net.embed(X)], [expected.mean(0)] * 2)
        torch.testing.assert_close(run.forward(X), expected)
    target.embed = property(lambda _: 7)
    assert run.embed == 7
    del target.embed
    assert not hasattr(run, "embed")


@pytest.mark.parametrize("through_wrapper", [False, True])
def test_another_class(kind, through_wrapper):
    net = kind(4, 4)
    run, expected = stoker.compile(net, options=SYNC), X @ net.weight.tanh().T + net.bias
    changed = run if through_wrapper else net
    parametrize.register_parametrization(changed, "weight", nn.Tanh())
    with only_native_calls():
        torch.testing.assert_close([run(X), net(X), X @ run.weight.T + run.bias], [expected] * 3)
    parametrize.remove_parametrizations(changed, "weight")
    assert type(net) is kind is run.__class__
    torch.testing.assert_close(run(X), expected)


def test_hooks_find_the_model_among_the_wrappers_modules():
    run, seen = stoker.compile(nn.Sequential(nn.Linear(4, 4))), []
    names = {module: name for name, module in run.named_modules()}
    for module in names:
        module.register_forward_hook(lambda module, *_: seen.append(names[module]))
    run(X)
    assert seen == ["0", ""]


@pytest.mark.parametrize("hook", ["register_full_backward_hook", "register_full_backward_pre_hook"])
@pytest.mark.filterwarnings("ignore")
def test_a_backward_hook_that_is_added_later(hook):
    net, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), X.clone().requires_grad_()
    run = stoker.compile(net, options={"policy": "sync"})
    with torch.enable_grad():
        with only_native_calls():
            [plain] = torch.autograd.grad(run(x).sum(), x)
        for module in (run, net[1]):
            with getattr(module, hook)(lambda _, gradients, *rest: (gradients[0] * 2,)):
                torch.testing.assert_close(torch.autograd.grad(run(x).sum(), x)[0], plain * 2)


def test_a_class_does_not_register_the_wrapper():
    class Registered(nn.Module):
        def __init_subclass__(cls, name):
            raise AssertionError(name)

    assert isinstance(stoker.compile(Registered()), Registered)


TEACHER = nn.Sequential(nn.Linear(128, 128), nn.ReLU())


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(128, 128), nn.ReLU())

    def forward(self, x, teacher=None):
        return self.layers(x), (teacher or TEACHER)(x)

    def beside(self, x, teacher=None):
        return self.layers(x), (teacher or TEACHER)(x)


@pytest.mark.parametrize("given", [(), (TEACHER,)], ids=["global", "argument"])
@pytest.mark.parametrize("method", ["__call__", "beside"])
def test_a_model_that_was_never_wrapped_is_not_rounded(method, given):
    net, x = Student(), torch.randn(4, 128)
    run = getattr(stoker.compile(net, options=SYNC | {"precision": "int8"}), method)
    with only_native_calls():
        own, other = [run(x, *given) for _ in range(2)][1]
    torch.testing.assert_close(other, TEACHER(x))
    assert 1e-4 < (own - net.layers(x)).abs().max() < 0.1
