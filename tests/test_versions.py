"""Other versions of torch and Python: which are taken, and what a mixed team sees."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from support import cli, only_native_calls, post, run_script, scaling

import stoker
from stoker._errors import UnsupportedError
from stoker._torch import patches, versions
from stoker._torch.guards import identity
from stoker._worker.record import Offer, able

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("version", "supported"),
    [
        *[(v, True) for v in ("2.11.0", "2.13.0+cpu", "2.14.1+cu130", "2.16.12", "2.12.0.post3")],
        *[(v, False) for v in ("2.10.0", "2.17.0", "3.11.0", "2.1.1", "2.16.0a0+git1", "")],
        ("2.16.0.dev20260801+cpu", False),
    ],
)
def test_releases_and_their_patches_are_supported(version, supported):
    assert versions.is_supported(f"{version}@0123456789ab") is supported


def test_installing_leaves_any_of_them_and_later_ones_alone():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "torch>={}.{}".format(*versions.OLDEST) in project["dependencies"]


def test_a_newer_torch_runs_eagerly_with_one_warning_and_no_private_name():
    found = run_script("""
        import logging, sys
        from stoker._torch import versions
        versions.NEWEST = (2, 10)
        import stoker
        said = []
        logging.getLogger("stoker").addFilter(lambda record: said.append(record.getMessage()))
        net, x = torch.nn.Linear(2, 2), torch.randn(2)
        for run in (stoker.compile(net), torch.compile(net, backend="stoker")):
            assert torch.equal(run(x), net(x))
        private = sorted(name for name in sys.modules if name.startswith("stoker._torch."))
        print(json.dumps([said, private, stoker.stats().eager_calls, stoker.wait()]))
    """)
    [warning], private, calls, native = found
    assert f"torch {torch.__version__}" in warning and "untested" in warning
    assert (private, calls, native) == (
        ["stoker._torch.modules", "stoker._torch.versions"],
        2,
        False,
    )


def test_a_change_that_finds_nothing_raises():
    with pytest.raises(UnsupportedError, match=r"has no torch\.nn\.Unheard"):
        patches.applied([patches.Patch(torch.nn, ("Unheard",), id)]).__enter__()
    with pytest.raises(UnsupportedError, match="generates nothing like 'b'"):
        patches.rewritten("a", "b", "c")


def test_slices_are_told_apart():
    """Python 3.14 has them among a function's constants."""
    codes = (lambda x: x[1:2], lambda x: x[1:3], lambda x: x[1:2])
    a, b, c = (identity.fingerprint(function.__code__) for function in codes)
    assert a == c != b
    assert identity.fingerprint(slice(1, 2)) != identity.fingerprint(slice(1, 2, 1))


def test_a_client_with_another_torch_is_told_what_to_start(server):
    request = scaling(1.5)
    other = replace(request, parts=replace(request.parts, torch="2.99.1+cpu@0123456789ab"))
    answer = post(server.http, other)
    assert answer.status_code == 422
    assert f"builds only for {versions.build()}" in answer.text
    assert "start `stoker worker` with torch 2.99.1+cpu" in answer.text

    here = Offer.here(1, None)
    there = replace(here, torch=other.parts.torch)
    assert (able([here, there], other), able([here, there], request)) == ([there], [here])
    assert not set(here.queues) & set(there.queues)


def other_pythons():
    """The environments that `scripts/test --torch` has made."""
    found = sorted(ROOT.glob(".venv/others/torch*/bin/python"))
    return [path for path in found if path.parents[1] != Path(sys.prefix)]


@pytest.mark.slow
def test_one_server_and_one_bundle_for_several_versions(programs, tmp_path, monkeypatch):
    from deploy.local import Cluster

    if not other_pythons():
        pytest.skip("run scripts/setup-torch for another version first")
    programs("valkey-server")
    python = other_pythons()[-1]
    script = """if True:
        import sys, torch, stoker
        torch.manual_seed(0)
        net, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()), torch.randn(3, 8)
        bundle = stoker.load("here")
        bundle(x), stoker.wait(300)
        torch.testing.assert_close(bundle(x), net(x))
        assert stoker.stats().native_calls, stoker.stats()
        stoker.export(net, (x,)).save("there")
    """
    net, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()), torch.randn(3, 8)
    with Cluster(tmp_path, tmp_path / "store") as cluster:
        cluster.worker("ours")
        cluster.worker("theirs", python=str(python))
        for name, value in cluster.client_settings(cluster.server("server")).items():
            monkeypatch.setenv(name, value)
        stoker.export(net, (x,)).save(tmp_path / "here")
        subprocess.run([python, "-c", script], cwd=tmp_path, check=True)
        bundle = stoker.load(tmp_path / "there", options={"policy": "sync"})
        with only_native_calls():
            torch.testing.assert_close(bundle(x), net(x))
        assert re.search(r"server .* is up", cli("doctor").stdout)
