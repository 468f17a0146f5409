"""What a host can run. Nothing here starts a compiler or imports torch."""

import functools
import mmap
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from stoker._errors import BuildError
from stoker._torch import versions

_V2 = {"cx16", "lahf_lm", "popcnt", "sse4_1", "sse4_2", "ssse3"}
_V3 = _V2 | {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# Each CPU level with its architecture and features, the lowest first.
_LEVELS: dict[str, tuple[str, set[str]]] = {
    "x86-64": ("x86_64", set()),
    "x86-64-v2": ("x86_64", _V2),
    "x86-64-v3": ("x86_64", _V3),
    "x86-64-v4": ("x86_64", _V4),
    "armv8-a": ("aarch64", set()),
}
PLATFORMS = tuple(_LEVELS)
_VERSION_TAG = re.compile(rb"\0((?:GLIBC|GLIBCXX|CXXABI)_[0-9.]+)(?=\0)")
_RUNTIME_LIBRARY = re.compile(r"/lib(?:c|m|stdc\+\+)[.-][^/]*$")


def system() -> str:
    return f"{sys.platform}-{os.uname().machine}"


@functools.cache
def host_platforms() -> tuple[str, ...]:
    """The CPU levels that this host runs, the best first."""
    try:
        with open("/proc/cpuinfo") as info:
            flags = set(next((row for row in info if row.startswith("flags")), "").split())
    except OSError:
        return ()
    machine = os.uname().machine
    return tuple(
        name
        for name, (architecture, needs) in reversed(_LEVELS.items())
        if architecture == machine and needs <= flags
    )


def same_architecture(platform: str) -> bool:
    return platform in _LEVELS and _LEVELS[platform][0] == os.uname().machine


def why_not_here() -> str | None:
    """Why this process can have no native code at all."""
    if not versions.is_supported(versions.build()):
        return f"torch {versions.build()} is untested; this stoker knows torch {versions.SUPPORTED}"
    if sys.platform != "linux" or not host_platforms():
        return "stoker builds native code only for Linux on x86-64 and Arm"
    return None


def runtime_needs(library: bytes) -> tuple[str, ...]:
    """The C and C++ runtime versions that a shared library links against."""
    return tuple(sorted({tag.decode() for tag in _VERSION_TAG.findall(library)}))


@functools.cache
def runtime_provides(tag: str) -> bool:
    """Whether the C or C++ runtime that this process has loaded defines a symbol version."""
    # The likeliest library goes first, since searching the whole of another holds the GIL.
    for path in sorted(_runtime_libraries(), reverse="XX" in tag):
        try:
            with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                if data.find(b"\0" + tag.encode() + b"\0") >= 0:
                    return True
        except OSError:
            # Replaced by an upgrade since it was loaded. The dynamic loader has the last word.
            return True
    return False


@functools.cache
def _runtime_libraries() -> list[str]:
    mapped = {row.partition("/")[2] for row in Path("/proc/self/maps").read_text().splitlines()}
    return [f"/{path}" for path in mapped if _RUNTIME_LIBRARY.search(path)]


def compiler() -> list[str]:
    """The command of this machine's C++ compiler. Only a worker runs it."""
    command = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    if shutil.which(command[0]) is None:
        raise BuildError(
            f"the server has no C++ compiler ({command[0]} was not found); install g++ or set CXX"
        )
    return command
