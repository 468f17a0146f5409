"""Whatever fails, the call gives eager's answer, one warning names the cause, and it is counted."""

import errno
import os
import signal
import socket

import pytest
import torch
from support import (
    Server,
    cli,
    compiler_script,
    forget,
    free_port,
    native,
    only_native_calls,
    resolvers,
    run_script,
    until,
)

import stoker
from stoker._protocol import messages, platform
from stoker._supply import http

X = torch.linspace(-1, 1, 20)


def gain(factor):
    return lambda x: x * factor


def assert_stays_eager(function, cause, warnings_given):
    compiled = torch.compile(function, backend="stoker")
    torch.testing.assert_close(compiled(X), function(X))
    assert not stoker.wait(200)
    torch.testing.assert_close(compiled(X), function(X))
    stats = stoker.stats()
    assert (stats.failures, stats.eager_calls, stats.graphs[0].state) == (1, 2, "eager")
    [warning] = warnings_given()
    assert cause in warning and cause in stats.graphs[0].reason
    return compiled


def test_a_missing_server_is_used_once_it_appears(monkeypatch, tmp_path, warnings_given):
    port = free_port()
    monkeypatch.setenv("STOKER_SERVER", f"localhost:{port}")
    compiled = assert_stays_eager(gain(11), "cannot be reached", warnings_given)
    with Server(tmp_path / "server", port=port):
        until(lambda: stoker.stats().graphs[0].state == "native")
    with only_native_calls():
        torch.testing.assert_close(compiled(X), X * 11)
    assert len(warnings_given()) == 1


@pytest.mark.slow
def test_a_server_killed_during_a_build(monkeypatch, tmp_path):
    port = free_port()
    monkeypatch.setenv("STOKER_SERVER", f"localhost:{port}")
    compiled = torch.compile(gain(12), backend="stoker")
    with Server(tmp_path / "server", port=port) as first:
        compiled(X)
        until(lambda: first.health()["running"])
        first.process.send_signal(signal.SIGKILL)
        assert not stoker.wait(60)
    torch.testing.assert_close(compiled(X), X * 12)
    with Server(tmp_path / "server", port=port):
        assert stoker.wait(200)
    with only_native_calls():
        torch.testing.assert_close(compiled(X), X * 12)


def test_a_server_that_never_answers(monkeypatch, warnings_given):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("STOKER_SERVER", f"127.0.0.1:{silent.getsockname()[1]}")
        source = """
            torch.compile(torch.sin, backend="stoker")(torch.ones(2))
            import stoker
            print(json.dumps([stoker.wait(0.1), stoker.stats().graphs[0].state]))
        """
        # The script ends, though its request is still waiting.
        assert run_script(source) == [False, "pending"]
        monkeypatch.setattr(http, "TIMEOUT", 0.2)
        assert_stays_eager(gain(13), "timed out", warnings_given)


def test_an_address_that_is_not_stoker(monkeypatch, server, warnings_given):
    monkeypatch.setenv("STOKER_SERVER", f"{server.url}/elsewhere")
    assert_stays_eager(gain(14), "does not answer as a stoker server", warnings_given)


def test_no_compiler_on_the_server(monkeypatch, tmp_path, warnings_given):
    with Server(tmp_path / "server", CXX="no-such-compiler") as bare:
        monkeypatch.setenv("STOKER_SERVER", bare.url)
        assert_stays_eager(gain(15), "no C++ compiler", warnings_given)


def test_strict_raises_at_the_next_call_and_in_wait(monkeypatch):
    monkeypatch.setenv("STOKER_SERVER", f"localhost:{free_port()}")
    compiled = torch.compile(gain(16), backend="stoker", options={"strict": True})
    compiled(X)
    with pytest.raises(stoker.StokerError, match="cannot be reached"):
        stoker.wait()
    with pytest.raises(stoker.StokerError, match="cannot be reached"):
        compiled(X)


def test_sync_gives_up_on_a_missing_server(monkeypatch):
    monkeypatch.setenv("STOKER_SERVER", f"localhost:{free_port()}")
    torch.testing.assert_close(native(gain(17), {"strict": False})(X), X * 17)
    assert stoker.stats().eager_calls == 1


