"""Two servers and a worker, on a real Valkey and a real S3 store."""

import asyncio
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import torch
from msgspec.structs import replace
from support import (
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
from deploy.local import Cluster
from stoker._store import bucket, open_store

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
    assert cli("store", "export", tmp_path / "all.tar", *place).stdout == "exported 2 variants\n"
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
