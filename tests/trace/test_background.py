"""stoker.compile."""

import copy
import inspect
import os
import pickle
import random
import re
import shutil
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import torch
from support import cli, free_port, only_native_calls, run_script, until
from torch import nn

import stoker
from stoker._background.tasks import runner
from stoker._tracing.scheduler import MAX_CHILDREN, snapshots

SYNC = {"policy": "sync", "strict": True}
SCRIPT = """
    import json, sys, torch, stoker
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.LayerNorm(6), torch.nn.GELU()).eval()
    run = stoker.compile(net)
    with torch.no_grad():
        inputs = [torch.randn(rows, 6) for rows in (3, 5, 9)]
        results, expected = [*map(run, inputs)], [*map(net, inputs)]
    assert stoker.wait(200), stoker.stats()
    stats, slow = stoker.stats(), sorted({"torch._dynamo", "sympy"} & sys.modules.keys())
    # Last, since it imports sympy itself.
    torch.testing.assert_close(results, expected)
    print(json.dumps([stats.native_calls, stats.traces > 0, slow]))
"""


def children():
    """Forked children of this process, zombies included."""
    found = [pid for task in Path("/proc/self/task").iterdir() for pid in _children_of(task)]
    commands = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in found}
    # From Python 3.14 on, any library's lock from multiprocessing starts a tracker.
    return [pid for pid in found if "serve" not in commands[pid] and "tracker" not in commands[pid]]


def _children_of(task):
    try:
        return (task / "children").read_text().split()
    except OSError:
        return []


def test_no_process_imports_dynamo_or_sympy_and_the_next_one_does_not_trace():
    assert run_script(SCRIPT) == [0, True, []]
    # The first size may have a trace of its own, or share the dynamic one.
    assert run_script(SCRIPT, OMP_NUM_THREADS=1) == [3, False, []]


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, log):
        self.total += torch.nn.functional.dropout(x, 0.5)
        log["last"] = self.total * 2
        return self.total, x[1:]


def test_side_effects_happen_once_before_and_after_the_swap():
    def story(run, swap):
        torch.manual_seed(3)
        seen, x = [], torch.ones(3)
        for step in range(4):
            assert step != 2 or swap(), stoker.stats()
            total, view = run(x, log := {})
            aliases = (total is run.total, view.data_ptr() == x[1:].data_ptr())
            seen.append((total.clone(), log, aliases, torch.get_rng_state()))
        return seen

    actual = story(stoker.compile(Counter()), lambda: stoker.wait(200))
    torch.testing.assert_close(actual, story(Counter(), lambda: True))
    assert (stoker.stats().native_calls >= 2, stoker.stats().traces, children()) == (True, 1, [])


@torch.no_grad()
@pytest.mark.slow
def test_ragged_batches_settle_on_a_few_artifacts():
    layer, chance = nn.Linear(8, 8), random.Random(0)
    run = stoker.compile(lambda x, scale: (layer(x) * scale).tanh())

    def serve():
        for _ in range(150):
            x, scale = torch.randn(chance.randint(1, 6), chance.randint(2, 40), 8), chance.random()
            torch.testing.assert_close(run(x, scale), (layer(x) * scale).tanh())
            assert len(snapshots()) <= MAX_CHILDREN

    for _ in range(3):
        serve()
        assert stoker.wait(200)
    with only_native_calls():
        serve()
    assert stoker.stats().traces <= 4


def test_the_most_called_case_is_traced_first():
    with runner._changed:
        rare, hot = stoker.compile(torch.sin, name="rare"), stoker.compile(torch.cos, name="hot")
        for run in (rare, hot, hot, hot):
            run(torch.ones(2))
    assert stoker.wait(200)
    assert [graph.name for graph in stoker.stats().graphs] == ["hot", "rare"]


@stoker.compile
def doubled(x):
    """Twice x."""
    return x * 2


class Scaled(nn.Linear):
    def twice(self, x):
        return self(self(x))


@torch.no_grad()
def test_it_is_a_drop_in():
    net, x = Scaled(3, 3), torch.randn(2, 3)
    run = stoker.compile(net, options=SYNC, fullgraph=True)
    assert isinstance(run, Scaled) and (run.in_features, run.weight) == (3, net.weight)
    assert list(nn.Sequential(run).state_dict()) == ["0.weight", "0.bias"]
    assert not run.eval().training and not net.training
    with only_native_calls():
        torch.testing.assert_close(run.twice(x), net.twice(x))
        torch.testing.assert_close(run.forward(x), net(x))
        torch.testing.assert_close(pickle.loads(pickle.dumps(run))(x), net(x))
        torch.testing.assert_close(stoker.compile(run, options=SYNC)(x), net(x))

    net.forward = stoker.compile(net.forward, options=SYNC)
    twin = copy.deepcopy(net)
    twin.bias += 1
    assert list(inspect.signature(net.forward).parameters) == ["input"]
    with only_native_calls():
        torch.testing.assert_close(twin(x), net(x) + 1)
    assert (doubled.__doc__, pickle.loads(pickle.dumps(doubled))) == ("Twice x.", doubled)


def test_decorators():
    class Gain:
        factor = 3

        @stoker.compile(options=SYNC)
        def apply(self, x):
            return doubled(x) * self.factor

    with only_native_calls():
        torch.testing.assert_close(Gain().apply(torch.ones(2)), torch.full((2,), 6.0))


def test_bad_arguments_raise_at_once():
    for arguments in (
        {"dynamc": True},
        {"options": {"polcy": 1}},
        {"mode": "fast"},
        {"backend": "x"},
    ):
        with pytest.raises(stoker.StokerError):
            stoker.compile(torch.sin, **arguments)
    assert stoker.compile(torch.sin, disable=True) is torch.sin


