"""A whole cluster on loopback: Valkey, SeaweedFS for S3, two servers and a worker."""

import argparse
import contextlib
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from stoker._protocol.signing import Signer
from stoker._worker import sandbox

# Where scripts/setup-tools installs.
TOOLS = Path(__file__).parents[1] / ".venv/tools/bin"
# A worker with a signing key needs this where the kernel has no sandbox.
WITHOUT_SANDBOX = ["--no-sandbox"] * bool(sandbox.lack())


def tool(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=f"{TOOLS}:/usr/sbin")


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def write_signing_key(path: Path) -> str:
    """Returns the public key."""
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    path.touch(0o600)
    path.write_bytes(
        Ed25519PrivateKey.generate().private_bytes(*form, serialization.NoEncryption())
    )
    return Signer(path).public_key


class Cluster:
    """Its programs have names, and can be killed and started again. Each logs to NAME.log."""

    def __init__(self, folder: Path, store: Path | None = None) -> None:
        """The store is in S3, unless a folder is given for it."""
        self.folder, self.store = folder, str(store or "s3://stoker/cache")
        self.processes: dict[str, subprocess.Popen[str]] = {}
        self._starts: dict[str, Callable[[], None]] = {}
        self.token, self.read_token = secrets.token_hex(16), secrets.token_hex(16)
        self.public_key = write_signing_key(folder / "signing.pem")
        (folder / "tokens").write_text(f"build {self.token}\nread {self.read_token}\n")
        self._valkey_port, self._s3_port = free_ports(2)
        self._password = secrets.token_hex(16)
        self.broker = f"redis://:{self._password}@127.0.0.1:{self._valkey_port}"
        self.aws = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._s3_port}",
            "AWS_ACCESS_KEY_ID": "stoker",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        }

    def __enter__(self) -> "Cluster":
        try:
            self._start_valkey()
            if self.store.startswith("s3://"):
                self._start_seaweedfs()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for name in reversed(self.processes):
            # SeaweedFS takes ten seconds to leave politely, and its data is not kept.
            self.kill(name, signal.SIGKILL if name == "seaweedfs" else signal.SIGTERM)

    def server(self, name: str, *args: str, port: int = 0) -> str:
        """Returns its URL."""
        port = port or free_ports(1)[0]
        self._stoker(name, "serve", "--port", str(port), "--token-file", "tokens", *args)
        return f"http://127.0.0.1:{port}"

    def worker(self, name: str, *args: str, python: str = sys.executable, **env: str) -> None:
        flags = ("--signing-key", "signing.pem", *WITHOUT_SANDBOX, *args)
        self._stoker(name, "worker", *flags, python=python, **env)

    def client_settings(self, url: str) -> dict[str, str]:
        return {
            "STOKER_SERVER": url,
            "STOKER_TOKEN": self.token,
            "STOKER_PUBLIC_KEY": self.public_key,
        }

    def kill(self, name: str, number: int = signal.SIGKILL) -> None:
        self.processes[name].send_signal(number)
        self.processes[name].communicate()

    def restart(self, name: str) -> None:
        self._starts[name]()

    def _stoker(self, name: str, *args: str, python: str = sys.executable, **more: str) -> None:
        env = {"STOKER_BROKER": self.broker, "STOKER_STORE": self.store, **self.aws, **more}
        command = [python, "-m", "stoker", *args]
        self._start(name, command, env, lambda process: process.stdout.readline(), talks=True)

    def _start_valkey(self) -> None:
        settings = f"port {self._valkey_port}\nbind 127.0.0.1\nrequirepass {self._password}\n"
        (self.folder / "valkey.conf").write_text(
            f'{settings}appendonly yes\nappendfsync always\nsave ""\n'
        )
        from stoker._worker.broker import Broker

        broker = Broker(self.broker)
        self._start(
            "valkey",
            [self._found("valkey-server"), "valkey.conf"],
            {},
            lambda _: broker.offers() or True,
        )

    def _start_seaweedfs(self) -> None:
        from obstore.store import S3Store

        parts = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports = dict(zip([*parts, "s3.port.grpc"], free_ports(7))) | {"s3.port": self._s3_port}
        (self.folder / "s3").mkdir()
        command = [
            self._found("weed"),
            "server",
            "-s3",
            "-dir=s3",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
        ]
        command += ["-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0"]
        command += ["-master.volumeSizeLimitMB=256", "-volume.max=64", "-volume.minFreeSpace=0"]
        command += [f"-{name}={port}" for name, port in ports.items()]
        command += [f"-{part}.localSocket={part}.sock" for part in ("filer", "s3")]
        bucket = S3Store(
            "stoker",
            endpoint=self.aws["AWS_ENDPOINT_URL"],
            access_key_id=self.aws["AWS_ACCESS_KEY_ID"],
            secret_access_key=self.aws["AWS_SECRET_ACCESS_KEY"],
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )
        # SeaweedFS makes a bucket at its first object.
        self._start("seaweedfs", command, self.aws, lambda _: bucket.put("ready", b"1"))

    def _start(
        self,
        name: str,
        command: list[str],
        env: dict[str, str],
        ready: Callable,
        talks: bool = False,
    ) -> None:
        def start() -> None:
            inherited = {
                n: v for n, v in os.environ.items() if not n.startswith(("STOKER_", "AWS_"))
            }
            with open(self.folder / f"{name}.log", "a") as log:
                process = self.processes[name] = subprocess.Popen(
                    command,
                    cwd=self.folder,
                    env=inherited | env,
                    stdout=subprocess.PIPE if talks else log,
                    stderr=log,
                    text=True,
                )
            deadline = time.monotonic() + 90
            while process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(Exception):
                    if ready(process):
                        return
                time.sleep(0.1)
            said = (self.folder / f"{name}.log").read_text()[-2000:]
            raise RuntimeError(f"{name} did not start:\n{said}")

        self._starts[name] = start
        start()

    def _found(self, name: str) -> str:
        return tool(name) or sys.exit(f"{name} is not installed; run scripts/setup-tools")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/cluster", description=__doc__)
    parser.add_argument("--port", type=int, default=7311, help="the first server's")
    port = parser.parse_args().port
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="stoker-cluster-") as folder,
        Cluster(Path(folder)) as cluster,
    ):
        cluster.worker("worker")
        first, second = cluster.server("first", port=port), cluster.server("second")
        print(f"Two servers are up, at {first} and {second}. Their logs are in {folder}.")
        print(f"The page is at {first}, with any name and the token as the password.\n")
        for name, value in cluster.client_settings(first).items():
            print(f"export {name}={shlex.quote(value)}")
        print("\nCtrl-C stops the cluster and removes its data.", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
