import copy
import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import forget, native, only_native_calls, run_script, until
from torch import nn

import stoker
from stoker import _settings
from stoker._native import recipe
from stoker._native.weights import WeakWeights, checksum
from stoker._targets.inductor.libraries import Helpers
from stoker._torch import versions

FREEZE = {"freeze": True}


def network():
    return nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU()).eval()


def backend(model, **arguments):
    return torch.compile(model, backend="stoker", **arguments)


def assert_native_and_right(run, model, x):
    with only_native_calls():
        torch.testing.assert_close(run(x), model(x))


@pytest.mark.parametrize("compile", [backend, stoker.compile])
@torch.no_grad()
def test_changed_weights_are_noticed_and_prepared_again(compile):
    model, x = network(), torch.randn(5, 128)
    run = compile(model, options=FREEZE)
    run(x)
    assert stoker.wait(200)
    assert_native_and_right(run, model, x)
    builds = stoker.stats().builds
    for change in (
        lambda: model.load_state_dict(network().state_dict()),
        lambda: model[1].running_var.mul_(3),
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(128, 128) / 16)),
        lambda: model.half().float(),
        lambda: model[0].weight.data.lerp_(torch.randn(128, 128) / 16, 0.01),
        lambda: model[0].weight.data.mul_(torch.rand(128, 128) > 0.2),
        lambda: model[0].weight.detach().numpy().__imul__(0.5),
        lambda: (model.train()(x), model.eval()),
    ):
        change()
        before = stoker.stats().eager_calls
        torch.testing.assert_close(run(x), model(x))
        assert stoker.stats().eager_calls == before + 1 and stoker.wait(60)
        assert_native_and_right(run, model, x)
    assert stoker.stats().builds == builds


@torch.no_grad()
def test_fine_tunes_share_the_artifact_and_prepared_weights_go_with_their_model():
    gc.collect()
    held, x = len(recipe._shared), torch.randn(5, 128)
    run = native(lambda model, x: model(x), FREEZE | {"verify": True})
    models = [network(), network()]
    for model in models * 2:
        assert_native_and_right(lambda x, model=model: run(model, x), model, x)
    assert len(stoker.stats().graphs) == 1 and len(recipe._shared) == held + 6
    # Another graph of the same model needs no second copy.
    assert_native_and_right(lambda x: run(models[1], x), models[1], x[:1])
    assert len(recipe._shared) == held + 6
    del model, models[1]
    gc.collect()
    assert len(recipe._shared) == held + 3


def fused_step(layer):
    layer.weight.grad = torch.zeros(128, 128).index_fill(0, torch.tensor(7), 1)
    torch.optim.SGD([layer.weight], lr=0.5, fused=True).step()


