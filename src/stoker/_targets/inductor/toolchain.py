"""The C++ compiler, with a precompiled header and objects that outlive each job."""

import contextlib
import functools
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import filelock
import torch

from stoker._errors import BuildError
from stoker._paths import runtime_dir, write_atomically
from stoker._protocol.key import digest
from stoker._protocol.platform import compiler
from stoker._targets.inductor.faults.apply import GENERATED_FLAGS
from stoker._torch import versions
from stoker._torch.inductor.source import DEFINES, NATIVE

_SOURCES = sorted([*Path(__file__).with_name("native").iterdir(), *NATIVE.iterdir()])
_TORCH = Path(torch.__file__).parent
# The source files of each kernel. One is compiled when a graph first calls it.
_KERNELS = {
    **dict.fromkeys(("linear", "convolve"), ("layers",)),
    "attend": ("attention", "decoding"),
    "recur": ("recurrent",),
}
# No fast-math flag: they change results, and one sets flush-to-zero in the process that loads.
_FLAGS = (
    "-std=c++20 -O3 -DNDEBUG -fPIC -fopenmp -w -fvisibility=hidden -fno-trapping-math"
    " -ffp-contract=off -fno-tree-loop-vectorize -ffunction-sections"
)
_LINKING = ("-shared", "-s", "-Wl,--gc-sections", f"-L{_TORCH / 'lib'}")
# See runtime.cpp.
_WRAPPING = "-Wl,--wrap=aoti_torch_get_data_ptr"
_LIBRARIES = ("-ltorch_python", "-ltorch_cpu", "-lc10")
_CAPABILITIES = {
    "x86-64-v3": "-DCPU_CAPABILITY_AVX2",
    "x86-64-v4": "-DCPU_CAPABILITY_AVX512",
    "armv8-a": "-DCPU_CAPABILITY_NEON -DAT_BUILD_ARM_VEC256_WITH_SLEEF",
}


def compile_library(source: str, platform: str, has_fewer_bits: bool) -> bytes:
    """Builds in the current folder. Its paths stay out of the library, which is reproducible."""
    called = {f for name, files in _KERNELS.items() if f"stoker::{name}(" in source for f in files}
    objects = _objects([*_product(has_fewer_bits), *sorted(called)] if called else [])
    objects["runtime.o"] = ("-c", "runtime.cpp")
    header = (*GENERATED_FLAGS, "-x", "c++-header", "prelude.h")
    folder = _make(platform, {"prelude.h.gch": header, **objects})
    Path("graph.cpp").write_text(source)
    _run(
        *_flags(platform),
        *GENERATED_FLAGS,
        *(f"-I{folder}", f"-ffile-prefix-map={folder}=.", "graph.cpp"),
        *(str(folder / name) for name in objects),
        *(*_LINKING, _WRAPPING, *_LIBRARIES, "-o", "graph.so"),
    )
    return Path("graph.so").read_bytes()


def runtime_library(platform: str) -> bytes:
    """The runtime without a graph, which launches those that are built for a GPU."""
    _make(platform, {"runtime.o": ("-c", "runtime.cpp")})
    folder = _make(platform, {"runtime.so": ("runtime.o", *_LINKING, *_LIBRARIES)})
    return (folder / "runtime.so").read_bytes()


def storage_library(platform: str) -> bytes:
    """The code that storages point to. They outlive any graph, so a client never unloads it."""
    objects = {f"{name}.o": ("-c", f"{name}.cpp") for name in ("growth", "marks")}
    _make(platform, objects)
    folder = _make(platform, {"storages.so": (*objects, *_LINKING, *_LIBRARIES)})
    return (folder / "storages.so").read_bytes()


def timed_library(platform: str, has_fewer_bits: bool) -> Path:
    """The matrix product alone, for this worker to load."""
    files = _product(has_fewer_bits)
    objects, name = _objects(files), f"{files[-1]}.so"
    _make(platform, objects)
    return _make(platform, {name: ("-shared", *objects)}) / name


@functools.cache
def kit(platform: str) -> Path:
    """The folder for what is made once for this compiler and platform, with the sources in it."""
    sources = [path.read_text() for path in _SOURCES]
    identity = repr(
        (_run("--version"), versions.build(), _flags(platform), GENERATED_FLAGS, sources)
    )
    folder = runtime_dir() / "toolchain" / digest(identity.encode())[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for path in _SOURCES:
        if not (folder / path.name).exists():
            write_atomically(folder / path.name, path.read_bytes())
    return folder


def _product(has_fewer_bits: bool) -> list[str]:
    return ["panels", "product", *["rounded"] * has_fewer_bits]


def _objects(kernels: Sequence[str]) -> dict[str, Sequence[str]]:
    # These stand in for a BLAS, which fuses multiplications and additions too.
    return {f"{name}.o": ("-ffp-contract=fast", "-c", f"{name}.cpp") for name in kernels}


def _make(platform: str, products: Mapping[str, Sequence[str]]) -> Path:
    folder = kit(platform)
    # A lock for each product lets jobs that start together share the work out.
    for wait in (0, -1):
        for product, arguments in products.items():
            lock = filelock.FileLock(folder / f"{product}.lock", timeout=wait)
            with contextlib.suppress(filelock.Timeout), lock:
                if not (folder / product).exists():
                    _run(*_flags(platform), *arguments, "-o", f"{product}.partial", folder=folder)
                    os.replace(folder / f"{product}.partial", folder / product)
    return folder


@functools.cache
def _flags(platform: str) -> tuple[str, ...]:
    return (
        *_FLAGS.split(),
        *DEFINES.split(),
        *_CAPABILITIES.get(platform, "").split(),
        f"-march={platform}",
        f"-I{_TORCH / 'include'}",
        f"-ffile-prefix-map={_TORCH}=torch",
    )


def _run(*arguments: str, folder: Path | None = None) -> str:
    command = [*compiler(), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        print(shlex.join(command), done.stderr, sep="\n")
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        cause = errors[0] if errors else f"exit status {done.returncode}"
        raise BuildError(f"the C++ compiler failed: {cause}")
    return done.stdout
