"""What the costliest requests take of a real server's HTTP process: scripts/fuzz --cost"""

import contextlib
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx
import psutil
from msgspec import Raw
from msgspec.structs import replace

from stoker._graph import codec
from stoker._graph.expr import Apply, Sym
from stoker._graph.model import Block, Graph, Int, Node, Ref, Tensor
from stoker._protocol import key, messages, platform
from stoker._server.apart import SMALL

MOST_SECONDS, MOST_BYTES = 1, 200e6
VECTOR = Tensor("float32", (Sym(0),), (1,))
SINE = Node("aten.sin.default", (Ref(0),))


def body_of(graph: Graph, **changes: object) -> bytes:
    data = codec.pack(graph)
    parts, level = key.local_parts(data, "inductor", {}), platform.host_platforms()[0]
    request = messages.BuildRequest(parts, data, (3,), level)
    return messages.encode_request(replace(request, **changes), 3)


def graph_of(nodes=(SINE,), inputs=(), outputs=(None,)) -> Graph:
    body = Block(1 + len(inputs), tuple(nodes), tuple(outputs))
    return Graph(1, "float32", (2,), (VECTOR, *inputs), body, (None,) * len(outputs))


def sized(leaf: object, count: int, op: str = "max") -> Graph:
    """With one size of about this many leaves."""
    while count > 1:
        leaf, count = Raw(codec.pack(Apply(op, (leaf,) * min(count, 256)))), count // 256
    return graph_of(inputs=[Tensor("float32", (leaf,), (1,))])


def taking(*args: object, op: str = "aten.sin.default", **kwargs: object) -> Graph:
    return graph_of([Node(op, args, kwargs)])


