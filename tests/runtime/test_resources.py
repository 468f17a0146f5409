"""Nothing grows without bound: memory, threads, files and the home."""

import gc
import os
import time
import tracemalloc
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from support import forget, free_port, only_native_calls, run_script, until
from torch import nn

import stoker
from stoker._background.tasks import runner
from stoker._worker import engine

SYNC = {"policy": "sync", "strict": True}


def libraries():
    rows = Path("/proc/self/maps").read_text().splitlines()
    return {row.split()[4] for row in rows if "memfd:stoker" in row}


@pytest.mark.parametrize("options", [SYNC, SYNC | {"freeze": True}, {"policy": "off"}, {}], ids=str)
@torch.no_grad()
def test_a_dropped_model_goes_at_once_with_its_code(options):
    def held():
        gc.collect()
        return len(libraries()), psutil.Process().num_fds(), len(runner.tasks)

    before = held()
    gc.disable()
    try:
        for _ in range(3):
            net = nn.Sequential(nn.Linear(128, 128), nn.ReLU())
            run, weight = stoker.compile(net, options=options), weakref.ref(net[0].weight)
            run(torch.ones(5, 128))
            del net, run
            assert weight() is None
        stoker.wait(200)
    finally:
        gc.enable()
    until(lambda: all(now <= then for now, then in zip(held(), before)), 10)
    stats = stoker.stats()
    assert stats.native_calls + stats.eager_calls == 3 and len(stats.graphs) == 1
    assert stats.native_calls == 3 or not options.get("strict")


def test_a_model_that_was_traced_in_this_process_goes_too():
    net = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    run, weight = stoker.compile(net, options=SYNC), weakref.ref(net[0].weight)
    with only_native_calls():
        run(torch.ones(2, 4)).sum().backward()
    del net, run
    gc.collect()
    assert weight() is None


def test_a_server_that_is_down_is_not_asked_for_a_dropped_model(monkeypatch):
    monkeypatch.setenv("STOKER_SERVER", f"localhost:{free_port()}")
    stoker.compile(lambda x: x * 2.125)(torch.ones(2))
    assert not stoker.wait(200) and not runner.tasks


@pytest.mark.parametrize("grad", [False, True])
def test_a_string_that_keeps_changing(grad):
    run = stoker.compile(lambda x, text: x * len(text[:1]), recompile_limit=1)
    x = torch.ones(2, requires_grad=grad)

    def grown(first):
        before = tracemalloc.get_traced_memory()[0]
        for number in range(first, first + 1000):
            run(x, f"{number:5000}")
        stoker.wait(200)
        return tracemalloc.get_traced_memory()[0] - before

    grown(0)
    tracemalloc.start()
    try:
        grown(1000)
        assert grown(2000) < 100_000
    finally:
        tracemalloc.stop()


def test_the_cap_covers_traces_and_the_least_recently_used_go_first(home, monkeypatch):
    def traces_for(name):
        def function(x):
            return x * 2

        function.__qualname__ = name
        forget()
        with only_native_calls():
            stoker.compile(function, options=SYNC)(torch.ones(4))
        return stoker.stats().traces

    def size():
        return sum(path.stat().st_size for path in home.rglob("*") if path.is_file())

    (home / "profiles").mkdir(parents=True)
    (home / "profiles" / "mine.json").write_text("{}")
    assert [traces_for(name) for name in "aba"] == [1, 1, 0]
    # An old trace of a size that makes the next write pass the cap.
    (home / "traces" / "old").mkdir()
    (old := home / "traces" / "old" / "x.trace").write_bytes(bytes(size()))
    os.utime(old, (0, 0))
    by_use = sorted(home.glob("traces/*/*"), key=lambda path: path.stat().st_mtime)
    assert traces_for("b") == 0 and max(by_use, key=lambda path: path.stat().st_mtime) == by_use[1]
    monkeypatch.setenv("STOKER_MAX_SIZE", f"{size()}B")
    assert traces_for("c") == 1
    assert not old.exists() and (home / "profiles" / "mine.json").exists()
    assert [traces_for(name) for name in "abc"] == [0, 0, 0]


def test_old_toolchains_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "toolchains_dir", lambda: tmp_path / "toolchain")
    for hours in (0, 2, 3, 4, 5, 200):
        (folder := tmp_path / "toolchain" / str(hours)).mkdir(parents=True)
        (folder / "prelude.h.gch").touch()
        for path in (folder / "prelude.h.gch", folder):
            os.utime(path, (time.time() - hours * 3600,) * 2)
    engine._remove_old_toolchains()
    assert sorted(path.name for path in (tmp_path / "toolchain").iterdir()) == ["0", "2", "3", "4"]


@pytest.mark.slow
def test_a_failed_allocation_does_not_set_a_graph_aside():
    """Memory is short until the call has failed natively, or its weights cannot be prepared."""
    script = """
        import psutil, resource, stoker
        torch.set_num_threads(1)
        def limit(spare):
            most = psutil.Process().memory_info().vms + spare if spare else -1
            resource.setrlimit(resource.RLIMIT_AS, (most, -1))

        def natively(run, function, x):
            assert stoker.wait(200), stoker.stats()
            before = stoker.stats().native_calls
            torch.testing.assert_close(run(x), function(x))
            return stoker.stats().native_calls - before

        def sine(x):
            return x.sin()
        run, x = stoker.compile(sine, options={"policy": "sync"}), torch.ones(2**25)
        run(x)
        from stoker._fx.interpret import Uncompiled
        uncompiled = Uncompiled.__call__
        Uncompiled.__call__ = lambda *args: limit(0) or uncompiled(*args)
        for _ in range(4):
            limit(2**25)
            assert run(x)[0] == x[0].sin()
        Uncompiled.__call__ = uncompiled
        seen = [stoker.stats().eager_calls, natively(run, sine, x)]

        net, x = torch.nn.Linear(8192, 4096).requires_grad_(False), torch.zeros(4, 8192)
        run = stoker.compile(net, options={"policy": "sync", "freeze": True})
        run(x)
        net.weight.mul_(2)
        limit(2**25)
        run(x)
        limit(0)
        assert "cannot be prepared" in stoker.stats().graphs[-1].reason, stoker.stats()
        print([*seen, natively(run, net, x)])
    """
    assert run_script(script) == [4, 1, 1]
