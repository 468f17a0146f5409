"""A worker keeps its private authority, which it reads again at each connection."""

import os
import subprocess
import sys

import pytest
import redis
import trustme
from support import free_port, until

from deploy.local import tool


@pytest.mark.slow
def test_a_worker_comes_back_to_a_broker_with_a_private_authority(programs, tmp_path):
    programs("valkey-server")
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls")
    flags = f"--port 0 --bind 127.0.0.1 --tls-port {port} --tls-auth-clients no"
    flags += " --tls-cert-file tls --tls-key-file tls"
    url, env = f"rediss://127.0.0.1:{port}", os.environ | {"SSL_CERT_FILE": f"{tmp_path}/ca.pem"}
    own = redis.Redis.from_url(url, ssl_ca_certs=tmp_path / "ca.pem")
    with subprocess.Popen([tool("valkey-server"), *flags.split()], cwd=tmp_path) as valkey:
        try:
            until(lambda: is_up(own))
            command = [sys.executable, "-m", "stoker", "worker", "--broker", url, "--store", "."]
            with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE) as worker:
                try:
                    assert b"is building" in worker.stdout.readline()
                    assert own.client_kill_filter(_type="normal", skipme=True)
                    own.flushall()
                    until(own.dbsize, 30)
                finally:
                    worker.terminate()
        finally:
            valkey.terminate()


def is_up(broker):
    try:
        return broker.ping()
    except redis.ConnectionError:
        return False
