"""One server under load: python -m benchmarks.load. The clients share the machine's cores."""

import asyncio
import contextlib
import os
import random
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import uvloop

from benchmarks.harness import table
from deploy.local import Cluster, free_ports
from stoker._graph import codec
from stoker._graph.model import Block, Graph, Node, Ref, Tensor
from stoker._protocol import key, messages, platform
from stoker._store import Store, open_store

_BARE = """
import sys, uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

async def answer(request):
    return Response(b" " * 900, media_type="application/json")

app = Starlette(routes=[Route("/v1/keys/{digest}", answer)])
uvicorn.run(app, port=int(sys.argv[1]), log_level="error", access_log=False, backlog=4096)
"""
_WAITERS, _RATE, _SECONDS, _ARTIFACT_BYTES = 1000, 1000, 10, 200_000


def request_for(factor: float) -> messages.BuildRequest:
    body = Block(1, (Node("aten.mul.Tensor", (Ref(0), factor)),), (Ref(1),))
    data = codec.pack(
        Graph(codec.VERSION, "float32", (), (Tensor("float32", (8,), (1,)),), body, (None,))
    )
    return messages.BuildRequest(
        key.local_parts(data, "inductor", {}), data, (), platform.host_platforms()[0]
    )


def fill(store: Store, count: int, size: int = 8) -> list[messages.Variant]:
    """Records of the usual shape, each with an artifact of its own."""
    manifest, variants = store.put(b"manifest"), []
    for number in range(count):
        parts = key.local_parts(b"%d of %d" % (number, size), "inductor", {})
        blobs = {"library": store.put(os.urandom(size)), "manifest": manifest}
        notes = dict.fromkeys(("cpp", "graph", "log"), manifest)
        variants.append(
            messages.Variant(parts, "x86-64-v3", ("GLIBC_2.34",), (), blobs, notes, 9.0)
        )
        store.add(variants[-1])
    return variants


class Caller:
    """A new connection for each request, as stoker's client makes."""

    def __init__(self, url: str, token: str) -> None:
        self.port, self.token = int(url.rpartition(":")[2]), token

    async def __call__(self, path: str, body: bytes | None = None) -> bytes:
        head = (
            f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: stoker\r\nConnection: close\r\n"
        )
        head += f"Authorization: Bearer {self.token}\r\nContent-Length: {len(body or b'')}\r\n\r\n"
        loop = asyncio.get_running_loop()
        answer, chunks = loop.create_future(), []

        class Exchange(asyncio.Protocol):
            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                transport.write(head.encode() + (body or b""))

            def data_received(self, data: bytes) -> None:
                chunks.append(data)

            def connection_lost(self, _: Exception | None) -> None:
                if not answer.done():
                    answer.set_result(b"".join(chunks))

        await loop.create_connection(Exchange, "127.0.0.1", self.port)
        status, _, content = (await answer).partition(b"\r\n\r\n")
        assert status[9:11] == b"20" and content != b'{"variants":[]}', (status, content[:200])
        return content


async def at_rate(call: Caller, paths: Callable[[], str], rate: int) -> list[float]:
    """Each latency counts from when the request was due, so that a stall cannot hide."""

    async def one(due: float) -> None:
        await call(paths())
        latencies.append(time.monotonic() - due)

    began, latencies = time.monotonic(), []
    async with asyncio.TaskGroup() as tasks:
        for due in (began + number / rate for number in range(rate * _SECONDS)):
            while (early := due - time.monotonic()) > 0:
                await asyncio.sleep(max(early, 0.001))
            tasks.create_task(one(due))
    return latencies


