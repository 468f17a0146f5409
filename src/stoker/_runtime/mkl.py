"""Keeps a race in MKL out of the first uncompiled call (pytorch/pytorch#188792)."""

import functools

import torch


@functools.cache
def settle() -> None:
    """If two threads make a process's first call of `tanh`, `exp` and the like, one of them can get
    a kernel of low accuracy. One earlier call of any of them, on one thread, prevents it."""
    torch.ones(1, dtype=torch.float32, device="cpu").sqrt()