def training(layers: int) -> Graph:
    """Shaped like a large model's: a layer has 100 nodes, 10 weights and 25 saved results."""
    rows = Apply("mul", (Sym(0), 4096))
    saved = Tensor(
        "float32", (Sym(0), 32, Sym(0), 128), (Apply("mul", (rows, Sym(0))), rows, 128, 1)
    )
    weights = [Tensor("float32", (4096, 4096), (4096, 1), role="weight")] * (10 * layers)
    nodes = [
        Node("aten.view.default", (Ref(at), (Ref(0), 32, -1, 128)))
        if at % 2
        else Node("aten.addmm.default", (Ref(at), Ref(at // 2), Ref(at // 3)), {"alpha": 0.5})
        for at in range(len(weights), len(weights) + 100 * layers)
    ]
    outputs = [Ref(at) for at in range(25 * layers)]
    return replace(graph_of(nodes, weights, outputs), outputs=(saved,) * len(outputs))


def _collide(number: int) -> Apply:
    """Python gives -1 and -2 one hash."""
    return Apply("max", (1, *(-1 - (number >> bit & 1) for bit in range(12))))


def _with_part(**changes: object) -> bytes:
    parts = key.local_parts(codec.pack(graph_of()), "inductor", {})
    return body_of(graph_of(), parts=replace(parts, **changes))


# Each part of a request, grown to about this many bytes when decompressed.
PARTS: dict[str, Callable[[int], bytes]] = {
    "terms": lambda n: body_of(sized(1, n)),
    "functions": lambda n: body_of(sized(Apply("abs", (1,)), n // 9)),
    "products": lambda n: body_of(sized(Apply("mul", (*[2**64 - 1] * 255, 0)), n // 2310)),
    "equal hashes": lambda n: body_of(
        graph_of(inputs=[Tensor("bool", (), (), offset=_collide(i)) for i in range(n // 75)])
    ),
    "dimensions": lambda n: body_of(
        graph_of(inputs=[Tensor("bool", (1,) * 64, (1,) * 64)] * (n // 175))
    ),
    "inputs": lambda n: body_of(graph_of(inputs=[Int(1)] * (n // 14))),
    "outputs": lambda n: body_of(graph_of(outputs=[1] * (n // 2))),
    "nodes": lambda n: body_of(graph_of([SINE] * (n // 45))),
    "arguments": lambda n: body_of(taking(*[1] * n)),
    "lists": lambda n: body_of(taking(*[(((),),)] * (n // 3))),
    "keywords": lambda n: body_of(taking(**{f"k{i:x}": 1 for i in range(n // 9)})),
    "results": lambda n: body_of(graph_of([Node("my.op.default", (), {}, ((None,),) * (n // 2))])),
    "text": lambda n: body_of(taking("x" * n, op="my.op.default")),
    "noise": lambda n: body_of(
        taking(random.Random(0).randbytes(n // 5).hex().ljust(n), op="my.op.default")
    ),
    "hints": lambda n: body_of(graph_of(), hints=(-32,) * n),
    "options": lambda n: _with_part(options={f"{i:x}": 1 for i in range(n // 8)}),
    "names": lambda n: _with_part(torch="x" * n),
    "frames": lambda n: messages.compress(b"") * (min(n, messages.MAX_BODY) // 9),
}
# The most that is read in the HTTP process, about the most that is admitted, and the most of all.
SIZES = (SMALL - 1000, codec.MAX_ITEMS - 1000, codec.MAX_BYTES - 1000)


class Meter:
    def __init__(self, pid: int) -> None:
        self.process, self.folder = psutil.Process(pid), Path(f"/proc/{pid}")

    @contextlib.contextmanager
    def measuring(self) -> Iterator[dict[str, float]]:
        """Gives the process's CPU seconds, its peak of memory, and the seconds by the clock."""
        found: dict[str, float] = {}
        (self.folder / "clear_refs").write_text("5")
        used, began = sum(self.process.cpu_times()[:2]), time.monotonic()
        yield found
        peak = (self.folder / "status").read_text().split("VmHWM:")[1].split()[0]
        found["cpu"] = sum(self.process.cpu_times()[:2]) - used
        found |= {"peak": int(peak) * 1024, "clock": time.monotonic() - began}


def raw(url: str, data: bytes) -> httpx.Response:
    """For what no HTTP client would send."""
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), 60) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(data)
        head, _, text = connection.recv(4096).partition(b"\r\n\r\n")
    return httpx.Response(int(head.split()[1]), content=text)


FRAMINGS = {
    "headers": b"GET /healthz HTTP/1.1\r\n" + b"a: b\r\n" * 10**6,
    "chunks": b"POST /v1/builds HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
    + b"1\r\nx\r\n" * 10**6,
}


def _trials(http: httpx.Client) -> Iterator[tuple[str, Callable[[], httpx.Response]]]:
    def built(body: bytes) -> httpx.Response:
        """With the start of its job, and its page."""
        answer = http.post("/v1/builds", content=body)
        if answer.is_success:
            http.get(f"/v1/builds/{answer.json()['id']}?wait=30")
            http.get(f"/builds/{answer.json()['id']}").raise_for_status()
        return answer

    for size in SIZES:
        for name, make in PARTS.items():
            yield f"{name}, {size:,} bytes", lambda body=make(size): built(body)  # noqa: B008
    large = body_of(training(1000))
    yield "a training graph of 100,000 nodes", lambda: built(large)
    trace = bytes(messages.MAX_TRACE)
    path = f"/v1/traces/{'0' * 64}/{key.digest(trace)}"
    yield "a trace", lambda: http.put(path, content=trace)
    for name, data in FRAMINGS.items():
        yield name, lambda data=data: raw(str(http.base_url), data)


def main() -> bool:
    """Whether every request stayed within the bounds."""
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as stack:
        env = {n: v for n, v in os.environ.items() if not n.startswith("STOKER_")}
        server = subprocess.Popen(
            [sys.executable, "-m", "stoker", "serve", "--port=0", "--jobs=1", "--timeout=1"],
            env=env | {"STOKER_HOME": home},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        stack.enter_context(server), stack.callback(server.terminate)
        url = server.stdout.readline().split()[-1]
        http = stack.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False))
        meter, seconds, peak, failed = Meter(server.pid), 0.0, 0.0, False
        for name, trial in _trials(http):
            with meter.measuring() as cost:
                answer = trial()
            print(
                f"{name:36} {answer.status_code} {cost['cpu']:5.2f} s {cost['peak'] / 1e6:4.0f} MB"
                f" {cost['clock']:5.1f} s in all  {answer.text[10:80] * answer.is_error}",
                flush=True,
            )
            seconds, peak = max(seconds, cost["cpu"]), max(peak, cost["peak"])
            failed |= answer.is_server_error
    print(f"at worst {seconds:.2f} s of CPU and {peak / 1e6:.0f} MB")
    return seconds <= MOST_SECONDS and peak <= MOST_BYTES and not failed
