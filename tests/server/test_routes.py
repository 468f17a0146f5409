import sys

import pytest
from msgspec.structs import replace
from support import Server, graph_of, request_for, run_script

from stoker._graph import codec, key, protocol
from stoker._graph.model import Node, Ref, Tensor

GOOD = request_for(graph_of())


def post(server, request):
    body = request if isinstance(request, bytes) else protocol.encode_request(request)
    return server.http.post("/v1/builds", content=body)


def build(server, request):
    status = post(server, request).json()
    while status["state"] in ("queued", "running"):
        status = server.http.get(f"/v1/builds/{status['id']}?wait=20").json()
    return status


def with_parts(**changes):
    return replace(GOOD, parts=replace(GOOD.parts, **changes))


def test_a_build_is_then_found_by_its_key(server):
    variant = build(server, GOOD)["variant"]
    assert server.http.get(f"/v1/keys/{GOOD.parts.key}").json() == {"variants": [variant]}
    for name in {**variant["blobs"], **variant["notes"]}.values():
        assert key.digest(server.http.get(f"/v1/blobs/{name}").content) == name
    assert post(server, GOOD).json()["stored"]


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        (b"", 400, "malformed"),
        (b"\x80\x04not zstd", 400, "zstd"),
        (protocol.compress(b"\x91" * 100_000), 400, "malformed"),
        (bytes(protocol.MAX_BODY + 1), 413, "larger than"),
        (protocol.compress(bytes(2 * codec.MAX_BYTES), 1), 413, "decompressed"),
        (request_for(graph_of(Node("aten.from_file.default", ("x",)))), 400, "from_file"),
        (request_for(b"\x81\xa1a" * 100_000), 400, "nested"),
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
    response = post(server, request_)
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
    status = build(server, request_for(graph_of(Node("aten.mm.default", (Ref(0), Ref(0))))))
    assert (status["state"], "2D" in status["reason"]) == ("failed", True)


def test_a_crash_or_a_hang_fails_that_job_alone(server, tmp_path):
    build(server, GOOD)
    compiler = tmp_path / "cxx"
    compiler.write_text(
        "#!/bin/sh\n"
        "grep -qs 'tan(' graph.cpp && kill -SEGV $$\n"
        "grep -qs 'erf(' graph.cpp && kill -SEGV $PPID\n"
        "grep -qs 'cos(' graph.cpp && exec sleep 600\n"
        'exec g++ "$@"\n'
    )
    compiler.chmod(0o755)
    with Server(tmp_path / "server", "--timeout", "8", "--jobs", "4", CXX=str(compiler)) as own:
        ops = ("cos", "tan", "erf", "sin")
        requests = [request_for(graph_of(Node(f"aten.{op}.default", (Ref(0),)))) for op in ops]
        post(own, requests[0])
        good, killed, crashed, hung = (build(own, request) for request in reversed(requests))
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
