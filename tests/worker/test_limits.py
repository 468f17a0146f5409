"""What a job may take and see, and what becomes of one that is unlucky."""

import sys
import time

import pytest
import torch
from support import Server, build, compiler_script, log_of, metrics, post, scaling, until

import stoker
from stoker._supply import http

KEPT = ("COMPILER_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBDEVICE_PATH", "SSL_CERT_DIR")


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    """Its compiler does what the file `then` says, when it is given a graph. The folder is
    readable because it is in COMPILER_PATH."""
    place = tmp_path_factory.mktemp("limited")
    compiler = compiler_script(place, f"[ -e graph.cpp ] && . {place}/then")
    limits = ("--jobs", "1", "--max-queue", "1", "--max-memory", "2GB", "--max-output", "50MB")
    env = {
        "AWS_SECRET_ACCESS_KEY": "hidden",
        **dict.fromkeys(KEPT, str(place)),
    }
    with Server(place, *limits, CXX=compiler, **env) as own:
        own.then = (place / "then").write_text
        yield own


def test_a_job_has_a_scratch_folder_and_none_of_the_secrets(limited):
    limited.then("{ pwd; env; cat /proc/$PPID/environ; } >> log")
    seen = log_of(limited, build(limited.http, scaling(51))["variant"])
    scratch, *environment = seen.splitlines()
    assert f"TMPDIR={scratch}" in environment and not limited.home.joinpath(scratch).exists()
    assert {f"{name}={limited.home}" for name in KEPT} <= set(environment)
    assert "hidden" not in seen and "STOKER_" not in seen


@pytest.mark.parametrize(
    ("factor", "action", "cause", "reason"),
    [
        (
            52,
            f'{sys.executable} -c \'x = b"1" * 2**31; __import__("signal").pause()\'',
            "memory",
            "2,000 MB",
        ),
        (53, "head -c 60000000 /dev/zero > large; sleep 600", "output", "50 MB"),
        (54, "head -c 60000000 /dev/zero > large", "output", "50 MB"),
    ],
)
def test_a_job_past_a_limit_fails_and_is_remembered(limited, factor, action, cause, reason):
    limited.then(action)
    before = metrics(limited.http.get("/metrics").text)[f"stoker_failures_total {cause}"]
    status = build(limited.http, scaling(factor))
    assert (status["state"], reason in status["reason"]) == ("failed", True)
    assert post(limited.http, scaling(factor)).json() == status
    assert (
        metrics(limited.http.get("/metrics").text)[f"stoker_failures_total {cause}"] == before + 1
    )


def test_a_killed_job_is_tried_again(limited):
    limited.then(f"grep -q 'build retried' {limited.home}/server.log || kill -KILL $PPID")
    assert build(limited.http, scaling(55))["state"] == "done"
    assert '"build retried"' in (limited.home / "server.log").read_text()


def test_a_full_queue_says_when_to_come_back_and_the_client_keeps_to_it(limited, monkeypatch):
    monkeypatch.setenv("STOKER_SERVER", limited.url)
    limited.then(f"until [ -e {limited.home}/go ]; do sleep 0.1; done")
    *accepted, refused = (post(limited.http, scaling(factor)) for factor in (56, 57, 58))
    assert [response.status_code for response in (*accepted, refused)] == [202, 202, 429]
    posts, request = [], http.Client._request

    def noted(client, method, *args, **kwargs):
        posts.extend([time.monotonic()] * (method == "POST"))
        return request(client, method, *args, **kwargs)

    monkeypatch.setattr(http.Client, "_request", noted)
    compiled = torch.compile(lambda x: x * 59, backend="stoker")
    compiled(torch.ones(3))
    until(lambda: metrics(limited.http.get("/metrics").text)["stoker_queue_full_total"] == 2)
    (limited.home / "go").touch()
    until(lambda: stoker.wait(1))
    torch.testing.assert_close(compiled(torch.ones(3)), torch.full((3,), 59.0))
    assert stoker.stats().native_calls == 1
    assert posts[1] - posts[0] >= int(refused.headers["Retry-After"])
