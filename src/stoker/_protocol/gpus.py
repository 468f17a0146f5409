"""GPUs as a key names them, and what a worker needs to build for one. Nothing here starts CUDA or
imports torch."""

import functools
import importlib.util
import os
import re
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

from stoker._errors import FormatError, SettingError
from stoker._torch import versions

# In place of a GPU, this sends a CPU graph along the route of a GPU's, so that the route can be
# tested without a CUDA build of torch. Only tests and scripts/check-gpu set `rehearsing`.
REHEARSAL = "cpu"
rehearsing = False
# Triton compiles for nothing older, and the newest leaves room for what is to come.
_CAPABILITIES = range(70, 200)
_NUMBER = "([1-9][0-9]{0,7})"
_DESCRIPTION = re.compile(
    f"sm_{_NUMBER} processors={_NUMBER} registers={_NUMBER} threads={_NUMBER} shared={_NUMBER}"
)


class Gpu(NamedTuple):
    """All that code generation may know of a device. Its text is a part of the key.

    The name and the memory are left out, so that models which differ only in those share code.
    """

    # 90 for 9.0.
    capability: int
    processors: int
    # Of each multiprocessor.
    registers: int
    threads: int
    # The most bytes of shared memory that one block can have.
    shared: int

    def __str__(self) -> str:
        return "sm_{} processors={} registers={} threads={} shared={}".format(*self)

    @classmethod
    def parse(cls, text: str) -> "Gpu":
        if found := _DESCRIPTION.fullmatch(text):
            return cls(*map(int, found.groups()))
        raise FormatError(f"{text[:80]!r} does not describe a GPU")


def capability_of(gpu: str) -> str:
    """Of a key's GPU, such as "sm_90". It decides which workers can build."""
    return gpu.partition(" ")[0]


def capabilities(name: str, typed: str) -> tuple[str, ...]:
    """From a list as people write it, such as "8.0, sm_90"."""
    found = set()
    for word in re.split(r"[,;\s]+", typed.strip(",; \t\r\n")):
        match = re.fullmatch(r"(?ai)(?:sm|compute)?[_-]?(\d{1,2})\.?(\d)[af]?(?:\+ptx)?", word)
        if not match or (number := int(match[1] + match[2])) not in _CAPABILITIES:
            raise SettingError(
                f"{name} is {word!r:.80}; give a compute capability of 7.0 or more, such as 9.0 for"
                " an H100. `nvidia-smi --query-gpu=compute_cap --format=csv` prints a GPU's"
            )
        found.add(f"sm_{number}")
    return tuple(sorted(found))


def dotted(capability: str) -> str:
    """As NVIDIA writes it, and as `--gpu` takes it."""
    return re.sub(r"sm_(\d+)(\d)", r"\1.\2", capability)


def are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


@functools.cache
def present() -> tuple[str, ...]:
    """The capabilities of this machine's GPUs."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(sorted({f"sm_{row.replace('.', '')}" for row in listed.stdout.split()}))


def triton_folder() -> Path | None:
    """Where Triton keeps NVIDIA's assembler and the driver's header."""
    spec = importlib.util.find_spec("triton")
    return Path(spec.origin).parent / "backends/nvidia" if spec and spec.origin else None


@functools.cache
def lack(tunes: bool) -> str | None:
    """What this machine needs before it can build for a GPU, and with `tunes` run kernels on it."""
    if not versions.has_cuda():
        return f"a CUDA build of torch, the same as its clients', in place of {versions.build()}"
    if (folder := triton_folder()) is None:
        return "Triton; run pip install 'stoker[gpu]'"
    assembler = Path(os.environ.get("TRITON_PTXAS_PATH") or folder / "bin/ptxas")
    for path in (assembler, folder / "include/cuda.h"):
        if not path.exists():
            return f"{path}, which is a part of Triton's wheel on PyPI; install that again"
    if tunes and not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return "Python.h, which Triton compiles against; install python3-dev"
    return None
