import collections
import dataclasses
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import free_port, only_native_calls, run_script
from torch import nn
from torch.export import Dim

import stoker
from stoker._protocol import platform

SAMPLES = Path(__file__).with_name("samples")


def reloaded(bundle, tmp_path, **options):
    bundle.save(tmp_path / "model.stoker")
    return stoker.load(tmp_path / "model.stoker", options=options)


@torch.no_grad()
def assert_same(bundle, model, *args, **kwargs):
    with only_native_calls():
        torch.testing.assert_close(bundle(*args, **kwargs), model(*args, **kwargs))


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 8)).eval()


def test_a_saved_bundle_needs_no_source_server_compiler_or_dynamo(tmp_path):
    model, x = mlp(), torch.randn(5, 32)
    bundle = stoker.export(model, (x[:1],), dynamic_shapes=({0: Dim("batch")},))
    assert_same(bundle, model, x)
    bundle.save(tmp_path / "mlp")
    script = f"""
        import sys, stoker
        out = stoker.load({str(tmp_path / "mlp")!r})(torch.tensor({x.tolist()}))
        stats = stoker.stats()
        print(json.dumps([out.tolist(), stats.native_calls, "torch._dynamo" in sys.modules]))
    """
    nothing = {"STOKER_SERVER": f"localhost:{free_port()}", "CXX": "none", "PATH": ""}
    out, native_calls, dynamo = run_script(script, STOKER_HOME=tmp_path / "empty", **nothing)
    torch.testing.assert_close(torch.tensor(out), model(x).detach())
    assert (native_calls, dynamo) == (1, False)
    stored = safetensors.torch.load_file(tmp_path / "mlp")
    torch.testing.assert_close(
        {name: stored[name] for name in model.state_dict()}, model.state_dict()
    )
    torch.testing.assert_close(stoker.load(tmp_path / "mlp").state_dict(), dict(model.state_dict()))


def test_an_input_outside_the_rules_is_named(tmp_path):
    def f(x, extra, scale=1.0):
        return (x + extra["bias"][:, None]).view(x.shape[0], -1, 2) * scale

    rows, half = Dim("rows", max=16), Dim("half")
    shapes = {"x": {0: rows, 1: 2 * half}, "extra": {"bias": {0: rows}}, "scale": None}
    x, extra = torch.randn(3, 8), {"bias": torch.randn(3)}
    run = reloaded(stoker.export(f, (x, extra), {"scale": 0.5}, dynamic_shapes=shapes), tmp_path)
    assert_same(run, f, torch.randn(6, 16).t(), {"bias": torch.randn(16)}, 0.5)
    assert_same(run, f, scale=0.5, extra={"bias": torch.randn(1)}, x=torch.randn(1, 4))
    for args, says in (
        (
            (torch.ones(17, 8), {"bias": torch.ones(17)}, 0.5),
            "dimension 0 of x is 17.*rows.*at most 16",
        ),
        (
            (x, {"bias": torch.ones(4)}, 0.5),
            r"dimension 0 of extra\['bias'\] is 4, but must be rows",
        ),
        ((torch.ones(3, 7), extra, 0.5), "% 2.*dimension 1 of x is 7"),
        ((x.double(), extra, 0.5), "dtype of x is float64, but must be float32"),
        ((x[0], extra, 0.5), "number of dimensions of x is 1"),
        ((x.tolist(), extra, 0.5), "x must be a tensor, not list"),
        ((x, {}, 0.5), r"extra must be a dict with the keys \['bias'\]"),
        ((x, extra, 2.0), "scale is 2.0, but the bundle is for 0.5"),
        ((x, extra), r"takes the arguments \(x, extra, scale\)"),
    ):
        with pytest.raises(stoker.StokerError, match=says):
            run(*args)


def test_a_size_that_the_model_treats_apart_is_refused_and_no_other(tmp_path):
    def f(x):
        return x.sin() if x.shape[1] > 1 else x.cos()

    run = stoker.export(f, (torch.ones(2, 3),), dynamic_shapes=({0: Dim("b"), 1: Dim("t")},))
    assert_same(run, f, torch.randn(1, 5))
    with pytest.raises(stoker.StokerError, match="dimension 1 of x is 1"):
        run(torch.ones(2, 1))
    with pytest.raises(stoker.StokerError, match=r"cannot be exported.*Constraints violated"):
        stoker.export(
            lambda x: x + torch.ones(3), (torch.ones(3),), dynamic_shapes=({0: Dim("n")},)
        )


