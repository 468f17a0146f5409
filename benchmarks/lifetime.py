"""Probes of the client over a model's life: the calls around its swap, and what it leaves."""

import ctypes
import statistics
import threading
import time
from collections.abc import Callable

import psutil
import torch
from torch import nn

import stoker
from benchmarks import models
from benchmarks.probes import clock, compiler, main


@torch.no_grad()
def swap(name: str, contender: str, threads: int) -> float:
    """The slowest of back-to-back calls from the code's arrival on, over the median eager call.
    If the local store has the code but no verdict, the first call is also the check. For the
    contender `eager` it is the slowest of 30 more calls, which shows the machine's noise."""
    torch.set_num_threads(threads)
    workload = models.load(name)

    def seconds(call: Callable[[], object]) -> float:
        began = clock()
        call()
        return clock() - began

    eager = [seconds(workload.compiled(compiler("eager"))) for _ in range(15)]
    call, times = workload.compiled(compiler(contender)), []
    if contender == "eager":
        return max(seconds(call) for _ in range(30)) / statistics.median(eager)
    first = seconds(call)
    if stoker.stats().native_calls:
        times.append(first)
    while (stats := stoker.stats()).native_calls < 5:
        assert not stats.failures and not stats.builds, stats
        if stats.remote_hits or stats.local_hits:
            times.append(seconds(call))
        else:
            time.sleep(0.001)
    return max(times) / statistics.median(eager)


@torch.no_grad()
def dropped(options: dict[str, object]) -> list[list[float]]:
    """Megabytes, threads and open files after 10 and 100 models of 34 MB have come and gone."""
    found, process = [], psutil.Process()
    for number in range(1, 101):
        net = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048)).eval()
        run, x = stoker.compile(net, options=options), torch.randn(4, 2048)
        for _ in range(2):
            run(x)
            stoker.wait()
        del net, run
        if number in (10, 100):
            time.sleep(0.1)
            # The allocator keeps a few freed blocks, which are no one's.
            ctypes.CDLL(None).malloc_trim(0)
            found.append(
                [process.memory_info().rss / 1e6, threading.active_count(), process.num_fds()]
            )
    assert stoker.stats().native_calls >= 100 or options.get("policy") == "off"
    return found


if __name__ == "__main__":
    main(globals())
