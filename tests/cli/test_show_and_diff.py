import json

import pytest
import torch
from support import cli, native

import stoker


def key_of(function, x, **options):
    torch._dynamo.reset()
    torch.compile(function, backend="stoker", dynamic=True, options={"policy": "sync", **options})(
        x
    )
    return stoker.stats().graphs[-1].key


def test_show_gives_the_parts_the_variants_and_what_was_sent():
    key = key_of(lambda x: x.sin() * 2.5, torch.full((7,), 123456.0))
    shown = cli("show", key[:8]).stdout
    for part in (
        key,
        torch.__version__,
        "s0 >= 2",
        "seconds",
        "log",
        "aten.mul.Tensor(%2, 2.5)",
        "s0=7",
    ):
        assert part in shown
    assert "123456" not in shown
    report = json.loads(cli("show", key, "--json").stdout)
    assert (report["parts"]["target"], report["sent"]["nodes"]) == ("inductor", 2)
    assert report["sent"]["bytes"] == stoker.stats().bytes_sent and report["variants"][0]["seconds"]


def test_another_machine_shows_a_whole_key_from_the_server(tmp_path):
    key = key_of(torch.cos, torch.ones(7))
    assert "aten.cos.default" in cli("show", key, STOKER_HOME=tmp_path / "other").stdout


@pytest.mark.parametrize(
    ("target", "stages"),
    [
        ("inductor", {"cpp": "run_graph"}),
        ("iree", {"mlir": "linalg.generic"}),
        ("xla", {"stablehlo": "stablehlo.tanh", "hlo": "HloModule"}),
    ],
)
def test_each_stage_of_each_target(target, stages):
    native(torch.tanh, {"target": target})(torch.ones(3))
    key = stoker.stats().graphs[0].key
    found = json.loads(cli("show", key, "--ir", "--json").stdout)
    assert list(found) == ["aten", *stages] and all(stages[name] in found[name] for name in stages)
    assert cli("show", key, "--ir", "aten").stdout.startswith("default dtype float32")


def test_diff_names_the_node_or_the_setting():
    x = torch.ones(7)
    stored = key_of(lambda x: (x.sin() * 2.5).relu().exp(), x)
    key_of(torch.cos, x)
    missed = key_of(lambda x: (x.sin() * 3.5).relu().exp(), x, policy="offline")
    assert cli("diff", missed[:10]).stdout.splitlines()[1:] == [
        f"B is {stored}",
        "graph",
        "  A: %3 = aten.mul.Tensor(%2, 3.5)",
        "  B: %3 = aten.mul.Tensor(%2, 2.5)",
    ]
    longer = key_of(lambda x: (x.sin().abs() * 2.5).relu().exp(), x, policy="offline", freeze=True)
    assert json.loads(cli("diff", longer, stored, "--json").stdout)["differences"] == [
        {"part": "option freeze", "a": ["True"], "b": ["unset"]},
        {"part": "graph", "a": ["%3 = aten.abs.default(%2)"], "b": []},
    ]
    assert "are the same" in cli("diff", stored, stored).stdout


def test_bad_names():
    key = key_of(torch.cos, torch.ones(7))
    for args, status, says in (
        (["../*"], 2, "neither"),
        (["f" * 20], 1, "no key"),
        ([key, "--ir", "hlo"], 2, "aten, cpp"),
        ([__file__], 1, "not a stoker bundle"),
    ):
        done = cli("show", *args)
        assert done.returncode == status and says in done.stderr
