"""A deep graph is built in pieces, and a block that repeats is built once."""

import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import generated_code, native, only_native_calls
from torch import nn

from stoker._graph.model import Block, Graph, Node, Ref, Tensor
from stoker._targets import repeats

DEPTH = 10


class Layer(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(8), dropout
        self.q, self.k, self.out = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, past, angle):
        normed = self.norm(x)
        q, k = (each(normed).unflatten(-1, (2, 4)).transpose(1, 2) for each in (self.q, self.k))
        q, k = (t * angle.cos() + torch.cat([-t[..., 2:], t[..., :2]], -1) for t in (q, k))
        keys = torch.cat([past, k], 2)
        mixed = F.scaled_dot_product_attention(q, keys, keys).transpose(1, 2).flatten(2)
        return x + F.dropout(self.out(mixed), self.dropout).tanh(), keys


class Deep(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Embedding(20, 8)
        self.layers = nn.ModuleList(Layer(dropout) for _ in range(DEPTH))

    def forward(self, tokens, pasts, labels):
        x, angle, kept = self.embed(tokens), torch.arange(tokens.shape[1])[:, None] / 3, []
        for layer, past in zip(self.layers, pasts):
            x, keys = layer(x, past, angle)
            kept.append(keys)
        return x * self.head(labels), kept, x[:, 0], x, pasts[3][0], tokens.shape[1] + 1


def inputs(batch, length, spread=1):
    # Each layer has a length of its own, and so a symbol of its own.
    pasts = [torch.randn(batch, 2, length + 2 + depth * spread, 4) for depth in range(DEPTH)]
    return torch.randint(20, (batch, length)), pasts, torch.randint(20, (batch, length))


def built(server):
    """How many steps each graph has, and how many distinct pieces."""
    steps = (re.findall(r"\{(piece\d+)::run", code) for code in generated_code(server))
    return [(len(each), len(set(each))) for each in steps]


@pytest.mark.parametrize("freeze", [False, pytest.param(True, marks=pytest.mark.slow)])
@torch.no_grad()
def test_a_block_that_repeats_is_built_once(server, freeze):
    torch.manual_seed(0)
    net = Deep().eval()
    run = native(net, {"freeze": freeze, "verify": False}, dynamic=True)
    for args in (inputs(3, 5), inputs(4, 9)):
        with only_native_calls():
            ours, eager = run(*args), net(*args)
        torch.testing.assert_close(ours, eager, check_stride=True)
    [(steps, distinct)] = built(server)
    assert steps >= DEPTH and distinct <= 4
    ours[3].zero_(), ours[4].zero_()
    assert not ours[2].any() and not args[1][3][0].any() and ours[0].any()
    args[2][0, 0] = 20
    with pytest.raises(IndexError):
        run(*args)


@pytest.mark.slow
def test_training_keeps_the_random_stream(server):
    torch.manual_seed(0)
    net, args = Deep(dropout=0.25), inputs(3, 5, spread=0)

    def step(run):
        torch.manual_seed(1)
        loss = run(*args)[0].mean()
        return loss, torch.autograd.grad(loss, [*net.parameters()]), torch.get_rng_state()

    with only_native_calls():
        torch.testing.assert_close(step(native(net, {"verify": False})), step(net))
    assert [steps >= DEPTH > distinct for steps, distinct in built(server)] == [True, True]


def chain(ops, writes=False):
    nodes = [Node(f"aten.op{op}.default", (Ref(at),)) for at, op in enumerate(ops)]
    nodes += [Node("aten.copy_.default", (Ref(0), Ref(len(ops))))] * writes
    body = Block(1, tuple(nodes), (Ref(len(ops)),))
    return Graph(1, "float32", (), (Tensor("float32", (2,), (1,)),), body, (None,))


OPS = st.lists(st.integers(0, 50), max_size=60)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(OPS, OPS.filter(bool), OPS, st.integers(10, 14))
def test_cuts_cover_the_graph_and_find_what_repeats(before, block, after, times):
    block *= -(-repeats.MIN_NODES // len(block))
    ops = [*before, *block * times, *after]
    cuts = repeats.cuts(chain(ops))
    assert [at for cut in cuts for at in cut] == list(range(len(ops)))
    distinct = {tuple(ops[at] for at in cut) for cut in cuts}
    assert sum(map(len, distinct)) <= len(before) + len(after) + 4 * len(block)
    assert not repeats.cuts(chain(ops, writes=True)) and not repeats.cuts(chain(ops[:200]))
