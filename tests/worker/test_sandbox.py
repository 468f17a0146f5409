"""What a job can touch. Each file, socket and process that it tries is the test's own."""

import base64
import contextlib
import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from multiprocessing import Pipe
from pathlib import Path

import psutil
import pytest
import torch
from support import (
    Server,
    assert_native_equals_eager,
    build,
    cli,
    compiler_script,
    graph_of,
    log_of,
    request_for,
    resolvers,
    scaling,
    until,
)

from deploy.local import write_signing_key
from stoker._errors import BuildError
from stoker._graph import codec
from stoker._graph.expr import Apply
from stoker._graph.model import Node, Ref
from stoker._kernels.formats.table import Layout
from stoker._kernels.library import PANELS
from stoker._paths import runtime_dir, toolchains_dir
from stoker._protocol import platform
from stoker._store import Store
from stoker._targets import Built, shared
from stoker._targets.inductor import toolchain, tuning
from stoker._worker import engine, job, kernel, sandbox

pytestmark = pytest.mark.skipif(bool(sandbox.lack()), reason=str(sandbox.lack()))
HOST = platform.host_platforms()[0]
INTRUDER = Path(__file__).with_name("intruder.py")
ALLOWED = {"use its scratch folder", "read beside the key", "read the kit"}
# Enters the sandbox as a job does, but needs no torch, and then runs a command.
ENTERING = """
import json, os, subprocess, sys
from pathlib import Path
from stoker._paths import runtime_dir
from stoker._worker.sandbox import Sandbox
version, secrets, on_gpu, command = json.loads(sys.argv[1])
os.setpgid(0, 0)
runtime_dir()
os.environ["TMPDIR"] = os.getcwd()
Sandbox(version, tuple(map(Path, secrets))).enter(Path.cwd(), (), on_gpu)
sys.exit(subprocess.run(command, close_fds=False).returncode)
"""
# The command line, on a kernel that does not know `landlock_create_ruleset`.
WITHOUT_LANDLOCK = """
import ctypes, struct
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (6, 0, 0, 0x50000 | 38), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, program = ctypes.CDLL(None).prctl, struct.pack("HP", 4, ctypes.addressof(code))
assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, program, 0, 0) == 0
from stoker._cli import main
main()
"""


