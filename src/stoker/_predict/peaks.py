"""Measuring what a datasheet would say of the device at hand."""

import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch
from msgspec.structs import replace

from stoker._hardware import catalogue
from stoker._hardware.device import Device
from stoker._predict.kernels import FRESH_BYTES


def of_cpu() -> Device:
    threads, cache = torch.get_num_threads(), _last_cache()
    peaks = {"float32": _product_rate(torch.float32, 1024 + 128 * min(threads, 16))}
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        # Without instructions for it, a dtype can be a hundred times slower.
        slow = _product_rate(dtype, 128)
        rate = slow if slow < peaks["float32"] / 20 else _product_rate(dtype, 768)
        peaks[str(dtype).removeprefix("torch.")] = rate
    source = torch.ones(int(min(max(2 * cache, 128e6), 512e6)) // 4)
    target, count = source.clone(), FRESH_BYTES // 2
    filled = _best(lambda: target[:count].fill_(1))
    return Device(
        catalogue.cpu_name(threads),
        "cpu",
        peaks,
        vector=peaks["float32"] / 2,
        bandwidth=2 * source.nbytes / _best(lambda: torch.neg(source, out=target)),
        memory=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        cache=cache,
        cores=threads,
        launch=0,
        fault=max(_best(lambda: torch.ones(count)) - filled, 0) / (4 * count),
    )


def of_gpu(device: torch.device) -> Device:
    """Where there is a datasheet, curves are shares of its figures, and so serve other GPUs too."""
    facts = torch.cuda.get_device_properties(device)
    if sheet := catalogue.datasheet_of(facts.name):
        return replace(sheet, name=facts.name, memory=facts.total_memory)
    peaks = {}
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        with contextlib.suppress(RuntimeError):
            peaks[str(dtype).removeprefix("torch.")] = _product_rate(dtype, 4096, device)
    source = torch.ones(1 << 26, device=device)
    target = source.clone()
    return Device(
        facts.name,
        "gpu",
        peaks | {"tf32": max(peaks["float16"] / 2, peaks["float32"])},
        vector=peaks["float32"] / 2,
        bandwidth=2 * source.nbytes / _best(lambda: torch.neg(source, out=target)),
        memory=facts.total_memory,
        cache=facts.L2_cache_size,
        cores=facts.multi_processor_count,
        launch=0,
    )


def _product_rate(dtype: torch.dtype, side: int, device: torch.device | None = None) -> float:
    a = torch.rand(side, side, device=device).to(dtype)
    out = torch.empty_like(a)
    return 2 * side**3 / _best(lambda: torch.mm(a, a, out=out))


def _best(action: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(6):
        began = time.perf_counter()
        if action().is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)


def _last_cache() -> int:
    sizes = [8 << 20]
    for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        if found := re.match(r"(\d+)K", path.read_text()):
            sizes.append(int(found[1]) << 10)
    return max(sizes)
