"""Convolutions of every kind. Small whole numbers add up exactly, so results must be equal."""

import math
import random

import pytest
import torch
from support import kernels_called, native, only_native_calls
from torch import nn
from torch.nn import functional

from stoker._kernels.library import PANELS
from stoker._protocol import platform

LEVELS = [level for level in platform.host_platforms() if level in PANELS]
pytestmark = pytest.mark.skipif(not LEVELS, reason="needs AVX2")
# Groups, and the inputs and outputs of each.
WIDE = [(1, 3, 17), (1, 32, 48), (1, 40, 1), (3, 32, 32), (2, 5, 8), (8, 16, 24)]
NARROW = [(35, 1, 1), (16, 1, 1), (10, 4, 4), (12, 2, 2)]


def whole(*sizes):
    return torch.randint(-3, 4, sizes).float()


def with_whole_weights(model):
    for weight in model.parameters():
        weight.data = whole(*weight.shape)
    return model


def drawn(chance, transposed):
    """A layer and an input for it."""
    rank = chance.choice([1, 2, 2])
    groups, inputs, outputs = chance.choice(WIDE if transposed else WIDE + NARROW * 2)

    def each(*choices):
        return chance.choices(choices, k=rank)

    taps, stride, dilation = each(1, 2, 3, 3, 4, 5, 7, 9), each(1, 1, 2, 2, 3), each(1, 1, 1, 2, 3)
    if chance.random() < 0.2:
        taps, stride, dilation = each(3), each(1), each(1)
    padding = [chance.randint(0, k * d // 2 + 1) for k, d in zip(taps, dilation)]
    more = {"output_padding": [chance.randrange(s) for s in stride]} if transposed else {}
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    settings = {"dilation": dilation, "groups": groups, "bias": chance.random() < 0.5, **more}
    layers = [kind(groups * inputs, groups * outputs, taps, stride, padding, **settings)]
    if not transposed and chance.random() < 0.3:
        layers.insert(0, getattr(nn, f"ZeroPad{rank}d")(chance.choices(range(3), k=2 * rank)))
    layers.insert(0, chance.choice([nn.Identity(), nn.Identity(), nn.LeakyReLU(0.5)]))
    layers.append(chance.choice([nn.Identity(), nn.ReLU6(), nn.LeakyReLU(0.5)]))
    sizes = [k * d + chance.randint(3, 20) for k, d in zip(taps, dilation)]
    return nn.Sequential(*layers), whole(chance.choice([1, 2]), groups * inputs, *sizes)


class Each(nn.ModuleList):
    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self, inputs)]


@torch.no_grad()
def assert_equal(model, inputs, freeze):
    run, before = native(model, {"freeze": freeze, "verify": False}), torch.get_num_threads()
    expected = model(*inputs)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            with only_native_calls():
                torch.testing.assert_close(run(*inputs), expected, atol=0, rtol=0)
    finally:
        torch.set_num_threads(before)


SLOW = [pytest.param(level, 2 + at, marks=pytest.mark.slow) for at, level in enumerate(LEVELS)]


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(("level", "seed"), [*((level, 0) for level in LEVELS[:1]), *SLOW])
def test_random_layers(level, seed, freeze, monkeypatch):
    monkeypatch.setenv("STOKER_PLATFORM", level)
    chance = random.Random(seed * 2 + freeze)
    layers, inputs = zip(*(drawn(chance, transposed=at % 3 == 0) for at in range(45)))
    assert_equal(with_whole_weights(Each(layers)), inputs, freeze)
    called = kernels_called()
    assert all(called[name] for name in ("convolve", "depthwise", "overlap"))
    assert len(called["convolution"]) <= 8


class Inverted(nn.Module):
    """A depthwise convolution, with or without a 1x1 one on either side."""

    def __init__(self, expands, projects, taps, stride, dilation=1):
        super().__init__()
        channels, pad = 20 if expands else 72, taps // 2 * dilation
        self.layers = nn.Sequential(
            *[nn.Conv2d(channels, 72, 1), nn.ReLU6()] * expands,
            *[nn.Conv2d(72, 72, taps, stride, pad, dilation, groups=72), nn.LeakyReLU(0.5)],
            *[nn.Conv2d(72, channels, 1)] * projects,
        )
        self.adds = stride == 1 and (projects or not expands)

    def forward(self, x):
        return self.layers(x) + x if self.adds else self.layers(x)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_depthwise_layer_runs_with_its_neighbours(freeze):
    kinds = [(1, 1, 3, 1), (1, 1, 5, 2), (1, 0, 3, 1, 2), (0, 1, 7, 1), (1, 1, 3, 3)]
    sizes = [(2, 20, 131, 11), (1, 20, 81, 77), (2, 20, 40, 40), (1, 72, 9, 170), (1, 20, 117, 120)]
    model = with_whole_weights(Each(Inverted(*kind) for kind in kinds))
    assert_equal(model, [whole(*size) for size in sizes], freeze)
    called = kernels_called()
    assert (len(called["depthwise"]), len(called["convolve"])) == (5, 0)


