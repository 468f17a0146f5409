"""A signature covers the whole file."""

import hashlib
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from support import Server, forget, only_native_calls, run_script

import stoker
from deploy.local import write_signing_key
from stoker._bundle import file
from stoker._protocol import signing

SAMPLE = Path(__file__).with_name("samples") / "v1.stoker"
OFF = {"policy": "off"}


@pytest.fixture
def signed(tmp_path, monkeypatch):
    """The released sample, saved again with a key that this client trusts."""
    public_key = write_signing_key(tmp_path / "key.pem")
    monkeypatch.setenv("STOKER_PUBLISH_KEY", str(tmp_path / "key.pem"))
    stoker.load(SAMPLE, options=OFF).save(tmp_path / "signed")
    monkeypatch.setenv("STOKER_PUBLIC_KEY", public_key)
    return tmp_path / "signed"


def mended(data):
    """As a forger would leave it, with a checksum that matches."""
    return bytes(data[:-16]) + xxhash.xxh3_128_digest(data[:-16])


def test_saving_is_deterministic_and_other_readers_still_open_it(signed, tmp_path, monkeypatch):
    bundle = stoker.load(signed, options=OFF | {"strict": True})
    bundle.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == signed.read_bytes()
    assert safetensors.torch.load_file(signed)["weight"].equal(bundle.state_dict()["weight"])
    monkeypatch.delenv("STOKER_PUBLISH_KEY")
    bundle.save(tmp_path / "plain")
    assert (tmp_path / "plain").read_bytes() == SAMPLE.read_bytes()


@given(st.integers(-120, -17) | st.integers(0, 4000) | st.integers(0, 10**6), st.integers(1, 255))
def test_any_altered_byte_is_refused(signed, place, change):
    data = bytearray(whole := signed.read_bytes())
    place = place if place < 0 else place % (len(data) - 16)
    data[place] ^= change
    (forged := signed.with_name("forged")).write_bytes(mended(data))
    # To alter the entry's name is to strip the signature.
    strips = 0 <= place - whole.index(b"stoker/signature") < len("stoker/signature")
    with pytest.raises(stoker.StokerError, match="forged"):
        stoker.load(forged, options=OFF | {"strict": strips})


def test_changed_weights_and_unknown_keys_are_named(signed, tmp_path, monkeypatch):
    whole, weight = signed.read_bytes(), bytes(file.read(signed).entries["weight"])
    (tmp_path / "forged").write_bytes(mended(whole.replace(weight, bytes(len(weight)))))
    with pytest.raises(stoker.StokerError, match="altered after it was signed"):
        stoker.load(tmp_path / "forged")
    own, other = os.environ["STOKER_PUBLIC_KEY"], write_signing_key(tmp_path / "other.pem")
    monkeypatch.setenv("STOKER_PUBLIC_KEY", other)
    with pytest.raises(stoker.StokerError, match="not in STOKER_PUBLIC_KEY"):
        stoker.load(signed)
    for keys in (f"{other},{own}", ""):
        monkeypatch.setenv("STOKER_PUBLIC_KEY", keys)
        assert bytes(stoker.load(signed, options=OFF).state_dict()["weight"].numpy()) == weight


@pytest.mark.parametrize("purpose", ["bundle", "trace", "variant"])
def test_a_signature_serves_only_its_own_purpose(signed, purpose):
    signer, data = signing.Signer(signed.with_name("key.pem")), signed.read_bytes()
    signature = signer.vouch(purpose, hashlib.sha256(data[:-80]).digest())
    signed.write_bytes(mended(data[:-80] + signature + bytes(16)))
    if purpose == "bundle":
        assert signed.read_bytes() == data
    else:
        with pytest.raises(stoker.StokerError, match="altered"):
            stoker.load(signed)


def test_a_stripped_or_released_bundle_warns_and_strict_refuses_it(signed, warnings_given):
    stoker.load(signed, options=OFF)
    assert not warnings_given()
    file.write(signed, file.read(signed))
    for count, path in enumerate((signed, SAMPLE), 1):
        with pytest.raises(stoker.StokerError, match="is not signed"):
            stoker.load(path, options={"strict": True})
        assert list(stoker.load(path, options=OFF).state_dict()) == ["weight", "row"]
        assert sum("is not signed" in warning for warning in warnings_given()) == count


def test_a_write_to_the_file_after_the_check_changes_nothing(signed):
    weight = stoker.load(signed, options=OFF).state_dict()["weight"]
    before = weight.clone()
    with open(signed, "r+b") as opened:
        opened.write(b"\x01" * signed.stat().st_size)
    assert weight.equal(before) and weight.data_ptr() % 64 == 0


@pytest.mark.slow
def test_a_signed_bundle_runs_natively_also_without_torch(signed, tmp_path, monkeypatch):
    model, x = torch.nn.Linear(4, 2), torch.ones(3, 4)
    with Server(tmp_path / "server", "--signing-key", tmp_path / "key.pem") as own:
        monkeypatch.setenv("STOKER_SERVER", own.url)
        stoker.export(model, (x,), options={"target": "iree"}).save(signed)
    forget()
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "empty"))
    monkeypatch.setenv("STOKER_STRICT", "1")
    with only_native_calls():
        torch.testing.assert_close(stoker.load(signed, options={"policy": "offline"})(x), model(x))
    data = signed.read_bytes().replace(bytes(model.bias.detach().numpy()), bytes(8))
    (tmp_path / "forged").write_bytes(mended(data))
    without_torch = f"""
        import numpy, sys
        sys.modules["torch"] = None
        import stoker
        bundle = stoker.load("{signed}")
        bundle.save("{tmp_path}/again")
        try:
            stoker.load("{tmp_path}/forged")
        except stoker.StokerError as error:
            print(json.dumps([bundle(numpy.ones((3, 4), "float32")).tolist(), str(error)]))
    """
    result, error = run_script(without_torch)
    torch.testing.assert_close(torch.tensor(result), model(x))
    assert "altered" in error and (tmp_path / "again").read_bytes() == signed.read_bytes()
