"""CUDA's state in this process."""

import os
from pathlib import Path
from typing import Any

import torch

# On Linux, and under WSL.
_DRIVERS = ("/dev/nvidiactl", "/dev/dxg")


def current_stream(index: int) -> int:
    """As the driver's handle. A `Stream` object would take microseconds to make."""
    return torch._C._cuda_getCurrentRawStream(index)


def facts(index: int | None) -> tuple[int, int, int, int, int]:
    """Those of a `gpus.Gpu`."""
    found: Any = torch.cuda.get_device_properties(index)
    return (
        found.major * 10 + found.minor,
        found.multi_processor_count,
        found.regs_per_multiprocessor,
        found.max_threads_per_multi_processor,
        found.shared_memory_per_block_optin,
    )


def may_see_gpus() -> bool:
    """Says so without asking the driver, after which the process could not fork."""
    has_driver = any(Path(device).exists() for device in _DRIVERS)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    return has_driver and visible and torch.backends.cuda.is_built()


def hide() -> None:
    """Have torch find no GPU from now on, and never ask the driver for one."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", PYTORCH_NVML_BASED_CUDA_CHECK="1")
