"""Packed and padded RNNs as one graph, with the recurrence inside the artifact."""

import copy

import pytest
import torch
from support import Tagger, native, only_native_calls, resolvers, tagger_inputs
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import stoker
from stoker._graph import codec
from stoker._native import recipe
from stoker._targets.inductor.manifest import Manifest

SYNC = {"policy": "sync", "strict": True}
RAGGED = [
    (63, [63]),
    (63, [5, 63, 17, 63, 1]),
    (20, [20]),
    (70, [50, 3, 50]),
    (1, [1, 1]),
    (1, [1]),
]


def client_calls():
    """The operators that the native code of this process hands back to the client."""
    return {
        site.node.op
        for graph in resolvers()
        for variant in graph.store.variants(graph.parts.key)
        for site in codec.unpack(graph.store.get(variant.blobs["manifest"]), Manifest, "").sites
    }


def assert_same(run, model, *args):
    with only_native_calls():
        torch.testing.assert_close(run(*args), model(*args))


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_the_unmodified_module_is_one_graph_for_any_batch_time_and_lengths(freeze):
    model = Tagger().eval()
    run = stoker.compile(model, options=SYNC | {"freeze": freeze})
    for time, lengths in [*RAGGED, (40, list(range(9, 41)))]:
        assert_same(run, model, *tagger_inputs(time, lengths))
    stats = stoker.stats()
    [graph] = stats.graphs
    assert stats.traces == 1 and stats.builds <= 1 and graph.reason is None
    assert not client_calls() and (not freeze or len(recipe._shared) >= 8)
    assert torch.tensor(1e-40) * 1.5 > 0, "an artifact turned on flush-to-zero"


@torch.no_grad()
@pytest.mark.slow
def test_one_exported_artifact_serves_them_all(tmp_path):
    model, batch, time = Tagger().eval(), torch.export.Dim("batch"), torch.export.Dim("time")
    shapes = ({0: batch, 1: time}, {0: batch}, {1: batch}, {1: batch})
    stoker.export(model, tagger_inputs(63, [63]), dynamic_shapes=shapes).save(tmp_path / "lstm")
    run, builds = stoker.load(tmp_path / "lstm", options=SYNC), stoker.stats().builds
    for case in RAGGED:
        assert_same(run, model, *tagger_inputs(*case))
    assert stoker.stats().builds == builds <= 1 and not client_calls()
    with pytest.raises(RuntimeError, match="greater than 0"):
        run(*tagger_inputs(4, [4, 0]))
    x, n, h, c = tagger_inputs(4, [4])
    with pytest.raises(stoker.StokerError, match="dimension 0 of h0 is 2, but must be 4"):
        run(x, n, h[:2], c)


class Family(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                nn.LSTM(5, 19, 2, bias=False, proj_size=5, dropout=0.3),
                nn.GRU(5, 9, bidirectional=True, batch_first=True),
                nn.RNN(18, 7, 3, nonlinearity="relu", bidirectional=True),
                nn.RNN(14, 5, batch_first=True),
                nn.LSTM(5, 5, bidirectional=True),
            ]
        )

    def forward(self, x, lengths):
        packed, states = pack_padded_sequence(x, lengths), []
        for layer in self.layers:
            (packed, packed_state), (x, state) = layer(packed), layer(x)
            states += [packed_state, state]
        padded = pad_packed_sequence(packed, padding_value=-2.0, total_length=x.shape[0] + 1)
        return x, padded, states, self.layers[1](x[0, :, :5])


@torch.no_grad()
@pytest.mark.slow
def test_the_whole_family_packed_and_padded():
    model = Family().eval()
    run = stoker.compile(model, options=SYNC)
    for time, lengths in ((6, [6, 4, 4, 1]), (11, [9] * 15)):
        assert_same(run, model, torch.randn(time, len(lengths), 5), torch.tensor(lengths))
    assert len(stoker.stats().graphs) == 1 and not client_calls()
    with pytest.raises(RuntimeError, match="sorted in decreasing order"):
        run(torch.randn(6, 4, 5), torch.tensor([4, 6, 4, 1]))
    with pytest.raises(RuntimeError, match="greater than 0"):
        run(torch.randn(6, 4, 5), torch.tensor([6, 4, 4, 0]))


@pytest.mark.parametrize("enforce_sorted", [False, True])
@pytest.mark.parametrize("route", ["compile", "export"])
@torch.no_grad()
@pytest.mark.slow
def test_a_packed_sequence_goes_in_and_out(enforce_sorted, route):
    def packed(lengths):
        x = torch.randn(7, len(lengths), 4)
        return pack_padded_sequence(x, lengths, enforce_sorted=enforce_sorted)

    model = nn.GRU(4, 6)
    if route == "compile":
        run = stoker.compile(model, options=SYNC)
    else:
        run = stoker.export(model, (packed([5, 3, 2]),), options=SYNC)
    for lengths in ([5, 3, 2], [5, 4, 1]):
        assert_same(run, model, packed(lengths))
    assert isinstance(run(packed([5, 3, 2]))[0], PackedSequence)
    assert not any(graph.reason for graph in stoker.stats().graphs)


@pytest.mark.parametrize("kind", ["tagger", pytest.param("family", marks=pytest.mark.slow)])
def test_training_gives_eagers_gradients(kind):
    if kind == "tagger":
        model, args = Tagger(6, 5), tagger_inputs(7, [3, 6, 2], 6, 5)
    else:
        model, args = Family(), (torch.randn(6, 3, 5), torch.tensor([6, 4, 1]))
    found = []
    for compile in (lambda model: model, lambda model: stoker.compile(model, options=SYNC)):
        own, inputs = copy.deepcopy((model, args))
        leaves = [t.requires_grad_() for t in inputs if t.is_floating_point()]
        torch.manual_seed(0)
        results = torch.utils._pytree.tree_leaves(compile(own)(*inputs))
        sum(result.sin().sum() for result in results if result.requires_grad).backward()
        found.append([results, [t.grad for t in (*leaves, *own.parameters())]])
    torch.testing.assert_close(*found)
    assert (stoker.stats().native_calls, stoker.stats().eager_calls) == (2, 0)


@torch.no_grad()
@pytest.mark.slow
def test_a_state_of_the_wrong_size_gets_eagers_error():
    model, (x, n, h, c) = Tagger(6, 5).eval(), tagger_inputs(7, [7], 6, 5)
    run = stoker.compile(model, options={"policy": "sync"})
    assert_same(run, model, x, n, h, c)
    with pytest.raises(Exception) as eager:
        model(x, n, h[:2], c[:2])
    with pytest.raises(eager.type) as ours:
        run(x, n, h[:2], c[:2])
    assert str(eager.value) in str(ours.value)


@torch.no_grad()
@pytest.mark.slow
def test_other_backends_are_left_as_they_were():
    model, args = Tagger(6, 5).double().eval(), tagger_inputs(7, [3, 6], 6, 5, torch.float64)
    before = nn.LSTM.forward, pack_padded_sequence.__code__
    assert_same(native(model, fullgraph=True), model, *args)
    assert client_calls() == {"stoker.rnn.default"}
    stoker.export(model, args, options={"policy": "off"})
    assert (nn.LSTM.forward, pack_padded_sequence.__code__) == before
    with pytest.raises(torch._dynamo.exc.Unsupported, match="skipped"):
        torch.compile(model, backend="eager", fullgraph=True)(*args)
    assert not torch._dynamo.config.allow_rnn
