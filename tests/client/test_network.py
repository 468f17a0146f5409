"""The client behind a real nginx, which stands for a company's gateway and for its proxy."""

import dataclasses
import socket
import ssl
import subprocess
import sys
import threading
import time
import types

import pytest
import torch
import trustme
from support import Server, native, only_native_calls, run_script, until

import stoker
from deploy.local import free_ports, tool
from stoker import _settings
from stoker._supply import http, transport

TOKEN, X = "0123456789abcdef", torch.linspace(-1, 1, 7)
CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
  log_format seen '$server_port $request_method $uri|$http_authorization|$http_user_agent|'
                  '$content_type|$http_proxy_authorization';
  access_log access.log seen;
  client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path f;
  uwsgi_temp_path u; scgi_temp_path s;
  server {{
    listen 127.0.0.1:{plain}; listen 127.0.0.1:{other}; listen 127.0.0.1:{secure} ssl;
    ssl_certificate site.pem; ssl_certificate_key site.pem;
    location / {{ proxy_pass {server}; }}
    location /small/ {{ client_max_body_size 10; proxy_pass {server}/; }}
    location /loop/ {{ return 308 $request_uri; }}
    location /busy/ {{ add_header Retry-After 2 always; return 503; }}
    location /closed/ {{ add_header Retry-After 200 always; return 503; }}
    location ~ ^/moved(/.*) {{ return 308 $1$is_args$args; }}
    location ~ ^/upgrade(/.*) {{ return 308 https://127.0.0.1:{secure}$1$is_args$args; }}
    location ~ ^/downgrade(/.*) {{ return 308 http://127.0.0.1:{plain}$1; }}
    location ~ ^/host(/.*) {{ return 307 http://localhost:{plain}$1; }}
    location ~ ^/port(/.*) {{ return 302 http://127.0.0.1:{other}$1; }}
  }}
}}
"""


@pytest.fixture(scope="module")
def nginx(programs, server, tmp_path_factory):
    programs("nginx")
    place, authority = tmp_path_factory.mktemp("nginx"), trustme.CA()
    ports = dict(zip(("plain", "other", "secure"), free_ports(3)))
    site = authority.issue_cert("127.0.0.1", "builder.invalid")
    site.private_key_and_cert_chain_pem.write_to_path(place / "site.pem")
    authority.cert_pem.write_to_path(place / "ca.pem")
    (place / "nginx.conf").write_text(CONFIG.format(server=server.url, **ports))
    command = [tool("nginx"), "-p", place, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as process:
        try:
            until((place / "nginx.pid").exists)
            url = f"http://127.0.0.1:{ports['plain']}"
            yield types.SimpleNamespace(place=place, url=url, **ports)
        finally:
            process.terminate()


@pytest.fixture
def seen(nginx, monkeypatch):
    """The lines of nginx's log since the test began, each in its fields."""
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False), monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("STOKER_TOKEN", TOKEN)
    monkeypatch.setenv("STOKER_CA_FILE", str(nginx.place / "ca.pem"))
    monkeypatch.setattr(http, "_not_before", {})
    (log := nginx.place / "access.log").write_text("")

    def lines():
        # nginx writes a line just after it has answered.
        time.sleep(0.1)
        return [line.split("|") for line in log.read_text().splitlines()]

    return lines


def client(url):
    return http.Client(dataclasses.replace(_settings.read(), server=url))


@pytest.mark.parametrize("path", ["moved", "upgrade"])
def test_a_build_through_a_redirect(nginx, seen, monkeypatch, path):
    monkeypatch.setenv("STOKER_SERVER", f"{nginx.url}/{path}")
    factor = 80.5 + len(path)
    with only_native_calls():
        torch.testing.assert_close(native(lambda x: x * factor)(X), X * factor)
    for request, token, agent, kind, _ in seen():
        assert token == f"Bearer {TOKEN}" and agent.startswith("stoker/")
        assert kind == ("application/octet-stream" if "POST" in request else "-")
    assert any("POST /v1/builds" in line[0] for line in seen())


@pytest.mark.parametrize("path", ["host", "port"])
def test_the_token_follows_no_redirect_elsewhere(nginx, seen, path):
    assert client(f"{nginx.url}/{path}").health().workers
    assert [line[1] for line in seen()] == [f"Bearer {TOKEN}", "-"]


def test_tls_is_never_given_up(nginx, seen):
    with pytest.raises(stoker.StokerError, match="has no TLS"):
        client(f"https://127.0.0.1:{nginx.secure}/downgrade").health()


@pytest.mark.parametrize(
    ("path", "cure"), [("loop", "final address"), ("small", "client_max_body_size 16m")]
)
def test_what_will_never_work_is_not_tried_again(nginx, seen, monkeypatch, path, cure):
    monkeypatch.setenv("STOKER_SERVER", f"{nginx.url}/{path}")
    torch.compile(lambda x: x * 83.5, backend="stoker")(X)
    assert not stoker.wait(60) and cure in stoker.stats().graphs[0].reason
    requests = len(seen())
    assert not stoker.wait(60) and len(seen()) == requests


def test_retry_after_is_kept(nginx, seen):
    began = time.monotonic()
    for path in ("busy", "busy", "closed", "closed"):
        with pytest.raises(stoker.StokerError, match="503"):
            client(f"{nginx.url}/{path}").health()
    assert time.monotonic() > began + 2 and len(seen()) == 3


@pytest.mark.parametrize(
    ("exempt", "proxied"),
    [
        ("", 1),
        ("a.invalid,10.0.0.0/8", 1),
        ("a.invalid, 127.0.0.1", 0),
        ("127.0.0.0/8", 0),
        ("*", 0),
    ],
)
def test_http_proxy_and_no_proxy(nginx, seen, server, monkeypatch, exempt, proxied):
    monkeypatch.setenv("HTTP_PROXY", f"me:p%40ss@127.0.0.1:{nginx.plain}")
    monkeypatch.setenv("NO_PROXY", exempt)
    assert client(server.url).health().workers
    assert [line[4] for line in seen()] == ["Basic bWU6cEBzcw=="] * proxied


def test_https_proxy_is_a_tunnel(nginx, seen, monkeypatch):
    """nginx has no CONNECT, so this proxy is the test's own."""
    heads = []

    def carry(source, sink):
        while data := source.recv(65536):
            sink.sendall(data)

    def tunnel():
        with (
            proxy.accept()[0] as near,
            socket.create_connection(("127.0.0.1", nginx.secure)) as far,
        ):
            with near.makefile("rb", buffering=0) as stream:
                heads.extend(iter(stream.readline, b"\r\n"))
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            (back := threading.Thread(target=carry, args=(far, near))).start()
            carry(near, far)
            far.shutdown(socket.SHUT_RD), back.join()

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:secret@127.0.0.1:{proxy.getsockname()[1]}")
        (thread := threading.Thread(target=tunnel)).start()
        assert client("https://builder.invalid").health().workers
        thread.join()
    assert heads[0].startswith(b"CONNECT builder.invalid:443")
    assert TOKEN.encode() not in b"".join(heads) and seen()[0][1] == f"Bearer {TOKEN}"
    with pytest.raises(stoker.StokerError, match=r"HTTPS_PROXY, or add builder\.invalid") as error:
        client("https://builder.invalid").health()
    assert "secret" not in str(error.value)


def test_the_embedded_server_is_never_behind_a_proxy(nginx, seen, embedded, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", nginx.url)
    assert http.Client(_settings.read()).health().workers and not seen()


def test_an_authority_without_key_usage(tmp_path, monkeypatch):
    def openssl(*words):
        subprocess.run(["openssl", *words], cwd=tmp_path, check=True, capture_output=True)

    new = ("req", "-x509", "-newkey", "ed25519", "-nodes", "-days", "2")
    openssl(*new, "-subj", "/CN=ca", "-keyout", "ca.key", "-out", "ca.pem")
    signed = ("-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1")
    leaf = ("-addext", "basicConstraints=CA:FALSE", "-keyout", "site.key", "-out", "site.pem")
    openssl(*new, "-subj", "/CN=site", *signed, *leaf)
    monkeypatch.setenv("STOKER_CA_FILE", authority := str(tmp_path / "ca.pem"))
    if sys.version_info < (3, 13):
        transport._tls(authority).verify_flags |= ssl.VERIFY_X509_STRICT
    files = ("--tls-cert", tmp_path / "site.pem", "--tls-key", tmp_path / "site.key")
    with (
        Server(tmp_path / "server", *files, verify=False) as secure,
        pytest.raises(stoker.StokerError, match=r"key usage.*keyUsage=critical,keyCertSign"),
    ):
        client(secure.url).health()


def test_a_warm_process_imports_no_http_library():
    script = """
        import stoker, sys
        stoker.compile(lambda x: x * 84.5, options={"policy": "sync"})(torch.ones(2))
        print(json.dumps([stoker.stats().native_calls, "urllib3" in sys.modules]))
    """
    assert [run_script(script) for _ in range(2)] == [[1, True], [1, False]]