WRITES = {
    "one element": lambda layer, _: layer.weight.data[7, 9].add_(3),
    "an older alias": lambda _, alias: alias[7].zero_(),
    "a fused optimizer": lambda layer, _: fused_step(layer),
    "a new numpy view": lambda layer, _: layer.weight.detach().numpy()[7].fill(1),
    "the storage": lambda layer, _: layer.weight.untyped_storage()[3600:3700].fill_(64),
    "two rows exchanged": lambda _, alias: alias[7:9].copy_(alias[7:9].flip(0)),
    "out": lambda _, alias: torch.ones(128, out=alias[7]),
    "data": lambda layer, _: setattr(layer.weight, "data", layer.weight.data.flip(0)),
    "swap_tensors": lambda layer, _: torch.utils.swap_tensors(
        layer.weight, nn.Parameter(torch.randn(128, 128) / 9)
    ),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("compile", [backend, stoker.compile])
def test_every_write_through_torch_is_seen_by_the_next_call(compile, mode, warnings_given):
    with mode():
        model, x = network(), torch.rand(5, 128)
        run, alias = compile(model, options=FREEZE | {"policy": "sync"}), model[0].weight.data
        for name, write in WRITES.items():
            assert_native_and_right(run, model, x)
            before = run(x)
            write(model[0], alias)
            assert not torch.allclose(run(x), before), name
        assert_native_and_right(run, model, x)
    assert not warnings_given()


@torch.no_grad()
def test_a_write_behind_torchs_back_is_seen_soon(warnings_given):
    model, x = network(), torch.rand(5, 128)
    run, view = native(model, FREEZE), model[0].weight.detach().numpy()
    assert_native_and_right(run, model, x)
    view[7, 9] += 3
    expected = copy.deepcopy(model)(x)
    until(lambda: torch.allclose(run(x), expected, atol=1e-5), 20)
    assert_native_and_right(run, model, x)
    assert not versions.since(13) or "behind torch's back" in warnings_given()[0]


@pytest.fixture
def helpers():
    with torch.no_grad():
        native(network(), FREEZE)(torch.rand(5, 128))


def test_a_checksum_sees_any_bit_and_is_the_sum_of_its_parts(helpers):
    @given(st.integers(1, 300_000), st.data())
    def check(size, data):
        weight, place = torch.zeros(size, dtype=torch.uint8), data.draw(st.integers(0, size - 1))
        before, cut = checksum(weight), data.draw(st.integers(0, size // 64)) * 64
        weight[place] = 1 << data.draw(st.integers(0, 7))
        parts = Helpers.checksum(weight, 0, cut) + Helpers.checksum(weight, cut, size)
        assert before != checksum(weight) == parts % 2**64

    check()


def test_no_memory_is_read_that_a_weight_has_given_up(helpers):
    weights = [torch.ones(1 << 20), torch.ones(1 << 20)[8:], torch._efficientzerotensor(64)]
    marks, held = Helpers.marks(weights), WeakWeights(enumerate(weights))
    weights[0].untyped_storage().resize_(0)
    weights[1].untyped_storage().resize_(64)
    assert Helpers.marks(weights) != marks and [*map(checksum, weights)] == [0, 0, 0]
    assert held.at([1]) is None and weights[1].untyped_storage().nbytes() == 64


@torch.no_grad()
def test_a_bundle_is_native_from_its_first_call(tmp_path):
    model, x = network(), torch.rand(5, 128)
    stoker.export(model, (x,), options=FREEZE).save(tmp_path / "bundle")
    forget()
    assert_native_and_right(stoker.load(tmp_path / "bundle"), model, x)


def test_a_graph_with_gradients_is_not_frozen():
    model, x = network(), torch.randn(5, 128)
    twin, run = copy.deepcopy(model), native(model, FREEZE)
    for _ in range(2):
        with only_native_calls():
            run(x).sum().backward()
        twin(x).sum().backward()
        torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)
        for each in (model, twin):
            each[0].weight.data.mul_(2)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.count = nn.Parameter(torch.randn(4)), nn.Buffer(torch.zeros(4))

    def forward(self, x):
        self.count += 1
        return (
            x * self.weight.exp() * self.count.sqrt(),
            self.weight * 2,
            torch.rand_like(self.weight),
        )


@torch.no_grad()
def test_mutated_inputs_results_and_random_draws_are_not_kept():
    model, x = Stateful(), torch.randn(4)
    twin, run = copy.deepcopy(model), native(model, FREEZE)
    for step in range(3):
        torch.manual_seed(step)
        with only_native_calls():
            results = run(x)
        torch.manual_seed(step)
        torch.testing.assert_close(results, twin(x))
        results[1].zero_()


def test_inference_tensors_and_a_prompt_exit():
    script = """
        import stoker
        with torch.inference_mode():
            model, x = torch.nn.Linear(1024, 1024), torch.randn(5, 1024)
            run = torch.compile(model, backend="stoker", options={"freezing": True})
            run(x)
            assert stoker.wait(200)
            torch.testing.assert_close(run(x), model(x))
            model.weight = torch.nn.Parameter(model.weight * 2)
            torch.testing.assert_close(run(x), model(x))
            print(stoker.stats().native_calls)
    """
    assert run_script(script) == 1


def test_options_are_checked_and_only_those_with_an_effect_are_in_the_key():
    given = {"freezing": 1, "max-autotune": True, "epilogue_fusion": True, "max_fusion_size": 8}
    assert _settings.read(given, "max-autotune").build == (("freeze", True), ("max_fusion_size", 8))
    for options, says in (
        ({"freeze": "yes"}, "True and False"),
        ({"max_fusion_size": 0}, "1 to 1024"),
        ({"cpp.cxx": "sh"}, r"unknown option 'cpp.cxx'.*epilogue_fusion"),
        ({"mode": "fast"}, "max-autotune"),
    ):
        with pytest.raises(stoker.StokerError, match=says):
            _settings.read(options)
