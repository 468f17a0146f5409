import json

import pytest
from support import cli, free_port


@pytest.mark.parametrize("command", ["serve", "run", "status", "stop", "doctor", "show", "diff"])
def test_help(command):
    done = cli(command, "--help")
    assert done.returncode == 0 and f"stoker {command}" in done.stdout


def test_status(server, home):
    done = cli("status", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["server"]["pid"]) == (0, server.process.pid)
    assert report["store"] == {"home": str(home), "variants": 0, "bytes": 0, "max_bytes": 10**10}


def test_doctor_passes_a_healthy_machine():
    done = cli("doctor", "--json", STOKER_SERVER="")
    names = [check["name"] for check in json.loads(done.stdout)["checks"]]
    assert done.returncode == 0
    assert names == ["torch", "compiler", "server", "store", "platform", "sandbox", "gpu"]


def test_doctor_says_how_to_fix_each_fault(home):
    home.touch()
    done = cli("doctor", STOKER_SERVER="", CXX="no-such-compiler")
    assert done.returncode == 1
    assert "install g++" in done.stdout and "set STOKER_HOME" in done.stdout
    assert "stoker serve" in cli("doctor", STOKER_SERVER=f"localhost:{free_port()}").stdout


def test_stop_leaves_a_team_server_alone(server):
    assert "not running" in cli("stop").stdout
    assert server.health()["pid"] == server.process.pid


def test_a_port_in_use_and_a_bad_setting(server):
    done = cli("serve", "--port", server.url.rpartition(":")[2])
    assert done.returncode == 1 and "cannot listen" in done.stderr
    done = cli("status", STOKER_MAX_SIZE="big")
    assert done.returncode == 2 and "STOKER_MAX_SIZE" in done.stderr
