"""The files in deploy/, as far as they can be run without Docker and systemd."""

import re
import shlex
import ssl
import subprocess
from pathlib import Path

import pytest
import trustme
import yaml
from support import Server

from deploy.local import write_signing_key

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_the_units_command_serves_and_needs_no_late_systemd(tmp_path):
    unit = (DEPLOY / "stoker.service").read_text().replace("\\\n", " ")
    assert set(re.findall("%.", unit)) == {"%S"}
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    certificate, folder = authority.issue_cert("127.0.0.1"), tmp_path / "credentials"
    folder.mkdir()
    certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    certificate.private_key_pem.write_to_path(folder / "tls.key")
    write_signing_key(folder / "signing.pem")
    (folder / "tokens").write_text("build secret\n")
    assert {*re.findall("LoadCredential=(.*):", unit)} == {path.name for path in folder.iterdir()}
    command = re.search("ExecStart=.*stoker serve(.*)", unit)[1].replace("0.0.0.0", "127.0.0.1")
    words = shlex.split(command.replace("${CREDENTIALS_DIRECTORY}", str(folder)))
    with Server(tmp_path / "server", *words, verify=trusting) as own:
        assert own.url.startswith("https://") and own.http.get("/").status_code == 401
        assert "<td>yes</td>" in own.http.get("/", auth=("", "secret")).text


@pytest.mark.parametrize(
    ("given", "words"),
    [({}, []), ({"TORCH_INDEX": "file:///cpu wheels"}, ["--index-url", "file:///cpu wheels"])],
)
def test_the_image_takes_torch_from_the_index_that_it_is_given(given, words):
    text = (DEPLOY / "Dockerfile").read_text()
    defaults = dict(re.findall(r"^ARG (\w+)=(.*)", text, re.MULTILINE))
    script = "pip() { printf '%s\\n' \"$@\"; }\n" + re.search("RUN (pip.*TORCH.*)", text)[1]
    said = subprocess.check_output(["/bin/sh", "-c", script], env=defaults | given, text=True)
    assert said.splitlines() == ["install", "--no-cache-dir", *words, defaults["TORCH"]]
    assert compose("compose.yaml")["services"]["worker"]["build"]["args"] == list(defaults)


def compose(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def test_whatever_uses_a_bucket_has_a_way_out_and_valkey_has_none():
    plain, bucket = compose("compose.yaml"), compose("compose.s3.yaml")["services"]
    inner = {name for name, network in plain["networks"].items() if network["internal"]}
    assert bucket.keys() == {name for name, each in plain["services"].items() if "build" in each}
    assert all(inner < set(service["networks"]) for service in bucket.values())
    assert set(plain["services"]["valkey"]["networks"]) == inner
