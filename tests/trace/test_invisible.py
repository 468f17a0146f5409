"""Tracing harms nothing in the user's process or outside it, and an accident is no verdict."""

import mmap
import os
import runpy
import signal
import socket
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
from support import finish, only_native_calls, run_script, start_script, until
from torch import nn

import stoker
from stoker._background import children
from stoker._background.tasks import COMPUTE, Task, runner
from stoker._call.decision import Situation, decide
from stoker._tracing import findings, scheduler, tracer
from stoker._tracing.record import Break

X = torch.linspace(-1, 1, 8).view(2, 4)
NET = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).requires_grad_(False)


def in_a_child(work):
    child = children.Child(lambda _: work())
    child.tell(None)
    return child.answer(60)


def test_a_child_can_touch_nothing(tmp_path):
    def refused():
        found = []
        for attempt in attempts:
            try:
                attempt()
            except OSError:
                found.append(True)
        small[:4] = b"lost"
        return found, path.read_text()

    (path := tmp_path / "file").write_text("kept")
    small, (ours, theirs) = mmap.mmap(-1, 4096), socket.socketpair()
    with ours, theirs, open(path, "r+b", buffering=0) as file:
        ours.send(b"request")
        attempts = [
            *(lambda: path.write_text("lost"), path.unlink, lambda: path.chmod(0)),
            *(lambda: file.write(b"lost"), lambda: file.read(2), (tmp_path / "new").mkdir),
            *(lambda: theirs.recv(9), lambda: theirs.send(b"lost"), socket.socket),
            lambda: os.kill(parent, 0),
        ]
        parent = os.getpid()
        assert in_a_child(refused) == ([True] * len(attempts), "kept")
        assert (theirs.recv(9), file.read(), small[:4]) == (b"request", b"kept", bytes(4))
    large = mmap.mmap(-1, 1 << 24)
    with pytest.raises(children.Accident, match="crashed"):
        in_a_child(lambda: large.write(b"lost"))
    assert large[:4] == bytes(4)


def test_the_program_notices_no_process_of_stokers(embedded):
    script = """
        import os, signal, stoker, subprocess, threading
        events, local = [], threading.local()
        class Noisy:
            def __del__(self):
                threading.Event().wait()
        def idle():
            local.value = Noisy()
            threading.Event().wait()
        threading.Thread(target=idle, daemon=True).start()
        own = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        signal.signal(signal.SIGCHLD, lambda *_: events.append("signal"))
        os.register_at_fork(before=lambda: events.append("fork"))
        (waiter := threading.Thread(target=lambda: events.append(os.wait()[0]))).start()
        run = stoker.compile(torch.sin)
        run(torch.arange(4.0))
        assert stoker.wait(200), stoker.stats()
        run(torch.arange(4.0))
        print(json.dumps([events, stoker.stats().native_calls]), flush=True)
        os._exit(0)
    """
    assert run_script(script) == [[], 1]


def test_exit_is_quiet_and_leaves_the_trace_for_the_next_run(home):
    script = """
        import stoker, time
        stoker.compile(torch.cos)(torch.arange(4.0))
        while "being traced" not in repr(stoker.stats()):
            time.sleep(0.01)
        stoker.compile(torch.tan)(torch.arange(4.0))
        print(stoker.stats().traces)
    """
    process = start_script(script)
    assert process.communicate(timeout=100) == ("0\n", "") and not process.returncode
    until(lambda: list(home.glob("traces/*/*.trace")))
    again = "import stoker\nrun = stoker.compile(torch.cos, options={'policy': 'sync'})\n"
    again += "run(torch.arange(4.0))\nprint([stoker.stats().traces, stoker.stats().native_calls])"
    assert finish(start_script(again)) == [0, 1]


def test_another_thread_holds_torchs_generator():
    def draw():
        while not stop.is_set():
            torch.randn(20_000_000)

    stop, run = threading.Event(), stoker.compile(NET)
    (thread := threading.Thread(target=draw)).start()
    time.sleep(0.05)
    run(X)
    stop.set(), thread.join()
    assert stoker.wait(200), stoker.stats()
    with only_native_calls():
        torch.testing.assert_close(run(X), NET(X))


def test_a_fork_waits_until_background_work_is_between_kernels():
    def work():
        while not stop.is_set():
            inside.append(True)
            time.sleep(0.02)
            sum(range(200_000))
            inside.pop()
            runner.give_way()

    inside, stop = [], threading.Event()
    runner.add(Task(COMPUTE, None, work, ""))
    runner.start()
    try:
        for _ in range(5):
            until(lambda: inside)
            if not (pid := os.fork()):
                os._exit(len(inside))
            assert os.waitpid(pid, 0)[1] == 0
    finally:
        stop.set()