@torch.no_grad()
def test_an_infinity_stays_one_under_default_settings():
    model, x = nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 20, 20)
    x[0, 5, 7, 8], x[0, 1, 15, 2] = math.inf, math.nan
    with only_native_calls():
        torch.testing.assert_close(native(model)(x), model(x), equal_nan=True)


class Pyramid(nn.Module):
    """Features of three sizes are enlarged and mixed, and then pooled as a sequence is."""

    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(nn.Conv2d(3, 64, s, s) for s in (1, 2, 4))
        self.mix, self.spread = nn.Conv2d(192, 24, 1), nn.ConvTranspose2d(24, 20, 4, 2, 1)
        self.deep = nn.Conv2d(20, 20, 3, groups=20)

    def forward(self, x):
        size = x.shape[2:]
        parts = [functional.interpolate(each(x), size, mode="bilinear") for each in self.levels]
        x = self.deep(self.spread(self.mix(torch.cat(parts, 1)).relu()))
        odd = functional.interpolate(x, scale_factor=1.5, mode="bilinear")
        tokens = x.flatten(2).mT.contiguous()
        return odd, functional.adaptive_avg_pool1d(tokens.mT, 1).flatten(1)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@torch.no_grad()
def test_images_are_mixed_before_they_are_enlarged(dynamic):
    model = Pyramid()
    run = native(model, {"freeze": True}, dynamic=dynamic)
    for size in [(2, 3, 16, 24), (3, 3, 32, 12), (2, 3, 18, 23)][: 3 if dynamic else 1]:
        x = torch.randn(size)
        with only_native_calls():
            torch.testing.assert_close(run(x), model(x))
    if not dynamic:
        called = kernels_called()
        assert [node.kwargs["n"] for node in called["enlarge"]] == [24, 24]
        assert not called.keys() & {"cat", "as_strided", "convolution"}


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients(dynamic):
    layers = [
        nn.Conv2d(32, 48, 3, padding=1),
        nn.Conv2d(24, 40, (3, 2), 2, (1, 0), bias=False),
        nn.Conv2d(64, 70, 1),
        nn.Conv2d(48, 64, 1, 2),
        nn.Conv2d(32, 48, 3, padding=4, dilation=(1, 2), groups=2),
        nn.Conv1d(40, 48, 5, 3, 2),
        nn.Sequential(nn.Conv2d(3, 32, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        nn.Conv2d(32, 32, 3).requires_grad_(False),
    ]
    model = with_whole_weights(Each(layers))
    run = native(model, {"verify": False})
    for more in range(1 + dynamic):
        sizes = [(32, 19, 21), (24, 31, 30), (64, 17, 17), (48, 31, 32), (32, 20, 20), (40, 401)]
        inputs = [whole(3 + more, c, *(n + more for n in ns)).requires_grad_() for c, *ns in sizes]
        inputs += [whole(3 + more, 3, 40, 40), whole(3 + more, 32, 20, 20).requires_grad_()]
        for x in inputs * dynamic:
            torch._dynamo.maybe_mark_dynamic(x, [0, x.dim() - 1])
        wanted = [each for each in (*inputs, *model.parameters()) if each.requires_grad]
        expected = model(*inputs)
        seeds = [whole(*result.shape) for result in expected]
        with only_native_calls():
            results = run(*inputs)
            gradients = torch.autograd.grad(results, wanted, seeds)
        both = expected, torch.autograd.grad(expected, wanted, seeds)
        torch.testing.assert_close((results, gradients), both, atol=0, rtol=0, check_stride=True)
    if not dynamic:
        called = kernels_called()
        assert len(called["filter_gradient"]) == 7 and not called["convolution_backward"]