class SetsItselfUp(nn.Module):
    scale = None

    def forward(self, x):
        if self.scale is None:
            self.scale = 3
        return x * self.scale


def test_wait_covers_a_model_that_its_first_call_changes():
    run, x = stoker.compile(SetsItselfUp()), torch.randn(3)
    run(x)
    assert stoker.wait(200)
    with only_native_calls():
        torch.testing.assert_close(run(x), x * 3)


def branching(x):
    return x.sin() if x.sum() > 0 else x.cos()


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (branching, "graph break"),
        (lambda x: x + random.uniform(1, 1), "cannot be saved|importable|Can't"),
    ],
)
def test_what_cannot_be_traced_in_the_background(function, why, warnings_given):
    run, x = stoker.compile(function), torch.rand(3)
    for _ in range(2):
        torch.testing.assert_close(run(x), function(x))
        stoker.wait(200)
    with only_native_calls():
        torch.testing.assert_close(run(x), function(x))
    [warning] = warnings_given()
    assert stoker.wait(0) and "traced in this process" in warning
    assert re.search(why, stoker.stats().graphs[0].reason)


def test_a_call_that_raises_is_not_traced():
    with pytest.raises(RuntimeError, match="size"):
        stoker.compile(torch.add)(torch.ones(2), torch.ones(3))
    assert (stoker.wait(0), stoker.stats().traces, children()) == (True, 0, [])


def test_the_faults_that_tracing_inherits():
    def update(target, source, zero):
        target.add_(1)
        return (target * source) / zero

    run = stoker.compile(update, options=SYNC, dynamic=False)
    for zero, overlap in ((0.0, False), (-0.0, False), (-0.0, True)):
        results = []
        for function in (run, update):
            pool = torch.arange(-3.0, 3)
            results.append(function(pool[:4], pool[2:] if overlap else torch.ones(4), zero))
        torch.testing.assert_close(*results, equal_nan=True)
    assert (stoker.stats().native_calls, stoker.stats().eager_calls) == (3, 0)


def test_the_limit_on_traces():
    run = stoker.compile(lambda x, k: x + len(k), options={"policy": "sync"}, recompile_limit=1)
    assert [run(torch.zeros(1), text) for text in ("a", "bb")] == [1, 2]
    assert "recompile_limit" in stoker.stats().graphs[-1].reason


@pytest.mark.slow
def test_a_warmed_home_serves_read_only_with_no_server_or_compiler(tmp_path, home):
    script, moved = tmp_path / "serve.py", tmp_path / "image"
    script.write_text(textwrap.dedent(SCRIPT))
    done = cli("run", script, "--flag")
    assert done.returncode == 0 and "under way" in done.stderr, done.stderr
    shutil.move(home, moved)
    subprocess.run(["chmod", "-R", "a-w", moved], check=True)
    before = sorted(moved.rglob("*"))
    slim = {"STOKER_HOME": moved, "STOKER_SERVER": "", "PATH": "", "CXX": "none"}
    slim |= {"STOKER_POLICY": "offline", "STOKER_STRICT": 1}
    assert run_script(SCRIPT, **slim) == [3, False, []]
    assert sorted(moved.rglob("*")) == before
    with pytest.raises(AssertionError, match=r"StokerError.*offline"):
        run_script(SCRIPT.replace("GELU", "SiLU"), **slim)
    subprocess.run(["chmod", "-R", "u+w", moved], check=True)


APP = """
import json, os, torch, stoker
net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()).eval()
run = stoker.compile(net)

@torch.no_grad()
def answer(rows):
    x = torch.randn(rows, 64)
    torch.testing.assert_close(run(x), net(x))

answer(600)

def app(environ, start):
    answer(int(environ["QUERY_STRING"]))
    start("200 OK", [])
    stats = stoker.stats()
    return [json.dumps([os.getpid(), stats.native_calls, stats.failures]).encode()]
"""


@pytest.mark.parametrize(
    ("flags", "workers"), [("--threads 4 --workers 1", 1), ("--preload --workers 2", 2)]
)
@pytest.mark.slow
def test_inside_a_web_server(tmp_path, flags, workers):
    (tmp_path / "service.py").write_text(APP)
    address, native = f"127.0.0.1:{free_port()}", set()

    def request(rows):
        try:
            response = httpx.get(f"http://{address}/?{rows}", timeout=60, trust_env=False)
        except httpx.ConnectError:
            return
        pid, native_calls, failures = response.json()
        assert not failures
        if native_calls > 5:
            native.add(pid)

    def all_native():
        assert web.poll() is None
        list(pool.map(request, range(2, 10)))
        time.sleep(0.2)
        return len(native) == workers

    command = [sys.executable, "-m", "gunicorn", "--bind", address, *flags.split(), "service:app"]
    env = {**os.environ, "HOME": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=env) as web, ThreadPoolExecutor(4) as pool:
        try:
            until(all_native, 200)
        finally:
            web.terminate()
    assert len(native) == workers


def test_an_error_in_native_code_comes_after_the_side_effects_before_it():
    def lookup(table, index):
        log.append("before")
        found = table[index] * 2
        log.append("after")
        return found

    log, table, run = [], torch.randn(3, 2), stoker.compile(lookup, options={"policy": "sync"})
    with only_native_calls():
        run(table, torch.tensor([0, 2]))
    with pytest.raises(IndexError):
        run(table, torch.tensor([0, 3]))
    assert log == ["before", "after", "before"]
