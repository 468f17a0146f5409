"""stoker's attention, for many queries and for a few, in each form that a graph may have."""

import math

import pytest
import torch
from support import assert_native_equals_eager, generated_code
from torch.nn import functional

from stoker._kernels.library import PANELS
from stoker._protocol import platform

pytestmark = pytest.mark.skipif(platform.host_platforms()[0] not in PANELS, reason="needs AVX2")


def repeated(heads):
    return heads[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)


def every_form(q, k, v, shows, adds):
    def written_out(masked):
        return masked(q @ repeated(k).transpose(2, 3) * 0.2).softmax(-1) @ repeated(v)

    fused = functional.scaled_dot_product_attention
    return (
        fused(q, repeated(k), repeated(v), attn_mask=shows, scale=0.2),
        fused(q, k, v, attn_mask=adds, scale=0.2, enable_gqa=True),
        fused(q, k, v, is_causal=True, scale=0.2, enable_gqa=True),
        written_out(lambda scores: scores),
        written_out(lambda scores: scores.masked_fill(~shows, -math.inf)),
        written_out(lambda scores: torch.where(shows, scores, -1e9)),
        written_out(lambda scores: (scores / 3).tanh() * 3 + adds),
    )


def inputs(length, keys, size):
    shows = torch.rand(2, 1, length, keys) > 0.3
    # A cache that is half empty, padding on the left, and a query that sees nothing.
    shows[..., keys // 2 + 3 :] = shows[1, ..., : keys // 3] = shows[0, 0, 0] = False
    # Any byte but 0 is true.
    shows.view(torch.uint8).mul_(torch.randint(1, 256, shows.shape, dtype=torch.uint8))
    adds = torch.randn(2, 6, length, keys).masked_fill(torch.rand(keys) > 0.8, -math.inf)
    q = torch.randn(2, 6, length, size)
    q[1, 4, 1, 2] = math.nan
    return q, torch.randn(2, 2, keys, size), torch.randn(2, 2, keys, size), shows, adds


@torch.no_grad()
def test_every_form_at_any_size(server):
    sizes = [(9, 41, 16), (2, 17, 16), (3, 333, 64), (2, 64, 176), (2, 90, 20), (101, 150, 32)]
    calls = [inputs(*each) for each in sizes]
    assert_native_equals_eager(every_form, *calls, dynamic=True, options={"verify": False})
    for code in generated_code(server):
        assert code.count("stoker::attend(") == 7 and "bmm" not in code


@torch.no_grad()
def test_scores_that_something_else_uses_are_kept(server):
    def with_weights(q, k, v):
        weights = (q @ k.transpose(2, 3)).softmax(-1)
        return weights @ v, weights, (q @ v.transpose(2, 3)).softmax(2) @ k

    assert_native_equals_eager(with_weights, [torch.randn(2, 2, 5, 8) for _ in "qkv"])
    assert "stoker::attend(" not in generated_code(server)[0]


@torch.no_grad()
def test_a_subnormal_weight_keeps_an_infinite_value(server):
    q, k, v = torch.ones(1, 1, 3, 16), torch.zeros(1, 1, 20, 16), torch.randn(1, 1, 20, 16)
    k[..., 1, :], v[..., 1, 0] = -6, math.inf
    assert_native_equals_eager(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, [q, k, v])
    assert "stoker::attend(" in generated_code(server)[0]