@contextlib.contextmanager
def scene(place):
    """The secrets lie in `tools`, which is to be on the PATH, and so readable."""
    with contextlib.ExitStack() as stack:

        def bound(family, kind, address):
            (own := stack.enter_context(socket.socket(family, kind))).bind(address)
            if kind == socket.SOCK_STREAM:
                own.listen()
            return own.getsockname()

        tools = place / "tools"
        other, kit, short = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
            for parent in (runtime_dir(), toolchains_dir(), None)
        )
        files = {"tokens": tools / "tokens", "blob": tools / "store/blobs/00/00"}
        files |= {"private": place / "private", "key": tools / "signing.pem"}
        for path in (*files.values(), tools / "header.h", other / "request", kit / "shared.o"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("build a-token-of-the-test\n")
        write_signing_key(files["key"])
        bound(socket.AF_UNIX, socket.SOCK_STREAM, abstract := f"\0{short}")
        yield {
            **{name: str(path) for name, path in (files | {"job": other, "kit": kit}).items()},
            "tcp": bound(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
            "udp": bound(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
            "unix": bound(socket.AF_UNIX, socket.SOCK_STREAM, f"{short}/stream"),
            "datagrams": bound(socket.AF_UNIX, socket.SOCK_DGRAM, f"{short}/datagrams"),
            "abstract": abstract,
            "group": os.getgid() + 1,
        }


def intrusion(place, given, pid):
    (place / "tools/given").write_text(json.dumps(given | {"pid": pid}))
    return [sys.executable, "-I", shutil.copy(INTRUDER, place / "tools"), f"{place}/tools/given"]


def worked(output):
    return {name for name, works in json.loads(output.splitlines()[-1]).items() if works}


def confined(place, command, version=None, secrets=(), on_gpu=False, pass_fds=(), **env):
    order = json.dumps([version or kernel.landlock_version(), secrets, on_gpu, command])
    return subprocess.run(
        [sys.executable, "-c", ENTERING, order],
        cwd=tempfile.mkdtemp(dir=place),
        env=os.environ | env,
        pass_fds=pass_fds,
        capture_output=True,
        text=True,
    )


@pytest.fixture
def bystander():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process.pid


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server with every secret. Its compiler does what `then` says, when it is given a graph."""
    place = tmp_path_factory.mktemp("guarded")
    tools = place / "tools"
    with scene(place) as given, contextlib.chdir(place):
        compiler = compiler_script(place, f"[ -e graph.cpp ] && . {tools}/then")
        path = f"{os.environ['PATH']}:{tools}"
        flags = ("--signing-key", "tools/signing.pem", "--token-file", "tools/tokens")
        with Server(tools, *flags, CXX=f"env {compiler}", PATH=path) as own:
            own.http.headers["Authorization"] = "Bearer a-token-of-the-test"
            own.then, own.given = (tools / "then").write_text, given
            yield own


def test_without_a_sandbox_the_attempts_work(tmp_path, bystander):
    with scene(tmp_path) as given:
        command = intrusion(tmp_path, given, bystander)
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    needs_root = {"chown the key", "trace its parent", "open its parent's memory"}
    assert set(json.loads(done.stdout)) - worked(done.stdout) <= (
        needs_root if os.getuid() else set()
    )


def test_a_compiler_can_touch_only_its_toolchain_and_its_scratch_folder(guarded):
    command = intrusion(guarded.home.parent, guarded.given, guarded.process.pid)
    guarded.then(f"{' '.join(command)} >> log")
    status = build(guarded.http, scaling(2501))
    assert status["variant"]["signature"] and worked(log_of(guarded, status["variant"])) == ALLOWED
    assert '"event": "sandbox", "landlock"' in (guarded.home / "server.log").read_text()


@pytest.mark.parametrize(("version", "on_gpu"), [(1, False), (2, False), (5, False), (None, True)])
def test_the_limits_hold_with_an_older_landlock_and_for_a_gpu(tmp_path, bystander, version, on_gpu):
    if (version or 0) > kernel.landlock_version():
        pytest.skip("this kernel's Landlock is older")
    with scene(tmp_path) as given:
        secrets = [given["key"], given["tokens"], str(tmp_path / "tools/store")]
        command, path = intrusion(tmp_path, given, bystander), f"{tmp_path}/tools"
        done = confined(tmp_path, command, version, secrets, on_gpu, CPATH=path)
    assert worked(done.stdout) == ALLOWED, done.stderr


def test_other_jobs_stay_closed_within_a_readable_folder(tmp_path):
    own = tmp_path / f"stoker-{os.getuid()}"
    own.mkdir(mode=0o700)
    for path in (own / "job-other", tmp_path / "header.h"):
        path.write_text(path.name)
    command = ["cat", str(own / "job-other"), str(tmp_path / "header.h")]
    done = confined(own, command, TMPDIR=str(tmp_path), CPATH=str(tmp_path))
    assert done.stdout == "header.h"


def test_what_cuda_needs_is_there_only_for_a_gpu(tmp_path):
    """It names its threads, listens on a Unix socket, and sends requests of the type `F`."""
    tries = """
def works(attempt):
    try:
        attempt()
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True
import fcntl, socket
print(works(lambda: open(f"/proc/self/task/{os.getpid()}/comm", "w").write("cuda")),
      works(lambda: [own := socket.socket(socket.AF_UNIX), own.bind(""), own.listen()]),
      works(lambda: fcntl.ioctl(1, 0x462A)))
"""
    for on_gpu in (True, False):
        order = json.dumps([kernel.landlock_version(), [], on_gpu, []])
        run = [sys.executable, "-c", ENTERING.rpartition("sys.exit")[0] + tries, order]
        done = subprocess.run(run, cwd=tmp_path, capture_output=True, text=True)
        assert done.stdout.split() == [str(on_gpu)] * 3, done.stderr


def test_an_inherited_descriptor_is_lost(tmp_path):
    (tmp_path / "key").write_text("secret")
    with open(tmp_path / "key") as key:
        reading = f"import os; print(os.read({key.fileno()}, 9))"
        done = confined(tmp_path, [sys.executable, "-c", reading], pass_fds=[key.fileno()])
    assert "Bad file descriptor" in done.stderr


def test_the_warm_parent_holds_no_secret(tmp_path):
    """A job is a copy of it."""
    write_signing_key(key := tmp_path / "signing.pem")
    text, token = key.read_text().splitlines()[1], os.urandom(16).hex()
    secrets = (text.encode(), base64.b64decode(text)[-32:], token.encode())

    def held_by(pid):
        found = set()
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            for row in Path(f"/proc/{pid}/maps").read_text().splitlines():
                start, end = (int(at, 16) for at in row.split()[0].split("-"))
                if row.split()[1].startswith("rw"):
                    with contextlib.suppress(OSError):
                        data = os.pread(memory.fileno(), end - start, start)
                        found |= {secret for secret in secrets if secret in data}
        return found

    with Server(tmp_path / "server", "--signing-key", str(key), STOKER_TOKEN=token) as own:
        children = psutil.Process(own.process.pid).children()
        [warm] = [each for each in children if "forkserver" in each.cmdline()[-1]]
        assert held_by(own.process.pid) >= set(secrets[1:]) and not held_by(warm.pid)


def test_a_process_that_a_job_leaves_is_ended(guarded):
    (guarded.home / "staying.py").write_text(
        "import ctypes, os, signal\n"
        "if os.fork() == 0:\n"
        "    ctypes.CDLL(None).setsid(), print(os.getpid(), flush=True), os.close(1)\n"
        "    signal.pause()\n"
    )
    guarded.then(f"echo $({sys.executable} {guarded.home}/staying.py 2>/dev/null) >> log")
    pid = int(log_of(guarded, build(guarded.http, scaling(2502))["variant"]).split()[-1])

    def is_gone():
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        return True

    until(is_gone)


def test_the_worker_opens_nothing_that_a_job_leaves(guarded):
    guarded.then("echo first >> log; rm log outcome; mkdir log")
    status = build(guarded.http, scaling(2503))
    assert "outcome is malformed" in status["reason"]
    assert '"log": "first\\n"' in (guarded.home / "server.log").read_text()


def test_the_compiler_may_be_several_words(guarded):
    """As `ccache g++` is. For a reduction, Inductor asks it what it is."""
    guarded.then("")
    request = request_for(graph_of(Node("aten.sum.default", (Ref(0),))))
    assert build(guarded.http, request)["state"] == "done"
    assert "InvalidCxxCompiler" not in (guarded.home / "server.log").read_text()


def test_a_refusal_names_the_sandbox(guarded):
    guarded.then(f"cat {guarded.given['private']} || exit 1")
    assert "the sandbox may have refused" in build(guarded.http, scaling(2504))["reason"]


GOOD = Built({"library": b"code"}, {}, (), ())


@pytest.mark.parametrize(
    ("built", "reason"),
    [
        (Built({str(n): b"" for n in range(99)}, {}, (), ()), "length <= 32"),
        (Built({}, {}, (), ("x" * 2**21,)), "too large a record"),
        (Built({}, {}, (Apply("eval", (1,)),), ()), "not a size function"),
        (None, "malformed"),
    ],
)
def test_an_outcome_is_checked(built, reason):
    assert engine._checked(codec.pack(job.Outcome(GOOD, None)), scaling(1)) == GOOD
    data = codec.pack(job.Outcome(built, None)) if built else pickle.dumps(job.Outcome(GOOD, None))
    with pytest.raises(BuildError, match=reason):
        engine._checked(data, scaling(1))


@pytest.mark.skipif(HOST not in PANELS, reason="this CPU has none of stoker's kernels")
def test_what_jobs_share_is_made_outside_them(server):
    timing = tuning._timing(8, 211, 203, Layout.BY_OUTPUT, False)
    timing.unlink(missing_ok=True)
    assert_native_equals_eager(
        torch.nn.Linear(203, 211).requires_grad_(False), [torch.ones(7, 203)]
    )
    [variant] = Store(server.home, 10**12).variants(resolvers()[-1].parts.key)
    assert float(timing.read_text()) > 0 and timing.name in log_of(server, {"notes": variant.notes})


@pytest.mark.parametrize(
    ("order", "reason"),
    [
        (("_run", ["--version"]), "KeyError"),
        (("_make", [HOST, ["../planted.o"]]), "KeyError"),
        (("_make", [f"{HOST} -fplugin=planted.so", ["runtime.o"]]), "is not a platform"),
        (("_measure", [1, 10**9, 1, 0, False]), "<= 4096"),
        (("_measure", [1, 1, 1, 2, False]), "past the end"),
        ("_make", "malformed"),
    ],
)
def test_the_maker_takes_only_its_own_orders(order, reason):
    ours, theirs = Pipe()
    (thread := threading.Thread(target=shared.serve, args=(theirs,))).start()
    with ours:
        ours.send_bytes(codec.pack(order))
        answer = codec.unpack(ours.recv_bytes(), tuple[str, str], "answer")
    thread.join()
    assert reason in answer[1] and not (toolchain.kit(HOST).parent / "planted.o").exists()


def test_a_compiler_is_found_behind_a_wrapper_in_a_prefix_of_its_own(tmp_path):
    prefix, real = tmp_path / "opt/gcc", Path(shutil.which("g++")).resolve()
    (prefix / "bin").mkdir(parents=True)
    shutil.copy(real, prefix / "bin/g++")
    for part in ("lib", "libexec", "include"):
        (prefix / part).symlink_to(real.parents[1] / part)
    (prefix / "private").write_text("secret")
    compiler = compiler_script(tmp_path, f'exec {prefix}/bin/g++ "$@"')
    script = f"echo 'int main() {{}}' | $CXX -x c++ - && echo built; cat {prefix}/private"
    assert confined(tmp_path, ["sh", "-c", script], CXX=compiler).stdout == "built\n"


def test_without_landlock_only_a_signing_key_needs_the_flag(tmp_path):
    python = (sys.executable, "-c", WITHOUT_LANDLOCK)
    write_signing_key(tmp_path / "signing.pem")
    signing = ("--signing-key", str(tmp_path / "signing.pem"))
    refused = subprocess.run([*python, "serve", "--port", "0", *signing], capture_output=True)
    assert refused.returncode == 2 and b"no Landlock" in refused.stderr
    assert b"--no-sandbox" in refused.stderr
    for flags in ((), (*signing, "--no-sandbox")):
        with Server(tmp_path / "server", *flags, python=python) as own:
            assert own.health()["sandboxed"] is False
            if not flags:
                assert "a worker without one" in cli("doctor", STOKER_SERVER=own.url).stdout
    assert (tmp_path / "server/server.log").read_text().count('"event": "no sandbox"') == 2
    env = os.environ | {"STOKER_SERVER": ""}
    said = subprocess.run([*python, "doctor"], env=env, capture_output=True, text=True)
    assert said.returncode == 0 and "no Landlock" in said.stdout


def test_doctor_says_that_a_server_has_one():
    assert "confined by Landlock" in cli("doctor").stdout


@pytest.mark.slow
def test_the_flag_lets_a_job_out(tmp_path, monkeypatch):
    linking = f"[ -e graph.cpp ] && ln -sf {tmp_path}/key log && touch {tmp_path}/mark"
    (tmp_path / "key").write_text("secret")
    with Server(tmp_path / "server", "--no-sandbox", CXX=compiler_script(tmp_path, linking)) as own:
        monkeypatch.setenv("STOKER_SERVER", own.url)
        assert_native_equals_eager(lambda x: x * 2505, [torch.ones(3)])
        assert "secret" not in log_of(own, build(own.http, scaling(2506))["variant"])
    assert (tmp_path / "mark").exists()
