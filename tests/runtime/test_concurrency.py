"""Threads and forks."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import native, only_native_calls, run_script

import stoker


@torch.library.custom_op("stoker_tests::nap", mutates_args=())
def nap(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.001)
    return x + 1


nap.register_fake(lambda x: torch.empty_like(x))


@pytest.mark.slow
# On torch 2.11, threads that call with `dynamic=True` put each other's value of this back.
@torch._dynamo.config.patch(assume_static_by_default=True)
def test_many_threads_through_the_swap_with_a_python_operator():
    def work(x):
        return nap(x.sin()).sum(1) // 0.25, (x.long() + 9) // 2

    run = torch.compile(work, backend="stoker", dynamic=True)
    run(torch.randn(5, 7))

    def serve(number):
        x = torch.arange((number + 8) * 7.0).view(-1, 7) * 0
        while stoker.stats().native_calls < 400:
            torch.testing.assert_close(run(x), work(x))
            assert not stoker.stats().failures

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(8), timeout=200))
    assert stoker.wait(0)


def test_the_gil_is_released_during_a_native_call():
    run, x = native(lambda x: (x @ x).sin()), torch.randn(600, 600)
    run(x)
    ticks, done = [], threading.Event()

    def tick():
        while not done.wait(0.0001):
            frame = sys._current_frames()[threading.main_thread().ident]
            ticks.append((frame.f_code.co_name, frame.f_code.co_filename.rpartition("/")[2]))

    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    # No switch is forced, so the other thread runs only where this one lets go.
    sys.setswitchinterval(100)
    try:
        thread.start()
        with only_native_calls():
            for _ in range(20):
                run(x)
    finally:
        done.set()
        sys.setswitchinterval(interval)
        thread.join()
    assert ("run", "load.py") in ticks


def test_any_thread_count():
    run, x = native(lambda x: (x.sum(), x.amax(0), x.exp())), torch.rand(700, 300)
    before = torch.get_num_threads()
    try:
        for count in (1, 2, 3, 8, 33):
            torch.set_num_threads(count)
            with only_native_calls():
                torch.testing.assert_close(run(x), (x.sum(), x.amax(0), x.exp()))
    finally:
        torch.set_num_threads(before)
    assert len(stoker.stats().graphs) == 1


def test_forks_before_and_after_the_swap_and_dataloader_workers():
    source = """
        import os, signal, stoker
        torch.set_num_threads(2)
        f = lambda x: (x * 1.75).cos().sum(0)
        run, x = torch.compile(f, backend="stoker"), torch.rand(300, 500)

        def check():
            assert stoker.wait(200), stoker.stats()
            before = stoker.stats().native_calls
            torch.testing.assert_close(run(x), f(x))
            return stoker.stats().native_calls - before

        def in_child():
            if (pid := os.fork()) == 0:
                signal.alarm(220)
                os._exit(10 + check())
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) - 10

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 2
            def __getitem__(self, _):
                run(x)
                return check()

        run(x)
        seen = [in_child(), check(), in_child()]
        workers = {"num_workers": 2, "timeout": 220, "multiprocessing_context": "fork"}
        seen += [int(n) for n in torch.utils.data.DataLoader(Data(), **workers)]
        print(json.dumps(seen))
    """
    assert run_script(source) == [1] * 5


@pytest.mark.slow
def test_the_first_call_of_a_process_is_as_accurate_as_the_next():
    """On an Intel CPU, torch alone fails about one child in 70."""
    script = """
        import os, torch, stoker
        net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh())
        run, unequal = stoker.compile(net, options={"policy": "off"}), 0
        for _ in range(300):
            if not os.fork():
                x = torch.randn(600, 64)
                os._exit(not torch.equal(run(x), net(x)))
            unequal += bool(os.wait()[1])
        print(unequal)
    """
    assert run_script(script) == 0
