"""The released stoker, and what it saved, work with this code."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from support import Server, cli, only_native_calls, run_script, stored_variant

import stoker
from deploy.local import write_signing_key
from stoker._bundle import file
from stoker._protocol import messages, signing
from stoker._store import Store, archive, traces

ROOT = Path(__file__).parents[1]
NET = """
    import os, stoker
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.GELU()).requires_grad_(False)
    x, out = torch.randn(6, 128), os.environ["OUT"]
"""


@pytest.fixture(scope="module", params=["e6930ed", pytest.param("78b209b", marks=pytest.mark.slow)])
def release(request, tmp_path_factory):
    """The variables that make a script import the release."""
    if not torch.__version__.startswith("2.13.0"):
        pytest.skip("the release runs only on torch 2.13.0")
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "archive", request.param, "src"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {request.param}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder / "src"), "OUT": str(folder), "COMMIT": request.param}


def test_the_released_client_runs_eagerly_and_is_told_to_upgrade(release):
    script = f"""{NET}
    assert stoker.__file__.startswith(out)
    torch.testing.assert_close(stoker.compile(net, options={{"policy": "sync"}})(x), net(x))
    print(json.dumps([stoker.stats().native_calls, stoker.stats().graphs[-1].reason]))
    """
    calls, reason = run_script(script, **release)
    assert calls == 0 and "upgrade the client" in reason


@pytest.mark.slow
def test_what_the_release_saved(release, tmp_path, home):
    saving = f"""{NET}
    stoker.export(net, (x,)).save(f"{{out}}/inductor")
    stoker.export(net, (x,), options={{"target": "iree"}}).save(f"{{out}}/iree")
    torch.save((stoker.compile(net), stoker.compile(net.forward), x, net(x)), f"{{out}}/model")
    x.numpy().tofile(f"{{out}}/x")
    stoker.compile(net, options={{"policy": "sync"}})(x)
    print(json.dumps([graph.key for graph in stoker.stats().graphs]))
    """
    with Server(tmp_path / "server", **release) as old:
        keys = run_script(saving, **release, STOKER_SERVER=old.url)
    out = Path(release["OUT"])
    module, function, x, expected = torch.load(out / "model", weights_only=False)
    if release["COMMIT"] != "78b209b":
        # Later releases save the plain model.
        module, function = stoker.compile(module), stoker.compile(function)
    bundles = [stoker.load(out / target) for target in ("inductor", "iree")]
    for _ in range(2):
        before = stoker.stats().native_calls
        for run in (module, function, *bundles):
            torch.testing.assert_close(run(x), expected)
        assert stoker.wait(300), stoker.stats()
    assert stoker.stats().native_calls == before + 4

    without_torch = f"""
        import numpy, sys
        sys.modules["torch"] = None
        import stoker
        x = numpy.fromfile("{out}/x", "float32").reshape(6, 128)
        print(stoker.load("{out}/iree")(x).tolist())
    """
    torch.testing.assert_close(torch.tensor(run_script(without_torch)), expected)

    assert set(keys) <= set(Store(home, 10**12).known_keys())
    assert cli("store", "verify").returncode == cli("show", keys[0]).returncode == 0
    profile = next(out.glob("src/stoker/_hardware/data/cpu.json"))
    assert stoker.predict(torch.mm, (x.T, x), hardware=profile).seconds > 0


@pytest.mark.slow
def test_the_release_opens_a_signed_bundle_and_an_export_with_traces(release, home, tmp_path):
    write_signing_key(key := tmp_path / "key.pem")
    contents = file.read(ROOT / "tests/bundle/samples/v1.stoker")
    file.write(bundle := tmp_path / "signed", contents, signing.Signer(key))
    stored_variant(store := Store(home, 10**9), b"code")
    traces.publish(store, "0" * 64, b"trace")
    assert archive.write(store, tmp_path / "all.tar") == (1, 1)
    done = cli("store", "import", tmp_path / "all.tar", "--store", tmp_path / "old", **release)
    assert done.stdout == "imported 1 variants\n", done.stderr
    script = f"import stoker; print(json.dumps([*stoker.load('{bundle}').state_dict()]))"
    assert run_script(script, **release, STOKER_POLICY="off") == ["weight", "row"]


def test_a_variant_gains_a_field_and_keeps_its_signature(tmp_path, monkeypatch):
    key = tmp_path / "signing.pem"
    subprocess.run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", key], check=True)
    signer, x = signing.Signer(key), torch.randn(3)

    def exported():
        return stoker.export(torch.nn.Hardtanh(-0.375, 0.5), (x,))

    with Server(tmp_path / "server", "--signing-key", key) as server:
        monkeypatch.setenv("STOKER_SERVER", server.url)
        monkeypatch.setenv("STOKER_PUBLIC_KEY", signer.public_key)
        exported()
    [path] = (tmp_path / "server").glob("store/keys/*/*")
    record = json.loads(path.read_bytes()) | {"more": {"z": [1, 2.5], "a": {"new": None}}}
    path.unlink()
    grown = signer.sign(messages.from_json(json.dumps(record), messages.Variant))
    Store(tmp_path / "server", 10**12).add(grown)

    # Through a server, a client's store and a bundle, none of which knows the field.
    with Server(tmp_path / "server", CXX="none") as server:
        monkeypatch.setenv("STOKER_SERVER", server.url)
        monkeypatch.setenv("STOKER_HOME", str(tmp_path / "other"))
        exported()
    monkeypatch.setenv("STOKER_POLICY", "offline")
    exported().save(tmp_path / "bundle")
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "empty"))
    with only_native_calls():
        torch.testing.assert_close(stoker.load(tmp_path / "bundle")(x), x.clamp(-0.375, 0.5))
    assert b"new" in (tmp_path / "bundle").read_bytes()
    altered = messages.to_json(grown).replace(b"2.5]", b"3.5]")
    assert not signing.is_trusted(
        messages.from_json(altered, messages.Variant), [signer.public_key]
    )
