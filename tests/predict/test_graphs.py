"""`stoker predict` and STOKER_PREDICT, which start from a graph."""

import json

import pytest
import torch
from prometheus_client import generate_latest
from support import Tagger, cli, metrics, native, only_native_calls, tagger_inputs

import stoker
from stoker._predict import graphs

OFF = {"policy": "off"}


@pytest.mark.slow
def test_devices_are_compared_for_a_bundle_at_chosen_sizes(tmp_path):
    shapes, path = ({0: torch.export.Dim("batch", min=2)},), tmp_path / "linear.stoker"
    stoker.export(
        torch.nn.Linear(500, 500), (torch.ones(4, 500),), dynamic_shapes=shapes, options=OFF
    ).save(path)
    asked = ("predict", path, "--hardware", "l4", "--hardware", "H100", "--size")
    report = json.loads(
        cli(*asked, "batch=10000000", "--json", "--plot", tmp_path / "p.png").stdout
    )
    assert [(p["hardware"], p["fits"]) for p in report["predictions"]] == [
        ("L4", False),
        ("H100", True),
    ]
    assert report["predictions"][0]["ops"][0]["flops"] == 2 * 10**7 * 500 * 500
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert cli(*asked, "batch=10000000").stdout.splitlines()[2].endswith("does not fit")
    for size, cause in (("rows=3", "the sizes are batch"), ("batch=1", "at least 2")):
        done = cli(*asked, size)
        assert (done.returncode, cause in done.stderr) == (2, True)


@pytest.mark.slow
def test_a_running_program_predicts_its_graphs(monkeypatch):
    @torch.library.custom_op("predict_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    monkeypatch.setenv("STOKER_PREDICT", "H100, l4")
    function, x = lambda x: twice(x @ x).relu(), torch.randn(40, 40)
    with only_native_calls():
        torch.testing.assert_close(native(function, dynamic=True)(x), function(x))
    assert stoker.wait(200)
    stats = stoker.stats()
    [graph] = stats.graphs
    expected = [stoker.predict(function, (x,), hardware=name) for name in ("H100", "L4")]
    assert [(p.hardware, p.seconds) for p in graph.predictions] == [
        (p.hardware, p.seconds) for p in expected
    ]
    assert "H100" in str(stats)
    seen = metrics(generate_latest(stats).decode())
    assert seen[f"stoker_predicted_seconds L4 {graph.key[:12]} {graph.name}"] == expected[1].seconds
    assert seen["stoker_client_native_calls_total"] == seen["stoker_client_graphs native"] == 1
    report = json.loads(cli("predict", graph.key[:8], "--hardware", "L4", "--json").stdout)
    assert (report["sizes"], report["predictions"][0]["seconds"]) == (
        {"s0": 40},
        expected[1].seconds,
    )


def test_unknown_hardware_in_the_environment_is_an_error(monkeypatch):
    monkeypatch.setenv("STOKER_PREDICT", "H100,H9000")
    with pytest.raises(stoker.StokerError, match="'H9000' is unknown"):
        stoker.compile(torch.sin)


def test_a_graph_takes_sequences_at_full_length_and_one_branch():
    def branching(x):
        return torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x + 1, (x,))

    for model, args, name, note in (
        (Tagger().eval(), tagger_inputs(9, [9, 2, 4]), "stoker.rnn", "full length"),
        (branching, (torch.ones(3, 3),), "mm", "true branch"),
    ):
        trace = graphs.trace(stoker.export(model, args, options=OFF)._runner.graph, ())
        assert name in [step.name for step in trace.steps] and note in "".join(trace.notes)
