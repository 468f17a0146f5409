"""Two servers and a worker, on a real Valkey and a real S3 store."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import redis
import torch
from msgspec.structs import replace
from support import (
    Server,
    build,
    cli,
    compiler_script,
    forget,
    metrics,
    native,
    only_native_calls,
    post,
    scaling,
    stored_variant,
    until,
)

import stoker
from benchmarks.chaos import stampede
from deploy.local import Cluster, free_ports, tool
from stoker import _settings
from stoker._protocol.key import digest
from stoker._store import bucket, open_store
from stoker._supply import http
from stoker._worker.broker import Broker
from stoker._worker.record import Job

X = torch.linspace(-1, 1, 12)


@pytest.fixture(scope="module")
def cluster(programs, tmp_path_factory):
    """Builds stall while the file `hold` exists."""
    programs("valkey-server", "weed")
    place = tmp_path_factory.mktemp("cluster")
    compiler = compiler_script(place, f"while [ -e {place}/hold ]; do sleep 0.1; done")
    with Cluster(place) as own:
        own.worker("worker", "--platform", "x86-64-v3,x86-64-v4,x86-64", CXX=compiler)
        own.urls, headers = (
            [own.server(name) for name in "ab"],
            {"Authorization": f"Bearer {own.token}"},
        )
        own.a, own.b = (
            httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False)
            for url in own.urls
        )
        with own.a, own.b:
            yield own
    for log in place.glob("*.log"):
        secrets = (own.token, own._password, own.aws["AWS_SECRET_ACCESS_KEY"])
        assert not any(secret in log.read_text() for secret in secrets), log


@pytest.fixture
def joined(cluster, monkeypatch):
    for name, value in (cluster.client_settings(cluster.urls[0]) | cluster.aws).items():
        monkeypatch.setenv(name, value)


def running(cluster, request):
    (cluster.folder / "hold").touch()
    assert post(cluster.a, request).status_code == 202
    until(lambda: cluster.b.get(f"/v1/builds/{request.job}").json()["state"] == "running")


def assert_ends_unasked(cluster, *requests):
    (cluster.folder / "hold").unlink()
    for request in requests:
        until(lambda r=request: cluster.b.get(f"/v1/keys/{r.parts.key}").json()["variants"])


def test_a_build_through_one_server_is_a_hit_on_the_other(cluster, joined, monkeypatch, tmp_path):
    for url, hits in zip(cluster.urls, (0, 1)):
        forget()
        monkeypatch.setenv("STOKER_SERVER", url)
        monkeypatch.setenv("STOKER_HOME", str(tmp_path / str(hits)))
        with only_native_calls():
            torch.testing.assert_close(native(lambda x: x.sin() * 61)(X), X.sin() * 61)
        assert stoker.stats().remote_hits == hits
    cluster.b.get("/metrics")
    seen = metrics(cluster.a.get("/metrics").text)
    assert (
        seen["stoker_hits_total"] >= 1 and seen["stoker_workers"] == seen["stoker_broker_up"] == 1
    )


def test_200_clients_through_two_servers_cause_one_build(cluster):
    found = asyncio.run(stampede(cluster.urls, cluster.token))
    assert found == {"clients": "200", "artifacts": "1", "builds": "1"}


def test_what_no_worker_can_build_is_refused_at_once(cluster):
    request = scaling(62)
    for changed, cause in (
        (replace(request, platform="x86-64-v2"), "only for x86-64-v3"),
        (replace(request, platform="armv8-a"), "cannot build for 'armv8-a'"),
        (replace(request, parts=replace(request.parts, torch="1.0")), "torch is 1.0"),
    ):
        response = post(cluster.a, changed)
        assert (response.status_code, cause in response.json()["error"]) == (422, True)


@pytest.mark.slow
def test_a_worker_builds_for_a_lower_level(cluster, joined, monkeypatch):
    monkeypatch.setenv("STOKER_PLATFORM", "x86-64")
    native(lambda x: x * 63)(X)
    assert stoker.wait(200)
    variants = cluster.b.get(f"/v1/keys/{stoker.stats().graphs[0].key}").json()["variants"]
    assert "x86-64" in {variant["platform"] for variant in variants} and len(variants) == 2


@pytest.mark.slow
def test_no_job_is_lost_with_a_server_or_the_broker(cluster):
    requests = [scaling(factor) for factor in (64, 65, 66)]
    stored = build(cluster.a, scaling(67))["variant"]
    running(cluster, requests[0])
    assert {post(cluster.a, request).status_code for request in requests} == {202}
    cluster.kill("a"), cluster.kill("valkey")
    assert post(cluster.b, scaling(68)).status_code == 503
    assert cluster.b.get("/healthz").json()["broker"] is False
    assert cluster.b.get(f"/v1/keys/{scaling(67).parts.key}").json()["variants"] == [stored]
    cluster.restart("valkey"), cluster.restart("a")
    assert_ends_unasked(cluster, *requests)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_no_job_is_lost_with_its_worker(cluster, how):
    running(cluster, request := scaling(70 + how))
    cluster.kill("worker", how), cluster.restart("worker")
    assert_ends_unasked(cluster, request)


@pytest.mark.slow
def test_no_job_is_lost_while_the_store_is_down(cluster):
    running(cluster, request := scaling(60))
    cluster.kill("seaweedfs", signal.SIGTERM)
    (cluster.folder / "hold").unlink()
    until(lambda: "store awaited" in (cluster.folder / "worker.log").read_text())
    cluster.restart("seaweedfs")
    until(lambda: cluster.b.get(f"/v1/keys/{request.parts.key}").json().get("variants"))


def test_the_store_commands_work_on_s3(cluster, joined, tmp_path, monkeypatch):
    place = ("--store", "s3://stoker/other")
    store = open_store(place[1], 25_000)
    first, second = (stored_variant(store, bytes([n]) * 10_000) for n in range(2))
    # S3 keeps whole seconds.
    time.sleep(1.1)
    monkeypatch.setattr(bucket, "REFRESH_SECONDS", 0)
    store.get(store.variants(first.parts.key)[0].blobs["library"])
    stored_variant(store, b"x" * 10_000)
    assert (store.variants(first.parts.key), store.variants(second.parts.key)) == ([first], [])
    monkeypatch.delenv("STOKER_PUBLIC_KEY")
    assert cli("store", "verify", *place).returncode == 0
    assert (
        cli("store", "export", tmp_path / "all.tar", *place).stdout
        == "exported 2 variants and 0 traces\n"
    )
    assert cli("store", "remove", first.parts.key[:8], *place).returncode == 0
    assert len(json.loads(cli("store", "list", "--json", *place).stdout)["variants"]) == 1
    assert cli("store", "import", tmp_path / "all.tar", *place).returncode == 0
    assert store.variants(first.parts.key) == [first]
    done = cli("store", "list", *place, AWS_SECRET_ACCESS_KEY="wrong")
    assert (done.returncode, "the store s3://stoker/other failed" in done.stderr) == (1, True)


@pytest.mark.slow
def test_the_newcomers_script(programs, monkeypatch):
    programs("valkey-server", "weed")
    command, root = [sys.executable, "-m", "deploy.local", "--port", "0"], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as script:
        try:
            while not (line := script.stdout.readline()).startswith("Ctrl-C"):
                assert line
                if line.startswith("export "):
                    monkeypatch.setenv(*line.split()[1].split("=", 1))
            with only_native_calls():
                torch.testing.assert_close(native(lambda x: x * 69)(X), X * 69)
        finally:
            script.terminate()
    assert script.returncode == 0


def test_submitting_registers_no_new_worker(cluster):
    # A database that no worker uses.
    broker = Broker(f"{cluster.broker}/1")
    for request in map(scaling, (50, 51)):
        broker.submit(Job(request.job, request.parts, request.platform, time.time()), b"body", 9)
    with broker.reached() as valkey:
        assert valkey.zrange("stoker:queue:__heartbeats__", 0, -1) == [b"servers"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--cluster-enabled", "yes"), "cluster mode"),
        (("--rename-command", "KEYS", ""), "refuses KEYS"),
        (("--user", "default", "on", "nopass", "~*", "+@all", "-keys"), "refuses KEYS"),
    ],
)
def test_a_broker_that_cannot_serve_is_refused_at_the_start(programs, tmp_path, flags, cause):
    programs("valkey-server")
    port, bus = map(str, free_ports(2))
    command = [tool("valkey-server"), "--port", port, "--cluster-port", bus, "--bind", "127.0.0.1"]
    with subprocess.Popen([*command, *flags], cwd=tmp_path, stdout=subprocess.PIPE) as valkey:
        try:
            assert any(b"Ready to accept" in line for line in valkey.stdout)
            done = cli(
                "serve", "--port", 0, "--store", tmp_path, "--broker", f"redis://127.0.0.1:{port}"
            )
        finally:
            valkey.kill()
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


@pytest.fixture
def gateway(cluster, joined, programs, tmp_path, monkeypatch):
    """nginx in front of the bucket, which refuses the methods that it is given."""
    programs("nginx")
    started = []

    def start(refused):
        [port] = free_ports(1)
        paths = "".join(
            f"{kind}_temp_path t;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        (tmp_path / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events {}"
            f"http {{ access_log off; {paths} server {{ listen 127.0.0.1:{port}; location / {{"
            f" if ($request_method ~ {refused}) {{ return 403; }} proxy_set_header Host $http_host;"
            f" proxy_pass {cluster.aws['AWS_ENDPOINT_URL']}; }} }} }}"
        )
        started.append(
            subprocess.Popen([tool("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
        )
        until((tmp_path / "nginx.pid").exists)
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{port}")

    yield start
    for process in started:
        process.terminate(), process.wait()


def test_the_cap_is_kept_without_bulk_deletes(gateway, monkeypatch):
    gateway("POST")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    store = open_store("s3://stoker/single", 25_000)
    for number in range(4):
        stored_variant(store, bytes([number]) * 10_000)
    assert 10_000 < store.size() <= 25_000
    monkeypatch.setenv("AWS_ALLOW_HTTP", "false")
    with pytest.raises(stoker.StokerError, match="AWS_ALLOW_HTTP"):
        open_store("s3://stoker/single", 25_000)


def test_a_delete_that_is_refused_is_reported(gateway, warnings_given):
    gateway("POST|DELETE")
    store = open_store("s3://stoker/kept", 25_000)
    for number in range(4):
        stored_variant(store, bytes([number]) * 10_000)
    [warning] = warnings_given()
    assert "over its cap" in warning and "s3:DeleteObject" in warning and store.size() > 40_000
    done = cli("store", "collect", "--max-size", "25kB", "--store", "s3://stoker/kept")
    assert (done.returncode, done.stdout, "s3:DeleteObject" in done.stderr) == (1, "", True)


@pytest.mark.slow
def test_a_silent_bucket_fails_before_the_client_gives_up(joined, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as pool:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        asked = pool.submit(open_store("s3://stoker/x", 10**9).variants, "0" * 64)
        assert isinstance(asked.exception(http.TIMEOUT), stoker.StokerError)


def test_a_trace_that_one_server_took_is_served_by_the_other(cluster, joined, tmp_path):
    name, traces = "c" * 64, [os.urandom(size) for size in (10, 6 << 20)]
    client, ids = http.Client(_settings.read()), [*map(digest, traces)]
    for data in traces:
        client.publish(name, data)
    assert cluster.b.get(f"/v1/traces/{name}").json() == {"traces": ids[::-1]}
    assert [cluster.b.get(f"/v1/traces/{name}/{id}").content for id in ids] == traces
    store = open_store(cluster.store, 10**9)
    store.files.write(min(file.path for file in store.files.walk("traces")), b"damaged")
    assert (client.trace(name, ids[0]), client.traces(name)) == (None, ids[1:])
    until(lambda: metrics(cluster.b.get("/metrics").text)["stoker_traces_published_total"] == 2)
    done = cli("store", "export", tmp_path / "all.tar", "--store", cluster.store, "--json")
    assert json.loads(done.stdout)["traces"] == 1


def test_a_large_blob_is_streamed_refreshed_and_never_whole_if_damaged(
    cluster, joined, monkeypatch
):
    store, client = open_store(cluster.store, 10**9), http.Client(_settings.read())
    name = store.put(data := os.urandom(11 << 20))
    assert client.blob(name) == data
    [before] = (file for file in store.walk() if file.name == name)
    monkeypatch.setattr(bucket, "REFRESH_SECONDS", 1)
    until(lambda: store.stream(name) and before not in store.walk())
    until(lambda: not store.files._refreshing)
    store.files.write(before.path, b"?" + data[:-1])
    with pytest.raises(httpx.RemoteProtocolError, match="without sending complete"):
        cluster.a.get(f"/v1/blobs/{name}")
    assert cluster.a.get(f"/v1/blobs/{name}").status_code == 404


@pytest.fixture
def slow_link(cluster, joined, monkeypatch):
    """The way to the bucket carries 500 kB a second on each connection."""

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(50_000):
                time.sleep(len(data) / 500_000)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept():
        with contextlib.suppress(OSError):
            while near := stack.enter_context(listener.accept()[0]):
                far = stack.enter_context(socket.create_connection(("127.0.0.1", cluster._s3_port)))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with contextlib.ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        yield


@pytest.mark.slow
def test_a_large_blob_crosses_a_slow_link_both_ways(slow_link, tmp_path, monkeypatch):
    """Each way takes longer than the bucket may be silent, and than a client waits for a byte."""
    name = open_store("s3://stoker/slow", 10**9).put(data := os.urandom(6_000_000))
    with Server(tmp_path / "server", "--store", "s3://stoker/slow") as own:
        monkeypatch.setenv("STOKER_SERVER", own.url)
        assert http.Client(_settings.read()).blob(name) == data


def test_an_idle_worker_writes_only_that_it_is_alive(cluster):
    with redis.Redis.from_url(cluster.broker, decode_responses=True) as valkey:
        until(lambda: not valkey.keys("stoker:queue:*.msgs"))
        with valkey.monitor() as monitor:
            looks, commands = 0, []
            while looks < 12:
                commands.append(monitor.next_command()["command"])
                looks += commands[-1] == "SMEMBERS stoker:running"
    reads = (
        "SMEMBERS",
        "LLEN",
        "HLEN",
        "GET",
        "HGETALL",
        "TTL",
        "MULTI",
        "EXEC",
        "CLIENT",
        "HELLO",
    )
    others = ("SET stoker:worker:", "SADD stoker:workers", "HINCRBYFLOAT stoker:totals", "(")
    assert [command for command in commands if not command.startswith(reads + others)] == []


@pytest.mark.slow
def test_a_message_that_a_dead_worker_took_but_never_began_comes_back(cluster):
    cluster.kill("worker", signal.SIGTERM)
    post(cluster.a, request := scaling(59)).raise_for_status()
    broker = Broker(cluster.broker)
    [job] = broker.jobs([request.job])
    assert next(broker.queues().consume(job.queue, 1, 0)).args[0] == job.id
    cluster.restart("worker")
    until(lambda: cluster.b.get(f"/v1/keys/{request.parts.key}").json()["variants"])