async def flat_out(call: Caller, paths: Callable[[], str], count: int, clients: int = 32) -> float:
    """Requests a second."""

    async def client() -> None:
        for _ in range(count // clients):
            await call(paths())

    began = time.monotonic()
    await asyncio.gather(*(client() for _ in range(clients)))
    return count / (time.monotonic() - began)


async def row(
    name: str, call: Caller, paths: Callable[[], str], rate: int = _RATE
) -> dict[str, str]:
    most = await flat_out(call, paths, 8 * rate)
    cuts = statistics.quantiles(await at_rate(call, paths, rate), n=100)
    times = {"p50, ms": f"{cuts[49] * 1e3:.1f}", "p99, ms": f"{cuts[98] * 1e3:.1f}"}
    return {"requests": name, "most a second": f"{most:,.0f}", "paced at": f"{rate:,}", **times}


@contextlib.asynccontextmanager
async def waiting(call: Caller, factor: float):
    """Clients in long polls for a job whose worker never finishes it."""
    request = request_for(factor)
    await call("/v1/builds", messages.encode_request(request))

    async def wait(first: int) -> None:
        for seconds in (first, *[20] * 100):
            assert b"running" in await call(f"/v1/builds/{request.job}?wait={seconds}")

    while b"running" not in await call(f"/v1/builds/{request.job}?wait=1"):
        pass
    tasks = [asyncio.create_task(wait(1 + number % 20)) for number in range(_WAITERS)]
    await asyncio.sleep(1)
    yield
    assert not any(task.done() for task in tasks), "a waiting client was dropped"
    for task in tasks:
        task.cancel()


@contextlib.contextmanager
def bare_route() -> Iterator[Caller]:
    [port] = free_ports(1)
    with subprocess.Popen([sys.executable, "-c", _BARE, str(port)]) as process:
        try:
            with socket.socket() as probe:
                while probe.connect_ex(("127.0.0.1", port)):
                    time.sleep(0.1)
            yield Caller(f":{port}", "")
        finally:
            process.terminate()


def lookups(variants: list[messages.Variant]) -> Callable[[], str]:
    paths = [f"/v1/keys/{variant.parts.key}" for variant in variants]
    return lambda: random.choice(paths)


def stalled_worker(cluster: Cluster) -> None:
    compiler = cluster.folder / "cxx"
    compiler.write_text("#!/bin/sh\nexec sleep 3600\n")
    compiler.chmod(0o755)
    cluster.worker("worker", CXX=str(compiler))


async def on_a_folder(folder: Path) -> list[dict[str, str]]:
    store, other = Store(folder / "small", 10**12), Store(folder / "large", 10**12)
    small, large = fill(store, 1000, _ARTIFACT_BYTES), fill(other, 100_000)
    os.sync()
    times: dict[int, list[float]] = {len(small): [], len(large): []}
    for _ in range(5000):
        for each, variants in ((store, small), (other, large)):
            name, began = random.choice(variants).parts.key, time.perf_counter()
            assert each.variants(name)
            times[len(variants)].append(time.perf_counter() - began)
    few, many = (statistics.median(each) * 1e6 for each in times.values())
    costs = {"1,000 entries": f"{few:.0f}", "100,000": f"{many:.0f}", "ratio": f"{many / few:.2f}x"}
    table("A lookup of a random key in the store, in microseconds", [costs], "lookups")
    blobs = [f"/v1/blobs/{variant.blobs['library']}" for variant in small]
    del large, variants
    with Cluster(folder, folder / "small") as cluster:
        stalled_worker(cluster)
        call = Caller(cluster.server("server"), cluster.token)
        server, sizes = psutil.Process(cluster.processes["server"].pid), {}
        async with waiting(call, 2):
            await asyncio.sleep(10)
            rows = [await row("hits on 1,000 keys, from a folder", call, lookups(small))]
            rows.append(await row("artifacts of 200 kB", call, lambda: random.choice(blobs), 500))
            for done in range(0, 100_001, 25_000):
                await flat_out(call, lookups(small), 25_000 if done else 0)
                sizes[f"{done:,}"] = f"{server.memory_info().rss / 1e6:.1f}"
    table("The server's memory after so many more requests, in MB", [sizes], "server_memory")
    return rows


async def on_s3(folder: Path) -> list[dict[str, str]]:
    with Cluster(folder) as cluster:
        os.environ.update(cluster.aws)
        # A new SeaweedFS holds writes back for 15 s, while it waits for further volume servers.
        await asyncio.sleep(20)
        variants = fill(open_store(cluster.store, 10**12), 20)
        stalled_worker(cluster)
        call = Caller(cluster.server("server"), cluster.token)
        async with waiting(call, 3):
            await asyncio.sleep(10)
            return [await row("hits on 20 keys, from S3", call, lookups(variants))]


async def main() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    with bare_route() as call:
        rows = [await row("a bare route, with nobody waiting", call, lambda: "/v1/keys/0")]
    for part in (on_a_folder, on_s3):
        with tempfile.TemporaryDirectory() as folder:
            rows += await part(Path(folder))
    table(f"One server, with {_WAITERS:,} clients waiting for a build", rows, "server")


if __name__ == "__main__":
    uvloop.run(main())