@pytest.mark.parametrize("where", ["client", "server"])
@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:-1] + b"\xff"])
def test_a_damaged_artifact_is_never_loaded(
    server, home, tmp_path, monkeypatch, caplog, where, damage
):
    native(gain(18))(X)
    [variant] = server.http.get(f"/v1/keys/{stoker.stats().graphs[0].key}").json()["variants"]
    name = variant["blobs"]["library"]
    path = (home if where == "client" else server.home) / "store/blobs" / name[:2] / name
    path.write_bytes(damage(path.read_bytes()))
    forget()
    if where == "server":
        monkeypatch.setenv("STOKER_HOME", str(tmp_path / "elsewhere"))
    with only_native_calls():
        torch.testing.assert_close(native(gain(18))(X), X * 18)
    assert stoker.stats().failures == 1
    assert caplog.text.count("corrupt") == 1


def test_a_home_that_cannot_be_written(home, warnings_given):
    # A file in the folder's place stops root too, which permissions would not.
    home.touch()
    with only_native_calls():
        torch.testing.assert_close(native(gain(19))(X), X * 19)
    [warning] = warnings_given()
    assert "cannot be saved" in warning and stoker.stats().failures == 1


def test_a_full_disk(monkeypatch, home, warnings_given):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", full)
    with only_native_calls():
        torch.testing.assert_close(native(gain(20))(X), X * 20)
    assert "No space left" in warnings_given()[0]
    assert not list(home.glob("store/*/*/*"))


def test_an_artifact_for_a_newer_c_library(monkeypatch, warnings_given):
    assert platform.runtime_provides("GLIBC_2.17") and not platform.runtime_provides("GLIBC_9.9")
    monkeypatch.setattr(platform, "runtime_provides", lambda _: False)
    assert_stays_eager(gain(21), "needs CXXABI", warnings_given)


@pytest.mark.slow
def test_a_size_that_cannot_be_built_holds_up_no_other(monkeypatch, tmp_path):
    """A build that is killed may go better next time, so it is asked for again and again."""
    flag = tmp_path / "kill"
    killer = compiler_script(
        tmp_path, f'case "$*" in *graph.cpp*) [ -e {flag} ] && kill -9 0;; esac'
    )
    with Server(tmp_path / "server", CXX=killer) as server:
        monkeypatch.setenv("STOKER_SERVER", server.url)
        compiled = torch.compile(gain(22), backend="stoker", dynamic=True)
        flag.touch()
        compiled(X)
        assert not stoker.wait(200)
        flag.unlink()
        compiled(X[:7])
        until(lambda: resolvers()[-1].variants.table.loaded)
        assert stoker.wait(200)
    with only_native_calls():
        torch.testing.assert_close(compiled(X), X * 22)


def test_refused_sizes_do_not_keep_others_from_the_store(monkeypatch):
    compiled = native(gain(23), {"target": "xla"}, dynamic=True)
    compiled(X)
    forget()
    monkeypatch.setattr(messages, "MAX_BODY", 1)
    compiled = native(gain(23), {"target": "xla", "strict": False}, dynamic=True)
    for size in range(2, 20):
        compiled(torch.ones(size))
    assert (stoker.stats().eager_calls, stoker.stats().failures) == (18, 1)
    with only_native_calls():
        torch.testing.assert_close(compiled(X), X * 23)


@pytest.mark.slow
def test_a_refusal_for_another_platform_leaves_this_host_native(monkeypatch, tmp_path):
    foreign = next(name for name in platform.PLATFORMS if not platform.same_architecture(name))
    monkeypatch.setenv("STOKER_PLATFORM", foreign)
    compiled = native(gain(24))
    with only_native_calls():
        compiled(X)
        assert stoker.wait(200)
        torch.testing.assert_close(compiled(X), X * 24)
    [graph] = stoker.stats().graphs
    assert (graph.state, stoker.stats().failures) == ("native", 1) and foreign in graph.reason
    script = tmp_path / "warm.py"
    script.write_text("import stoker, torch\nstoker.compile(lambda x: x * 24)(torch.ones(20))\n")
    assert cli("run", script).returncode == 1
