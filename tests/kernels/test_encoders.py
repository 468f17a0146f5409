"""Encoders: the padding of a ragged batch, and their gradients."""

import copy
import math

import pytest
import torch
from support import assert_as_accurate, kernels_called, native, only_native_calls, resolvers
from torch import nn
from torch.nn import functional

from stoker._kernels.library import PANELS
from stoker._protocol import platform

pytestmark = pytest.mark.skipif(platform.host_platforms()[0] not in PANELS, reason="needs AVX2")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(128, 128) for _ in range(5))
        # Without an epsilon, a row of zeros becomes NaN.
        self.norm = nn.LayerNorm(128, eps=0.0)

    def forward(self, x, shows):
        *heads, out, last = self.linears
        q, k, v = (each(x).unflatten(2, (4, 32)).transpose(1, 2) for each in heads)
        mixed = functional.scaled_dot_product_attention(q, k, v, shows[:, None, None])
        x = self.norm(out(mixed.transpose(1, 2).flatten(2)) + x)
        return self.norm(functional.gelu(last(x)) + x)


class Encoder(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.layers, self.pool = nn.ModuleList([Layer(), Layer()]), pool

    def forward(self, x, shows, counts):
        for layer in self.layers:
            x = layer(x, shows)
        return self.pool(x, counts)


# How the tokens are pooled, and how many of the six products may then skip padding.
POOLS = {
    "mean": (lambda x, counts: (x * counts[..., None].expand(x.shape)).sum(1), 6),
    "places": (lambda x, _: x[:, 0] - x[:, -1], 6),
    "every token": (lambda x, counts: (x, (x * counts[..., None]).sum(1)), 0),
    "across tokens": (lambda x, counts: (x.flip(1) * counts[..., None]).sum(1), 0),
}


def batch(*lengths):
    """The tokens that count are not always those that attention shows."""
    shows = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    counts = shows.float()
    counts[0, 1], counts[1, -2], shows[0, 2] = 0, 0.5, False
    return torch.randn(*shows.shape, 128), shows, counts / 16


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [*((name, False) for name in POOLS), pytest.param("mean", True, marks=pytest.mark.slow)],
)
@torch.no_grad()
def test_padding_is_skipped_where_no_result_shows_it(name, dynamic):
    pool, skipping = POOLS[name]
    model = Encoder(pool)
    run = native(model, {"freeze": True, "verify": False}, dynamic=dynamic)
    calls = [(19, 3, 0, 11), (19, 19, 19, 19), *[(5, 70, 2)] * dynamic]
    for inputs in (batch(*lengths) for lengths in calls):
        with only_native_calls():
            torch.testing.assert_close(run(*inputs), model(*inputs))
    products = kernels_called(next(iter(resolvers()[-1].variants.table.routes)))["linear"]
    assert (len(products), sum("live" in node.kwargs for node in products)) == (6, skipping)


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.out = nn.Linear(128, 192), nn.Linear(96, 128)

    def forward(self, x, bias):
        parts = self.into(x).split([96, 48, 48], 2)
        heads = [part.unflatten(2, (-1, 24)).transpose(1, 2) for part in parts]
        attend = functional.scaled_dot_product_attention
        x = attend(*heads, is_causal=True, enable_gqa=True) + attend(*heads, bias, enable_gqa=True)
        return self.out(functional.gelu(x.transpose(1, 2).flatten(2)))


def test_the_products_and_attention_of_a_backward_graph():
    model, x, bias = Attends(), torch.randn(2, 107, 128), torch.randn(2, 1, 107, 107)
    bias[0, 0, 3], bias[1, ..., 90:] = -math.inf, -math.inf

    def gradients(run, own, *inputs):
        return torch.autograd.grad(run(*inputs).square().sum(), list(own.parameters()))

    with only_native_calls():
        actual = gradients(native(model), model, x, bias)
    wide = copy.deepcopy(model).double()
    exact = gradients(wide, wide, x.double(), bias.double())
    for each in zip(actual, gradients(model, model, x, bias), exact):
        assert_as_accurate(*each)
    assert len(kernels_called()["attend_backward"]) == 2
