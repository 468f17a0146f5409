"""Tokens, TLS, and who can reach the embedded server."""

import os
import socket
import ssl
from pathlib import Path

import pytest
import torch
import trustme
from hypothesis import given
from hypothesis import strategies as st
from support import Server, cli, forget, native, only_native_calls, post, run_script, scaling

import stoker
from stoker import _settings
from stoker._errors import SettingError
from stoker._server.access import Tokens
from stoker._supply.embedded import folder

READ, BUILD = "r-5be1c0de", "b-7a11f00d"
ZERO = "0" * 64
X = torch.linspace(-1, 1, 7)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    place, authority = tmp_path_factory.mktemp("guarded"), trustme.CA()
    authority.cert_pem.write_to_path(place / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        place / "tls.pem"
    )
    (place / "tokens").write_text(f"# CI\nbuild {BUILD}\n\nread {READ}  # production\n")
    options = ("--token-file", place / "tokens", "--tls-cert", place / "tls.pem")
    with Server(place, *options, verify=ssl.create_default_context(cafile=place / "ca.pem")) as own:
        yield own
    log = (place / "server.log").read_text()
    assert READ not in log and BUILD not in log


@pytest.fixture
def client_of(guarded, monkeypatch, tmp_path_factory):
    def become(token, trusts=True):
        forget()
        monkeypatch.setenv("STOKER_HOME", str(tmp_path_factory.mktemp("home")))
        monkeypatch.setenv("STOKER_SERVER", guarded.url)
        monkeypatch.setenv("STOKER_TOKEN", token)
        monkeypatch.setenv("STOKER_CA_FILE", str(guarded.home / "ca.pem") if trusts else "")

    return become


@pytest.mark.parametrize(
    "path",
    ["/", "/metrics", "/openapi.json", "/else", f"/builds/{ZERO}"]
    + [f"/v1/{kind}/{ZERO}" for kind in ("keys", "builds", "blobs")],
)
def test_every_route_needs_a_token(guarded, path):
    def status(header):
        return guarded.http.get(
            path, headers={"Authorization": header} if header else {}
        ).status_code

    wrong = (
        "",
        "Bearer",
        f"Bearer {READ}x",
        f"Bearer {READ[:-1]}",
        READ,
        "Basic !",
        b"Bearer \xff",
    )
    assert {status(header) for header in wrong} == {401}
    assert {status(f"Bearer {READ}"), status(f"bearer {BUILD}")} <= {200, 404}
    assert guarded.http.get(path, auth=("anyone", READ)).status_code in (200, 404)


def test_health_tells_a_stranger_only_that_it_is_up(guarded, client_of):
    assert guarded.http.get("/healthz").json() == {"ok": True}
    for token, status in (("", 1), ("wrong", 1), (READ, 0)):
        client_of(token)
        done = cli("doctor")
        assert (done.returncode, "set STOKER_TOKEN" in done.stdout) == (status, bool(status))


def test_no_route_writes_an_artifact_and_no_browser_starts_a_build(guarded, server):
    signed_in = {"Authorization": f"Bearer {BUILD}"}
    for method in ("PUT", "POST", "DELETE"):
        for path in (f"/v1/blobs/{ZERO}", f"/v1/keys/{ZERO}"):
            assert guarded.http.request(method, path, headers=signed_in).status_code == 405
    assert guarded.http.post("/v1/builds", auth=("", BUILD)).status_code == 401
    assert server.http.post("/v1/builds", headers={"Origin": "http://localhost"}).status_code == 403
    assert post(guarded.http, scaling(1.5)).status_code == 401


def test_a_read_token_gets_what_a_build_token_had_built(client_of):
    def function(x):
        return x.cos() * 31

    for token, trusts, cause in (
        (BUILD, False, "CERTIFICATE_VERIFY_FAILED"),
        ("wrong", True, "401"),
        (READ, True, "may read, but not ask for builds"),
    ):
        client_of(token, trusts)
        torch.testing.assert_close(native(function, {"strict": False})(X), function(X))
        assert cause in stoker.stats().graphs[0].reason
    for token in (BUILD, READ):
        client_of(token)
        with only_native_calls():
            torch.testing.assert_close(native(function)(X), function(X))
    assert stoker.stats().remote_hits == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--host", "0.0.0.0"), "needs a token"),
        (("--token-file", "absent"), "cannot be read"),
        (("--tls-cert", __file__), "not a certificate"),
        (("--signing-key", __file__), "not an Ed25519 private key"),
        (("--max-memory", "lots"), "give a size"),
        (("--broker", "redis://127.0.0.1:1"), "needs --store"),
        (("--broker", "redis://127.0.0.1:1", "--store", ".", "--jobs", "2"), "`stoker worker`"),
        (("--store", "ftp://127.0.0.1/x"), "a folder or s3://"),
    ],
)
def test_a_server_that_would_be_unsafe_or_broken_does_not_start(arguments, cause):
    done = cli("serve", "--port", "0", *arguments)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


@given(text=st.text("readbuil #\t\r\nsecré", max_size=40) | st.text(), wide=st.booleans())
def test_a_token_file_is_read_or_refused_without_being_quoted(tmp_path, text, wide):
    (tmp_path / "tokens").write_text(f"READ\tknown\r\n{text}", "utf-16" if wide else "utf-8-sig")
    try:
        assert Tokens(file=tmp_path / "tokens").scopes(b"known") == {"read"}
    except SettingError as error:
        assert str(error).endswith("tokens is not `read TOKEN` or `build TOKEN`")


def test_the_embedded_server_has_low_priority_and_is_closed_to_other_users(embedded):
    native(lambda x: x * 32)(X)
    address = folder(_settings.read()) / "socket"
    assert [path.stat().st_mode & 0o077 for path in (address, address.parent)] == [0, 0]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(address))
        pid = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
    assert os.getpriority(os.PRIO_PROCESS, pid) == max(5, os.nice(0))
    session = Path(f"/proc/{pid}/autogroup")
    assert not session.exists() or session.read_text().endswith(
        f"nice {min(max(5, os.nice(0)) + 3, 19)}\n"
    )
    if os.getuid() == 0:
        source = f"""
            import os, socket
            os.setuid(65534)
            print(socket.socket(socket.AF_UNIX).connect_ex({str(address)!r}))
        """
        assert os.strerror(run_script(source)) == "Permission denied"
