"""The C++ compiler, with a precompiled header and runtime that outlive each job."""

import functools
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import filelock
import torch

from stoker._errors import BuildError
from stoker._graph.key import digest
from stoker._graph.platform import compiler, torch_build
from stoker._paths import runtime_dir

_HERE = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_SOURCES = ("abi.h", "prelude.h", "runtime.cpp")
# No fast-math flag: they change results, and one sets flush-to-zero in the process that loads.
_FLAGS = (
    "-std=c++20 -O3 -DNDEBUG -fPIC -fopenmp -w -fvisibility=hidden -fno-trapping-math"
    " -ffp-contract=off -fno-tree-loop-vectorize -ffunction-sections -DTORCH_INDUCTOR_CPP_WRAPPER"
    " -DSTANDALONE_TORCH_HEADER -DC10_USING_CUSTOM_GENERATED_MACROS"
)
_CAPABILITIES = {
    "x86-64-v3": "-DCPU_CAPABILITY_AVX2",
    "x86-64-v4": "-DCPU_CAPABILITY_AVX512",
    "armv8-a": "-DCPU_CAPABILITY_NEON -DAT_BUILD_ARM_VEC256_WITH_SLEEF",
}


def compile_library(source: str, platform: str) -> bytes:
    """Builds in the current folder. Its paths stay out of the library, which is reproducible."""
    kit = prepare(platform)
    Path("graph.cpp").write_text(source)
    _run(
        *_flags(platform),
        *(f"-I{kit}", f"-ffile-prefix-map={kit}=.", "graph.cpp", str(kit / "runtime.o")),
        *("-shared", "-s", "-Wl,--gc-sections", "-o", "graph.so"),
        *(f"-L{_TORCH / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"),
    )
    return Path("graph.so").read_bytes()


def prepare(platform: str) -> Path:
    """The folder with the header and runtime for this compiler and platform, made on first use."""
    sources = [(_HERE / name).read_text() for name in _SOURCES]
    identity = repr((_run("--version"), torch_build(), _flags(platform), sources))
    kit = runtime_dir() / "toolchain" / digest(identity.encode())[:16]
    kit.mkdir(parents=True, exist_ok=True)
    products = {
        "prelude.h.gch": ("-x", "c++-header", "prelude.h"),
        "runtime.o": ("-c", "runtime.cpp"),
    }
    # A lock for each product lets two jobs that start together make one each.
    for wait in (0, -1):
        for product, arguments in products.items():
            try:
                with filelock.FileLock(kit / f"{product}.lock", timeout=wait):
                    _make(kit, product, *_flags(platform), *arguments)
            except filelock.Timeout:
                continue
    return kit


def _make(kit: Path, product: str, *arguments: str) -> None:
    for name in _SOURCES:
        if not (kit / name).exists():
            shutil.copy(_HERE / name, kit / f"{name}.{os.getpid()}")
            os.replace(kit / f"{name}.{os.getpid()}", kit / name)
    if not (kit / product).exists():
        _run(*arguments, "-o", f"{product}.partial", folder=kit)
        os.replace(kit / f"{product}.partial", kit / product)


@functools.cache
def _flags(platform: str) -> tuple[str, ...]:
    return (
        *_FLAGS.split(),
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
