import json
import os
import subprocess
import sys

import jsonschema_rs
import pytest
from msgspec.structs import replace
from support import (
    Server,
    build,
    compiler_script,
    graph_of,
    metrics,
    post,
    request_for,
    run_script,
    scaling,
)

import stoker
from stoker import _settings
from stoker._graph import codec
from stoker._graph.model import Node, Ref, Tensor
from stoker._protocol import key, messages
from stoker._store import Store
from stoker._supply.http import Client

GOOD = request_for(graph_of())


def with_parts(**changes):
    return replace(GOOD, parts=replace(GOOD.parts, **changes))


def test_a_build_is_then_found_by_its_key(server):
    variant = build(server.http, GOOD)["variant"]
    assert server.http.get(f"/v1/keys/{GOOD.parts.key}").json() == {"variants": [variant]}
    for name in {**variant["blobs"], **variant["notes"]}.values():
        assert key.digest(server.http.get(f"/v1/blobs/{name}").content) == name
    assert post(server.http, GOOD).json()["stored"]


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        (b"", 400, "malformed"),
        (b"\x80\x04not zstd", 400, "zstd"),
        (messages.compress(b"\x91" * 100_000), 400, "malformed"),
        (bytes(messages.MAX_BODY + 1), 413, "larger than"),
        (messages.compress(bytes(2 * codec.MAX_BYTES), 1), 413, "decompressed"),
        (request_for(graph_of(Node("aten.from_file.default", ("x",)))), 400, "from_file"),
        (request_for(b"\x81\xa1a" * 100_000), 400, "the graph is"),
        (request_for(replace(graph_of(), inputs=(Tensor("bool", (-1,), (1,)),))), 400, "negative"),
        (replace(GOOD, hints=(3,)), 400, "hints"),
        (replace(GOOD, platform="native -o x"), 422, "cannot build for"),
        (with_parts(graph="0" * 64), 400, "does not belong"),
        (with_parts(target="os"), 400, "unknown target"),
        (with_parts(options={"cpp.cxx": "sh"}), 400, "unknown option"),
        (with_parts(torch="1.0"), 422, "torch is 1.0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_4xx_with_its_cause(server, request_, status, cause):
    response = post(server.http, request_)
    assert (response.status_code, cause in response.json()["error"]) == (status, True)


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/v1/blobs/" + "0" * 64, 404),
        ("/v1/builds/" + "0" * 64, 404),
        ("/v1/builds/" + "0" * 64 + "?wait=soon", 400),
        ("/v1/blobs/server.log", 400),
        ("/v1/keys/%2e%2e", 400),
    ],
)
def test_unknown_and_malformed_names(server, path, status):
    assert server.http.get(path).status_code == status


def test_a_graph_that_makes_no_sense_fails_its_job_with_the_reason(server):
    status = build(server.http, request_for(graph_of(Node("aten.mm.default", (Ref(0), Ref(0))))))
    assert (status["state"], "2D" in status["reason"]) == ("failed", True)


@pytest.mark.slow
def test_a_crash_or_a_hang_fails_that_job_alone(server, tmp_path):
    build(server.http, GOOD)
    compiler = compiler_script(
        tmp_path,
        "grep -qs 'tan(' graph.cpp && kill -SEGV $$",
        "grep -qs 'erf(' graph.cpp && kill -SEGV $PPID",
        "grep -qs 'cos(' graph.cpp && exec sleep 600",
    )
    with Server(tmp_path / "server", "--timeout", "8", "--jobs", "4", CXX=compiler) as own:
        ops = ("cos", "tan", "erf", "sin")
        requests = [request_for(graph_of(Node(f"aten.{op}.default", (Ref(0),)))) for op in ops]
        post(own.http, requests[0])
        good, killed, crashed, hung = (build(own.http, request) for request in reversed(requests))
    assert good["state"] == "done"
    assert "crashed (SIGSEGV)" in killed["reason"]
    assert "compiler failed" in crashed["reason"]
    assert "timed out after 8 s" in hung["reason"]


def test_the_server_the_store_and_the_package_import_without_torch():
    source = f"""
        import subprocess
        code = "import sys; sys.modules['torch'] = None; " + (
            "import stoker, stoker._store, stoker._server.embedded, stoker._cli.commands")
        print(subprocess.run([{sys.executable!r}, "-c", code]).returncode)
    """
    assert run_script(source) == 0


def test_schemathesis_finds_no_fault(server, tmp_path):
    build(server.http, GOOD)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += ["--checks", f"{checks},response_schema_conformance", "--seed", "0", "-n", "40"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Tested: 11" in done.stdout, done.stdout + done.stderr


def test_real_answers_keep_to_the_description(server):
    described = server.http.get("/openapi.json").json()
    answers = {
        "BuildStatus": build(server.http, GOOD),
        "Lookup": server.http.get(f"/v1/keys/{GOOD.parts.key}").json(),
    }
    for name, answer in answers.items():
        jsonschema_rs.validate(described | {"$ref": f"#/components/schemas/{name}"}, answer)


def test_metrics_count_what_happened_under_labels_that_no_client_chooses(server):
    before = metrics(server.http.get("/metrics").text)
    request = scaling(8.25)
    server.http.get(f"/v1/keys/{request.parts.key}")
    post(server.http, request), post(server.http, request)
    status = post(server.http, request).json()
    seconds = server.http.get(f"/v1/builds/{status['id']}?wait=30").json()["variant"]["seconds"]
    server.http.get(f"/v1/keys/{request.parts.key}")
    build(server.http, request_for(graph_of(Node("aten.bmm.default", (Ref(0), Ref(0))))))
    post(server.http, replace(request, platform="mine"))
    after = metrics(server.http.get("/metrics").text)
    assert after.keys() == before.keys()
    expected = {
        **{f"stoker_{name}_total": 1 for name in ("hits", "misses")},
        "stoker_merged_total": 2,
        "stoker_builds_total inductor": 1,
        "stoker_failures_total compiler": 1,
        "stoker_build_seconds_count": 1,
        "stoker_build_seconds_sum": seconds,
        "stoker_saved_seconds_total": seconds,
    }
    assert {name: after[name] - before[name] for name in expected} == pytest.approx(expected)
    lines = [json.loads(line) for line in (server.home / "server.log").read_text().splitlines()]
    events = [line["event"] for line in lines if line.get("key") == request.parts.key]
    assert events == ["build started", "build done"]


@pytest.mark.parametrize("size", [0, 5, 9 << 20])
def test_a_blob_of_any_size_arrives_whole_or_not_at_all(server, size):
    client, data = Client(_settings.read()), os.urandom(size)
    name = Store(server.home, 10**12).put(data)
    assert client.blob(name) == data
    next(server.home.glob(f"store/blobs/*/{name}")).write_bytes(b"?" + data)
    with pytest.raises(stoker.StokerError, match=r"corrupt, truncated or gone|IncompleteRead"):
        client.blob(name)
    assert server.http.get(f"/v1/blobs/{name}").status_code == 404
