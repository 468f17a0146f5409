"""What the sandbox adds to a build: two warm servers take the same graphs in turn."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import httpx

from benchmarks.harness import spread, table
from stoker._graph import codec
from stoker._graph.model import Block, Graph, Node, Ref, Tensor
from stoker._protocol import key, messages, platform

ROUNDS = 7
SERVERS = {"in the sandbox": (), "without": ("--no-sandbox",)}


@contextlib.contextmanager
def server(*flags: str) -> Iterator[httpx.Client]:
    command = [sys.executable, "-m", "stoker", "serve", "--port", "0", *flags]
    with tempfile.TemporaryDirectory() as home:
        env, quiet = {**os.environ, "STOKER_HOME": home}, subprocess.DEVNULL
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=quiet) as process:
            try:
                url = process.stdout.readline().split()[-1].decode()
                with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                    assert http.get("/healthz").json()["sandboxed"] == (not flags)
                    yield http
            finally:
                process.terminate()


def request(layers: int, factor: int) -> bytes:
    """Each factor makes a graph that no server has built."""
    nodes = [Node("aten.mul.Tensor", (Ref(0), factor))]
    for _ in range(layers):
        nodes.append(Node("aten.mm.default", (Ref(1 + len(nodes)), Ref(1))))
        nodes.append(Node("aten._softmax.default", (Ref(1 + len(nodes)), 1, False)))
    inputs = tuple(Tensor("float32", (rows, 256), (256, 1)) for rows in (32, 256))
    body = Block(2, tuple(nodes), (Ref(1 + len(nodes)),))
    data = codec.pack(Graph(codec.VERSION, "float32", (), inputs, body, (None,)))
    parts, level = key.local_parts(data, "inductor", {}), platform.host_platforms()[0]
    return messages.encode_request(messages.BuildRequest(parts, data, (), level))


def seconds(http: httpx.Client, body: bytes) -> float:
    began = time.perf_counter()
    status = http.post("/v1/builds", content=body).json()
    while status["state"] in ("queued", "running"):
        status = http.get(f"/v1/builds/{status['id']}?wait=20").json()
    assert status["state"] == "done" and not status["stored"], status
    return time.perf_counter() - began


def main() -> None:
    rows = []
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(server(*flags)) for name, flags in SERVERS.items()}
        for label, layers in (("one operator", 0), ("4 products with softmax", 4)):
            runs = []
            for factor in range(2, ROUNDS + 3):
                order = sorted(servers, reverse=factor % 2 == 0)
                runs.append({n: seconds(servers[n], request(layers, factor)) for n in order})
            # The first round waits for the warm parent, and for what is made once on a machine.
            del runs[0]
            ratio = statistics.median(run["in the sandbox"] / run["without"] for run in runs)
            times = {name: spread(runs, name) for name in SERVERS}
            rows.append({"graph": label, **times, "ratio": f"{ratio:.2f}x"})
    table("Seconds from posting a build until it is done", rows, "sandbox")


if __name__ == "__main__":
    main()
