"""Faults in a real cluster, while a client keeps calling its graphs and checks every answer."""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx
import psutil
import torch

import stoker
from benchmarks import load
from benchmarks.harness import table
from deploy.local import Cluster
from stoker._protocol import key, messages
from stoker._worker.broker import Broker

_PATIENCE = 240


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


class Traffic(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.graphs: dict[int, Callable[[torch.Tensor], torch.Tensor]] = {}
        self.calls = self.bad = 0
        self.stopping = threading.Event()

    def add(self, factor: int) -> None:
        # Each has code of its own, or Dynamo would make the factor an input of one graph.
        def scaled(x: torch.Tensor) -> torch.Tensor:
            return x.sin() * 0.5

        constants = tuple(factor if c == 0.5 else c for c in scaled.__code__.co_consts)
        scaled.__code__ = scaled.__code__.replace(co_consts=constants)
        compiled = torch.compile(scaled, backend="stoker")
        self.check(factor, compiled)
        self.graphs[factor] = compiled

    def check(self, factor: int, compiled: Callable[[torch.Tensor], torch.Tensor]) -> None:
        x = torch.randn(64)
        self.calls += 1
        try:
            torch.testing.assert_close(compiled(x), x.sin() * factor)
        except Exception:
            logging.exception("a call failed")
            self.bad += 1

    def run(self) -> None:
        while not self.stopping.wait(0.05):
            for factor, compiled in list(self.graphs.items())[-12:]:
                self.check(factor, compiled)

    def stop(self) -> None:
        self.stopping.set()
        self.join()


class Lab:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.store, self.broker = Path(cluster.store) / "store", Broker(cluster.broker)
        for name in ("worker a", "worker b"):
            cluster.worker(name, "--jobs", "1")
        self.urls = [cluster.server(name) for name in ("server a", "server b")]
        os.environ.update(cluster.client_settings(self.urls[0]))
        self.factors, self.traffic = itertools.count(2), Traffic()
        self.traffic.start()

    def trial(self, name: str, fault: Callable[[], str | None]) -> dict[str, str]:
        """Two jobs have a client that retries. Four have none, so only the cluster keeps them."""
        os.environ["STOKER_HOME"] = tempfile.mkdtemp(dir=self.cluster.folder)
        before, began = self.traffic.calls, time.monotonic()
        for _ in range(2):
            self.traffic.add(next(self.factors))
        left = [load.request_for(next(self.factors)) for _ in range(4)]
        call = load.Caller(self.urls[0], self.cluster.token)
        for request in left:
            asyncio.run(call("/v1/builds", messages.encode_request(request)))
        remark = fault()
        until(lambda: stoker.wait(1) and not self.broker.active())
        lost = sum(not self.store.joinpath("keys", request.parts.key).exists() for request in left)
        return {
            "fault": name,
            "calls": f"{self.traffic.calls - before:,}",
            "failed or wrong": str(self.traffic.bad),
            "jobs lost": str(lost),
            "all native after": f"{time.monotonic() - began:.0f} s",
            "what happened": remark or "",
        }

    def building(self) -> tuple[str, psutil.Process, str]:
        """A worker's name, the process of a job that it has just begun, and that job's id."""

        def look() -> Iterator[tuple[str, psutil.Process, str]]:
            for job, name in itertools.product(self.broker.running(), ("worker a", "worker b")):
                pid = self.cluster.processes[name].pid
                for parent in (
                    psutil.Process(pid).children() if job.worker.endswith(f":{pid}") else ()
                ):
                    young = (p for p in parent.children() if p.create_time() > time.time() - 2)
                    yield from ((name, p, job.id) for p in young if os.getpgid(p.pid) == p.pid)

        while True:
            with contextlib.suppress(StopIteration, psutil.Error, ProcessLookupError):
                return next(look())
            assert self.broker.active(), "the jobs ended before the fault"
            time.sleep(0.05)

    def kill_job(self) -> None:
        self.building()[1].send_signal(signal.SIGKILL)

    def kill_worker(self) -> str:
        name, _, job = self.building()
        self.cluster.kill(name)
        began = time.monotonic()
        until(lambda: self.broker.jobs([job])[0].attempts > 1)
        remark = f"its job restarted after {time.monotonic() - began:.0f} s"
        assert time.monotonic() - began < 30, remark
        self.cluster.restart(name)
        return remark

    def outage(self, name: str, seconds: int) -> Callable[[], str]:
        def fault() -> str:
            self.building()
            self.cluster.kill(name)
            time.sleep(seconds)
            self.cluster.restart(name)
            return f"down for {seconds} s"

        return fault

    def fill_disk(self) -> str:
        filler = Path(self.cluster.store) / "filler"
        with contextlib.suppress(OSError), open(filler, "wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 16))
        logs = [self.cluster.folder / f"worker {name}.log" for name in "ab"]
        until(lambda: any("No space left" in log.read_text() for log in logs))
        time.sleep(10)
        filler.unlink()
        return "full for 10 s after the first failed write"

    def damage_blobs(self) -> str:
        """The same graphs again, for a client that has none of them."""
        until(lambda: stoker.wait(1) and not self.broker.active())
        factors = list(self.traffic.graphs)[-2:]
        keys = [graph.key for graph in stoker.stats().graphs[-2:]]
        for name, damage in zip(keys, (lambda path: path.write_bytes(b"x"), Path.unlink)):
            [record] = self.store.glob(f"keys/{name}/*")
            blob = json.loads(record.read_bytes())["blobs"]["library"]
            damage(self.store / "blobs" / blob[:2] / blob)
        os.environ["STOKER_HOME"] = tempfile.mkdtemp(dir=self.cluster.folder)
        builds = stoker.stats().builds
        for factor in factors:
            self.traffic.add(factor)
        until(lambda: stoker.wait(1))
        return f"{stoker.stats().builds - builds} of 2 built again"

    def damage_traces(self) -> str:
        """Published through one server, and read through the other."""
        name, traces = os.urandom(32).hex(), [os.urandom(100_000) for _ in range(3)]
        ids, headers = [*map(key.digest, traces)], {"Authorization": f"Bearer {self.cluster.token}"}
        into, out_of = (f"{url}/v1/traces/{name}" for url in self.urls)
        with httpx.Client(headers=headers, trust_env=False) as http:

            def publish() -> None:
                for id, data in zip(ids, traces):
                    assert http.put(f"{into}/{id}", content=data).status_code == 204

            def read() -> list[bytes | int]:
                answers = [http.get(f"{out_of}/{id}") for id in ids]
                return [each.content if each.is_success else each.status_code for each in answers]

            for read_first in (True, False):
                publish()
                for id, damage in zip(ids, (lambda path: path.write_bytes(b"x"), Path.unlink)):
                    damage(next(self.store.glob(f"traces/{name}/*{id}")))
                if read_first:
                    assert read() == [404, 404, traces[2]]
                    assert http.get(out_of).json() == {"traces": ids[2:]}
                publish()
                assert read() == traces
                assert sorted(http.get(out_of).json()["traces"]) == sorted(ids)
        return "both were misses, and publishing repaired them"


async def stampede(urls: list[str], token: str, clients: int = 200) -> dict[str, str]:
    """Each posts the job, waits for it and fetches the artifact."""
    request = load.request_for(random.random())
    calls, body = [load.Caller(url, token) for url in urls], messages.encode_request(request)

    async def client(call: load.Caller) -> str:
        status = json.loads(await call("/v1/builds", body))
        while status["state"] in ("queued", "running"):
            status = json.loads(await call(f"/v1/builds/{request.job}?wait=20"))
        library = status["variant"]["blobs"]["library"]
        await call(f"/v1/blobs/{library}")
        return library

    before = json.loads(await calls[0]("/healthz"))["builds"]
    found = await asyncio.gather(*(client(calls[number % len(calls)]) for number in range(clients)))
    builds = json.loads(await calls[1]("/healthz"))["builds"] - before
    return {"clients": str(len(found)), "artifacts": str(len({*found})), "builds": str(builds)}


def main() -> None:
    # A disk that can be filled is a mount, which a namespace keeps from the rest of the machine.
    private = ["unshare", "--mount", *["--map-root-user"] * bool(os.getuid())]
    if sys.argv[1:] != ["--inside"] and not subprocess.run([*private, "true"]).returncode:
        os.execvp("unshare", [*private, sys.executable, "-m", "benchmarks.chaos", "--inside"])
    torch.set_num_threads(1)
    logging.getLogger("stoker").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        disk = Path(name, "disk")
        disk.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk]
        if small := sys.argv[1:] == ["--inside"] and not subprocess.run(mount).returncode:
            stack.callback(subprocess.run, ["umount", "--lazy", disk])
        lab = Lab(stack.enter_context(Cluster(Path(name), disk)))
        stack.callback(lab.traffic.stop)
        merged = asyncio.run(stampede(lab.urls, lab.cluster.token))
        table("One new graph through two servers", [merged])
        faults = {
            "SIGKILL a job": lab.kill_job,
            "SIGKILL a worker": lab.kill_worker,
            "SIGKILL the server": lab.outage("server a", 5),
            "SIGKILL the broker": lab.outage("valkey", 15),
            **({"fill the store's disk": lab.fill_disk} if small else {}),
            "corrupt a blob and delete one": lab.damage_blobs,
            "corrupt a trace and delete one": lab.damage_traces,
        }
        rows = []
        for fault in faults.items():
            rows.append(lab.trial(*fault))
            print(rows[-1], file=sys.stderr, flush=True)
        table(
            "Faults" if small else "Faults, but no full disk, which needs a mount namespace",
            rows,
            "faults",
        )
    sys.exit(
        merged["builds"] != "1" or any(r["failed or wrong"] + r["jobs lost"] != "00" for r in rows)
    )


if __name__ == "__main__":
    main()