@dataclasses.dataclass
class Scores:
    best: torch.Tensor
    rest: list


torch.export.register_dataclass(Scores, serialized_type_name="tests.Scores")
Pair = collections.namedtuple("Pair", "first second")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.zeros(1))
        self.step = nn.Buffer(torch.full((1,), 2.0), persistent=False)

    def forward(self, x, y, k):
        self.calls += self.step
        x.mul_(torch.tensor([1.0, 2.0, 3.0]))
        return {
            "x": x,
            "views": Pair(x[1:], y.t()),
            7: Scores(y * k + self.calls, [None, 1.5, k + 1]),
        }


def test_mutation_aliases_and_containers(tmp_path):
    shapes = ({0: Dim("n")}, None, Dim.DYNAMIC)
    bundle = stoker.export(
        Stateful(), (torch.ones(4, 3), torch.ones(2, 2), 3), dynamic_shapes=shapes
    )
    run, x, y = reloaded(bundle, tmp_path), torch.ones(7, 3)[2:], torch.randn(2, 2)
    with only_native_calls():
        out = run(x, y, 5)
    assert out["x"] is x and x[0].tolist() == [1, 2, 3] and x._version == 1
    assert type(out["views"]) is tuple and out["views"][0].data_ptr() == x[1:].data_ptr()
    assert out["views"][1].data_ptr() == y.data_ptr() and torch.equal(out["views"][1], y.t())
    torch.testing.assert_close(out[7]["best"], y * 5 + 2)
    assert out[7]["rest"] == [None, 1.5, 6]
    assert run.state_dict() == {"calls": 2}
    # The mapping is copy-on-write, so the file still has the first state.
    assert stoker.load(tmp_path / "model.stoker").state_dict() == {"calls": 0}
    with pytest.raises(stoker.StokerError, match=r"x is written to.*share memory with y"):
        run(x, x.view(-1)[:4].view(2, 2), 5)
    with pytest.raises(stoker.StokerError, match=r"x is written to or returned.*strides"):
        run(torch.ones(3, 4).t(), y, 5)


def test_a_missing_custom_operator_is_named(tmp_path):
    @torch.library.custom_op("bundled::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    run = reloaded(stoker.export(lambda x: twice(x) + 1, (torch.ones(3),)), tmp_path)
    assert_same(run, lambda x: x * 2 + 1, torch.randn(3))
    script = f"""
        import stoker
        try:
            stoker.load({str(tmp_path / "model.stoker")!r})
        except stoker.StokerError as error:
            print(json.dumps(str(error)))
    """
    assert "custom operator bundled::twice" in run_script(script)


def test_platforms_and_a_host_that_has_no_artifact(tmp_path, warnings_given, monkeypatch):
    model, x, levels = mlp(), torch.randn(5, 32), platform.host_platforms()
    several = reloaded(stoker.export(model, (x,), platforms=[levels[0], levels[-1]]), tmp_path)
    assert all(level in repr(several) for level in (levels[0], levels[-1]))
    assert_same(several, model, x)
    assert not warnings_given()
    with pytest.raises(stoker.StokerError, match="platforms is 'pentium'"):
        stoker.export(model, (x,), platforms=["pentium"])

    run = reloaded(stoker.export(model, (x[:2],), platforms=[]), tmp_path)
    torch.testing.assert_close(run(x[:2]), model(x[:2]).detach())
    assert "has no native code for this platform" in warnings_given()[0]
    assert stoker.stats().eager_calls == 1 and stoker.wait(200)
    assert_same(run, model, x[:2])


def test_a_frozen_bundle_stores_plain_weights(tmp_path):
    model, x = mlp(), torch.randn(5, 32)
    run = reloaded(stoker.export(model, (x,), options={"freeze": True}), tmp_path)
    assert stoker.wait(60)
    assert_same(run, model, x)
    torch.testing.assert_close(run.state_dict(), dict(model.state_dict()))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)
        self.head.weight = self.embed.weight
        whole = torch.randn(64)
        self.odd, self.bits = nn.Buffer(whole[1::2]), nn.Buffer(whole.view(torch.int32)[8:40])
        self.copy = nn.Buffer(self.embed.weight.detach().clone())

    def forward(self, x):
        return self.head(self.embed(x.argmax(1)) * self.odd + self.bits % 3 + self.copy[0])