def killed(*_):
    os._exit(9)


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (killed, "crashed"),
        (lambda *_: threading.Event().wait(), "hung"),
        (lambda *_: all(iter(lambda: 1, 0)), "hung"),
        (lambda *_: bytearray(2 * children.MAX_MEMORY), "memory"),
    ],
)
def test_an_accident_is_tried_again(fault, why, monkeypatch, warnings_given):
    monkeypatch.setattr(children, "_SLEEP_SECONDS", 0.6)
    monkeypatch.setattr(children, "_SPIN_SECONDS", 0.6)
    monkeypatch.setattr(findings, "_REST", 0)
    run = stoker.compile(NET)
    with mock.patch.object(tracer, "trace", fault):
        for failures in (0, 0, 1):
            torch.testing.assert_close(run(X), NET(X))
            assert not stoker.wait(60) and stoker.stats().failures == failures
            assert why in stoker.stats().graphs[0].reason
    assert not [each for each in psutil.Process().children() if "serve" not in each.cmdline()]
    run(X)
    assert stoker.wait(200) and len(warnings_given()) == 1
    with only_native_calls():
        torch.testing.assert_close(run(X), NET(X))


def test_a_slow_tracer_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(scheduler, "_TURN_SECONDS", 0.5)
    monkeypatch.setattr(children, "_SPIN_SECONDS", 600)
    with mock.patch.object(tracer, "trace", lambda *_: all(iter(lambda: 1, 0))):
        (stuck := stoker.compile(torch.sin))(X)
    [spinning], run = scheduler.snapshots(), stoker.compile(NET)
    run(X)
    until(lambda: run(X) is not None and stoker.stats().native_calls)
    assert not spinning.done
    os.kill(spinning.child.pid, signal.SIGKILL)
    until(lambda: "Killed" in repr(stoker.stats()))
    torch.testing.assert_close(stuck(X), X.sin())


def test_no_thread_can_start():
    run, refusal = stoker.compile(NET), RuntimeError("can't start new thread")
    with mock.patch.object(threading.Thread, "start", side_effect=refusal):
        torch.testing.assert_close(run(X), NET(X))
        assert stoker.wait(200)
        with only_native_calls():
            torch.testing.assert_close(run(X), NET(X))


def test_an_argument_that_cannot_be_looked_at():
    class Shy:
        @property
        def __dict__(self):
            raise KeyError

    assert torch.equal(stoker.compile(lambda x, _: x * 2)(X, Shy()), X * 2)
    assert stoker.stats().failures == 1 and "could not be looked at" in repr(stoker.stats())


SOURCE = """
import torch
GAIN = 2

def whole(x):
    return NET(x) * GAIN

@torch.no_grad()
def broken(x):
    print(end="")
    return NET(x) * GAIN
"""


@pytest.mark.parametrize("name", ["whole", "broken"])
def test_no_call_waits_for_a_function_from_runpy_or_under_a_decorator(name, tmp_path):
    (tmp_path / "app.py").write_text(SOURCE)
    function = runpy.run_path(tmp_path / "app.py", {"NET": NET})[name]
    scope, run = getattr(function, "__wrapped__", function).__globals__, stoker.compile(function)
    for scope["GAIN"] in (2, 3):
        for _ in range(2):
            run(X), stoker.wait(200)
        with only_native_calls():
            torch.testing.assert_close(run(X), NET(X) * scope["GAIN"])
    assert "in this process" not in repr(stoker.stats())


@pytest.mark.parametrize("reads", [False, True])
def test_a_hook_that_collects(reads):
    def collect(_, args, result):
        seen.append((len(seen) * reads if reads else 0, result))

    net, seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).requires_grad_(False), []
    net[1].register_forward_hook(collect)
    run = stoker.compile(net, options={"policy": "sync"})
    for _ in range(8):
        run(X)
    torch.testing.assert_close(seen, [(at * reads, net[0](X).tanh()) for at in range(8)])
    assert stoker.stats().native_calls >= 8 and stoker.stats().traces <= 1 + 3 * reads
    assert ("each call changes" in repr(stoker.stats())) == reads


def test_unrelated_models_of_one_class_keep_their_sizes_fixed():
    for rows in (2, 3):
        net = nn.Sequential(*(nn.Tanh() for _ in range(rows)))
        with only_native_calls():
            stoker.compile(net, options={"policy": "sync"})(torch.randn(rows, 4))
    assert [graph.inputs for graph in stoker.stats().graphs] == ["float32[2, 4]", "float32[3, 4]"]


WITH_MODULES, ALONE = Break("a print", True, {}), Break("a print", False, {})


@pytest.mark.parametrize(
    ("situation", "action"),
    [
        ({}, "trace"),
        ({"broken": WITH_MODULES, "stance": "fail_on_recompile", "traces": 99}, "python"),
        ({"broken": ALONE}, "excused"),
        ({"broken": WITH_MODULES, "no_child": "CUDA"}, "caller"),
        ({"in_caller": "subclasses", "traces": 99}, "caller"),
        ({"untraceable": "wrong", "no_child": "CUDA"}, "later"),
        ({"better_eager": "twice"}, "excused"),
        ({"stance": "fail_on_recompile"}, "raise"),
        ({"stance": "eager_on_recompile"}, "excused"),
        ({"traces": 2, "limit": 2}, "failed"),
        ({"traces": 31}, "trace"),
        ({"is_resting": True}, "later"),
    ],
)
def test_the_decision(situation, action):
    assert decide(Situation(**situation)).action == action
