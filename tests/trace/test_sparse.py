"""A model whose embeddings have sparse gradients is compiled whole, with eager's gradients."""

import pytest
import torch
from support import only_native_calls
from torch import nn

import stoker


class Towers(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.left, self.right, self.head = make(), make(), nn.Linear(4, 3)

    def forward(self, tokens):
        return self.head(self.left(tokens)).tanh(), self.right(tokens) * 2


def gradients(run, net, tokens, used):
    net.zero_grad()
    sum(result.square().sum() for result in run(tokens)[:used]).backward()
    return [weight.grad for weight in net.parameters()]


def assert_same(found, expected):
    assert [g is not None and g.layout for g in found] == [
        g is not None and g.layout for g in expected
    ]
    dense = ([g.to_dense() for g in side if g is not None] for side in (found, expected))
    torch.testing.assert_close(*dense)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.EmbeddingBag(9, 4, sparse=True),
        lambda: nn.EmbeddingBag(9, 4, mode="sum", sparse=True, padding_idx=2),
        lambda: nn.Embedding(9, 4, sparse=True),
    ],
)
def test_it_has_one_trace(make):
    net, tokens = Towers(make), torch.randint(9, (5, 3))
    run = stoker.compile(net)
    for used in (2, 1):
        for _ in range(2):
            assert_same(gradients(run, net, tokens, used), gradients(net, net, tokens, used))
            assert stoker.wait()
        with only_native_calls():
            assert_same(gradients(run, net, tokens, used), gradients(net, net, tokens, used))
    assert stoker.stats().traces == 1 and "as Python" not in repr(stoker.stats())


@pytest.mark.parametrize("route", ["stoker.compile", "backend"])
@pytest.mark.parametrize("kind", ["padded", "tied", "plain", "alone"])
def test_the_other_cases_are_right(kind, route):
    net = Towers(lambda: nn.Embedding(9, 4, 2 if kind == "padded" else None, sparse=True))
    net.right = net.left if kind == "tied" else net.right
    net = nn.Sequential(net.left, net.head) if kind == "alone" else net
    run = torch.compile(net, backend="stoker") if route == "backend" else stoker.compile(net)
    for rows in (5, 5, 7, 7, 6):
        tokens = torch.randint(9, (rows, 3))
        assert_same(gradients(run, net, tokens, 2), gradients(net, net, tokens, 2))
        stoker.wait()
