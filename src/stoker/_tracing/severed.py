"""Cutting the snapshot of a process that uses CUDA off from its GPUs.

CUDA's state does not survive a copy of the process, yet torch asks for the current device even when
its tensors are fake. So in the child, and only there, each function of CUDA's runtime and driver
starts with a jump to Python. The few that only report are answered as they were at the call. Any
other fails, and the call is then traced in its own process. torch's own code thus picks attention's
and convolution's kernels for the real device, from the properties that it had read before.

Nothing here guards the GPU. The kernel does: the child has none of the driver's descriptors, cannot
open one, and cannot write to shared memory. The pages that are changed are the child's own copies.
"""

import ctypes
import mmap
import os
import re
import struct
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stoker._errors import CallerOnlyError
from stoker._torch import patches

_LIBRARY = re.compile(r"(?m)^(\w+)-(\w+) r.xp .* (/.*/libcuda(?:rt)?[.-][^/\n]*)$")
_FUNCTION = re.compile(rb"(?<=\0)(?:__)?cu(?:da)?[A-Z]\w+(?=\0)")
# A library lists the names of its functions near its start.
_HEAD = 1 << 20
# Functions start at multiples of this, so a jump of fewer bytes never reaches the next one.
_SPACING = 16
_NOT_PERMITTED = 800
# Each says through its second argument whether a CUDA graph is being recorded on a stream.
_ABOUT_RECORDING = ("cudaStreamIsCapturing", *(f"cudaStreamGetCaptureInfo{v}" for v in ("", "_v2")))
_MESSAGE = ctypes.create_string_buffer(b"a tracer has no GPU")
# No answer needs more than the first three arguments.
_Function = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * 3)


class Severed:
    """Made at the call, by a process that has started CUDA."""

    def __init__(self) -> None:
        self.device, self.count = torch.cuda.current_device(), torch.cuda.device_count()
        # torch remembers these. Neither starts a context on another GPU.
        torch.cuda.current_stream()
        for index in range(self.count):
            torch.cuda.get_device_properties(index)
        self._refused: str | None = None
        self._functions: list[Any] = []

    def enter(self) -> None:
        """For good, in the child."""
        found = _LIBRARY.findall(Path("/proc/self/maps").read_text())
        if os.uname().machine != "x86_64" or not any("libcudart" in path for *_, path in found):
            raise CallerOnlyError("a tracer can do without the GPU only with libcudart on x86-64")
        answers: dict[str, Callable[[int, int, int], int]] = {
            "cudaGetDevice": lambda out, *_: _give(out, self.device),
            "cudaSetDevice": lambda index, *_: self._choose(ctypes.c_int(index).value),
            "cudaGetDeviceCount": lambda out, *_: _give(out, self.count),
            **dict.fromkeys(_ABOUT_RECORDING, lambda _, out, __: _give(out, 0)),
            "cuDevicePrimaryCtxGetState": lambda _, flags, on: _give(flags, 0) or _give(on, 1),
            "cudaGetLastError": lambda *_: 0,
            "cudaGetErrorName": lambda *_: ctypes.addressof(_MESSAGE),
            "cudaGetErrorString": lambda *_: ctypes.addressof(_MESSAGE),
        }
        for start, end, path in found:
            starts = _functions_of(path, code := range(int(start, 16), int(end, 16)))
            # The answers go last, since two names may be one function.
            jumps = {
                starts[name]: self._jump(answers.get(name) or partial(self._refuse, name))
                for name in sorted(starts, key=answers.__contains__)
            }
            if not _write(code, jumps):
                raise CallerOnlyError(f"a tracer cannot answer in the place of {Path(path).name}")
        # It imports sympy, which would hold the program's first call up.
        from stoker._torch import fakes

        for patch in fakes.WITHOUT_A_DEVICE:
            patches.for_good(patch)

    def check(self) -> None:
        """A trace would be of no use, since the code may have taken the failure for an answer."""
        if self._refused:
            raise CallerOnlyError(f"tracing it needs the GPU itself, for {self._refused}")

    def _choose(self, index: int) -> int:
        self.device = index
        return 0

    def _refuse(self, name: str, *_: int) -> int:
        caller = traceback.extract_stack(limit=2)[0]
        self._refused = self._refused or f"{name} in {caller.name}"
        return _NOT_PERMITTED

    def _jump(self, answer: Callable[[int, int, int], int]) -> bytes:
        """`movabs rax, address` and `jmp rax`."""
        self._functions.append(function := _Function(answer))
        return struct.pack("<2sQ2s", b"\x48\xb8", _address(function), b"\xff\xe0")


def _give(address: int, value: int) -> int:
    ctypes.c_int.from_address(address).value = value
    return 0


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _functions_of(path: str, code: range) -> dict[str, int]:
    """A library that has kernels registers them when it is imported, which needs no GPU."""
    try:
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
        with open(path, "rb") as file:
            names = {name.decode() for name in _FUNCTION.findall(file.read(_HEAD))}
    except OSError as error:
        raise CallerOnlyError(f"a tracer cannot read CUDA's library: {error}") from None
    starts = {n: _address(getattr(library, n, None)) for n in names if "__cudaRegister" not in n}
    return {name: start for name, start in starts.items() if start in code}


def _write(code: range, jumps: dict[int, bytes]) -> bool:
    def protect(rights: int) -> bool:
        return not ctypes.CDLL(None).mprotect(*map(ctypes.c_size_t, (code[0], len(code), rights)))

    if any(start % _SPACING for start in jumps) or not protect(mmap.PROT_READ | mmap.PROT_WRITE):
        return False
    for start, jump in jumps.items():
        ctypes.memmove(start, jump, len(jump))
    return protect(mmap.PROT_READ | mmap.PROT_EXEC)
