"""With a public key, a client loads only what was signed, wherever it finds it."""

import base64
import subprocess

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec import UNSET
from msgspec.structs import replace
from support import Server, cli, forget, native, only_native_calls, stored_variant

import stoker
from deploy.local import write_signing_key
from stoker._bundle import file
from stoker._protocol import messages, signing
from stoker._store import Store

X = torch.linspace(-1, 1, 6)


@pytest.fixture(scope="module")
def signed(tmp_path_factory):
    place = tmp_path_factory.mktemp("signed")
    public_key = write_signing_key(place / "signing.pem")
    with Server(place, "--signing-key", place / "signing.pem") as own:
        own.public_key = public_key
        yield own


@pytest.fixture
def trusting(signed, monkeypatch):
    monkeypatch.setenv("STOKER_SERVER", signed.url)
    monkeypatch.setenv("STOKER_PUBLIC_KEY", signed.public_key)


def gain(x):
    return x * 41


def assert_refused(run, cause, caplog):
    forget()
    torch.testing.assert_close(run()(X), gain(X))
    assert (stoker.stats().native_calls, cause in caplog.text) == (0, True)


def test_an_unsigned_build_is_refused_and_a_signing_server_makes_it_again(
    signed, server, home, monkeypatch, caplog
):
    native(gain)(X)
    monkeypatch.setenv("STOKER_PUBLIC_KEY", signed.public_key)
    assert_refused(lambda: native(gain, {"strict": False}), "is not signed", caplog)
    assert cli("store", "verify").returncode == 1
    # The server's store is given the unsigned one too.
    cli("store", "export", home / "all.tar")
    assert cli("store", "import", home / "all.tar", "--store", signed.home).returncode == 1
    cli("store", "import", home / "all.tar", "--store", signed.home, STOKER_PUBLIC_KEY="")
    monkeypatch.setenv("STOKER_SERVER", signed.url)
    for hits in (0, 1):
        forget()
        with only_native_calls():
            torch.testing.assert_close(native(gain)(X), gain(X))
        assert stoker.stats().local_hits == hits


@pytest.mark.parametrize("change", ["blob", "guards", "key", "signer"])
def test_a_store_that_was_tampered_with(trusting, home, tmp_path, caplog, change):
    native(gain)(X), native(lambda x: x * 42)(X)
    store = Store(home, 10**9)
    [own], [other] = (store.variants(graph.key) for graph in stoker.stats().graphs)
    write_signing_key(tmp_path / "theirs.pem")
    forged = {
        "blob": replace(own, blobs=other.blobs),
        "guards": replace(own, guards=(True,)),
        "key": replace(other, parts=own.parts),
        "signer": signing.Signer(tmp_path / "theirs.pem").sign(replace(own, blobs=other.blobs)),
    }[change]
    next(home.glob(f"store/keys/{own.parts.key}/*")).unlink()
    store.add(forged)
    offline = {"policy": "offline", "strict": False}
    assert_refused(lambda: native(gain, offline), "signature does not match", caplog)


def test_a_bundle_keeps_its_signature(trusting, tmp_path, monkeypatch, caplog):
    path, other = tmp_path / "gain.stoker", tmp_path / "other.stoker"
    stoker.export(gain, (X,)).save(path)
    stoker.export(lambda x: x * 42, (X,)).save(other)
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "empty"))
    forget()
    with only_native_calls():
        torch.testing.assert_close(stoker.load(path, options={"policy": "offline"})(X), gain(X))
    ours, theirs = file.read(path), file.read(other)
    names = [file.blob_name(c.manifest.variants[0].blobs["library"]) for c in (ours, theirs)]
    ours.entries[names[0]] = theirs.entries[names[1]]
    file.write(path, ours)
    load = lambda: stoker.load(path, options={"policy": "offline"})  # noqa: E731
    assert_refused(load, "not the one that was signed", caplog)


@given(data=st.data())
def test_any_change_to_a_record_breaks_its_signature(signed, home, data):
    variant = signing.Signer(signed.home / "signing.pem").sign(
        stored_variant(Store(home, 10**9), b"x")
    )
    record = bytearray(messages.to_json(variant))
    record[data.draw(st.integers(0, len(record) - 1))] = data.draw(st.integers(32, 126))
    try:
        changed = messages.from_json(bytes(record), messages.Variant)
    except stoker.StokerError:
        return
    if signing.is_trusted(changed, [signed.public_key]):
        assert replace(changed, signature=UNSET) == replace(variant, signature=UNSET)
    else:
        assert changed != variant


def test_the_forms_of_a_public_key(signed, tmp_path):
    command = ["openssl", "pkey", "-pubout", "-in", signed.home / "signing.pem"]
    pem, own = subprocess.check_output(command, text=True), signed.public_key
    other = base64.b64encode(bytes(32)).decode()
    (tmp_path / "two.pem").write_text(pem * 2, "utf-16", newline="\r\n")
    assert signing.public_keys(pem) == signing.public_keys(pem.splitlines()[1]) == (own,)
    assert signing.public_keys(str(tmp_path / "two.pem")) == (own, own)
    assert signing.public_keys(f"{other}, {own}") == (other, own)
    for wrong in (",", "absent.pem", own[:-8], str(signed.home / "signing.pem")):
        with pytest.raises(stoker.StokerError, match="STOKER_PUBLIC_KEY"):
            signing.public_keys(wrong)