def quantised():
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model = mlp()
    quantize_(model, Int8DynamicActivationInt8WeightConfig())
    return model


@pytest.mark.parametrize("make", [mlp, Tied, quantised])
def test_twenty_rounds_keep_the_bytes_and_the_outputs(make, tmp_path):
    model, x, path = make(), torch.randn(20, 32), tmp_path / "model"
    bundle = stoker.export(model, (x,))
    assert_same(bundle, model, x)
    bundle.save(path)
    first, expected = path.read_bytes(), bundle(x)
    for _ in range(20):
        bundle = stoker.load(path)
        bundle.save(path)
        with only_native_calls():
            assert path.read_bytes() == first and torch.equal(bundle(x), expected)
    assert [each.name for each in tmp_path.iterdir() if each.name != "home"] == ["model"]


def test_sharing_is_exact(tmp_path):
    state = reloaded(stoker.export(Tied(), (torch.randn(20, 32),)), tmp_path).state_dict()
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    assert state["copy"].data_ptr() != state["embed.weight"].data_ptr()
    state["odd"][4] = 1.0
    assert state["bits"][1] == 0x3F800000
    stored = safetensors.torch.load_file(tmp_path / "model.stoker")
    weights = [t for name, t in stored.items() if "stoker/" not in name or "storage" in name]
    assert sum(tensor.nbytes for tensor in weights) == (2 * 50 * 32 + 64) * 4


@pytest.mark.slow
def test_two_processes_write_the_same_bytes(tmp_path):
    for seed in (1, 2):
        script = f"""
            import stoker
            torch.manual_seed(0)
            model = torch.nn.TransformerEncoderLayer(16, 2, 16).eval()
            shapes = ({{1: torch.export.Dim("batch")}},)
            bundle = stoker.export(model, (torch.randn(3, 2, 16),), dynamic_shapes=shapes)
            print(json.dumps(bundle.save({str(tmp_path / str(seed))!r})))
        """
        run_script(script, PYTHONHASHSEED=seed)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_exported_says_why(monkeypatch):
    x = torch.randn(2, 32)
    with pytest.raises(stoker.StokerError, match=r"torchao\.quantization\.quantize_"):
        stoker.export(torch.ao.quantization.quantize_dynamic(mlp()), (x,))
    with pytest.raises(stoker.StokerError, match="args must be a tuple"):
        stoker.export(mlp(), x)
    monkeypatch.setenv("STOKER_SERVER", f"localhost:{free_port()}")
    with pytest.raises(stoker.StokerError, match="cannot be reached"):
        stoker.export(mlp(), (x,))


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*.stoker")), ids=lambda path: path.name)
def test_a_bundle_of_each_released_format_opens_whole(sample, tmp_path):
    bundle = stoker.load(shutil.copy(sample, tmp_path), options={"policy": "sync"})
    weight = torch.arange(6.0).view(2, 3)
    torch.testing.assert_close(bundle.state_dict(), {"weight": weight, "row": weight[1]})
    x = torch.randn(5, 3)
    assert_same(bundle, lambda x, gain: {"y": (x + weight[1]) @ weight.t() * gain}, x, gain=2.0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"])
@torch.no_grad()
def test_a_real_model_at_any_size(name, tmp_path):
    import transformers
    from support import assert_as_accurate

    model = transformers.AutoModel.from_pretrained(name).eval()
    if model.main_input_name == "pixel_values":
        inputs, sizes = [torch.randn(n, 3, 64, 64) for n in (2, 1, 17)], {0: Dim("batch")}
    else:
        inputs = [torch.randint(1000, 9000, size) for size in ((2, 9), (1, 40), (17, 3))]
        sizes = {0: Dim("batch"), 1: Dim("length", max=512)}
    run = reloaded(stoker.export(model, (inputs[0],), dynamic_shapes=(sizes,)), tmp_path)
    results = [(run(x)["last_hidden_state"], model(x)[0]) for x in inputs]
    for x, pair in zip(inputs, results):
        assert_as_accurate(*pair, model.double()(x.double() if x.is_floating_point() else x)[0])
    assert (stoker.stats().native_calls, stoker.stats().eager_calls) == (3, 0)
