"""The C++ compiler, with a precompiled header and objects that outlive each job."""

import contextlib
import functools
import os
import shlex
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import filelock
import torch

from stoker._errors import BuildError
from stoker._kernels import library
from stoker._paths import toolchains_dir, write_atomically
from stoker._protocol.key import digest
from stoker._protocol.platform import PLATFORMS, compiler
from stoker._targets import shared
from stoker._targets.inductor.faults.apply import GENERATED_FLAGS
from stoker._torch import versions
from stoker._torch.inductor.source import DEFINES, NATIVE

_SOURCES = library.SOURCES | {path.name: path for path in sorted(NATIVE.iterdir())}
_TORCH = Path(torch.__file__).parent
# No fast-math flag: they change results, and one sets flush-to-zero in the process that loads.
_FLAGS = (
    "-std=c++20 -O3 -DNDEBUG -fPIC -fopenmp -w -fvisibility=hidden -fno-trapping-math"
    " -ffp-contract=off -fno-tree-loop-vectorize -ffunction-sections -I."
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
_HELPERS = ("search.o", "spares.o", "growth.o", "marks.o", "guards.o")
_RUNTIME = ("runtime.o", *_HELPERS)
# Each shared library's objects, and what it is linked with.
_SHARED_LIBRARIES = {
    "runtime.so": (("runtime.o",), (*_LINKING, *_LIBRARIES)),
    "helpers.so": (_HELPERS, (*_LINKING, *_LIBRARIES)),
    "product.so": (tuple(f"{name}.o" for name in library.PRODUCT), ("-shared",)),
    "rounded.so": (tuple(f"{name}.o" for name in library.PRODUCT + library.ROUNDED), ("-shared",)),
}
# All that is made once for a compiler and platform, with the compiler's arguments for it.
_PRODUCTS = {
    "prelude.h.gch": (*GENERATED_FLAGS, "-x", "c++-header", "prelude.h"),
    **{
        # A kernel stands in for a BLAS, which fuses multiplications and additions too.
        name: (*["-ffp-contract=fast"] * (name not in _RUNTIME), "-c", source)
        for source, path in _SOURCES.items()
        if path.suffix == ".cpp" and (name := f"{path.stem}.o")
    },
    **{name: (*objects, *flags) for name, (objects, flags) in _SHARED_LIBRARIES.items()},
}
# A kit that is in use is marked so this often, or it would be removed.
_MARK_SECONDS = 600


def compile_library(source: str, platform: str, packs: bool) -> bytes:
    """Builds in the current folder. Its paths stay out of the library, which is reproducible."""
    objects = (*(f"{name}.o" for name in library.needed_by(source, packs)), "runtime.o")
    folder = _with(platform, "prelude.h.gch", *objects)
    Path("graph.cpp").write_text(source)
    _run(
        *_flags(platform),
        *GENERATED_FLAGS,
        *(f"-I{folder}", f"-ffile-prefix-map={folder}=.", "graph.cpp"),
        *(str(folder / name) for name in objects),
        *(*_LINKING, _WRAPPING, *_LIBRARIES, "-o", "graph.so"),
    )
    return Path("graph.so").read_bytes()


def compile_launcher(source: str, platform: str, gpu_headers: Path | None) -> bytes:
    """The code for a GPU, without the runtime. A symbol that torch lacks fails here."""
    folder = _with(platform, "prelude.h.gch")
    Path("graph.cpp").write_text(source)
    _run(
        *_flags(platform),
        *GENERATED_FLAGS,
        *(f"-I{folder}", f"-ffile-prefix-map={folder}=.", "graph.cpp", *_LINKING, "-Wl,-z,defs"),
        *(("-idirafter", str(gpu_headers), "-ltorch_cuda", "-ldl") if gpu_headers else ()),
        *("-ltorch_cpu", "-lc10", "-o", "graph.so"),
    )
    return Path("graph.so").read_bytes()


def runtime_library(platform: str) -> bytes:
    """The runtime without a graph, which launches those that are built for a GPU."""
    return _library(platform, "runtime.so").read_bytes()


def helper_library(platform: str) -> bytes:
    """The code that guards and storages use. They outlive any graph, so it is never unloaded."""
    return _library(platform, "helpers.so").read_bytes()


def timed_library(platform: str, has_fewer_bits: bool) -> Path:
    """The matrix product alone, for this worker to load."""
    return _library(platform, "rounded.so" if has_fewer_bits else "product.so")


@functools.cache
def kit(platform: str) -> Path:
    """The folder for what is made once for this compiler and platform."""
    if platform not in PLATFORMS:
        raise BuildError(f"{platform[:80]!r} is not a platform")
    sources = [path.read_text() for path in _SOURCES.values()]
    flags = (*(word for word in compiler() if word.startswith("-")), *_flags(platform))
    identity = repr((_run("--version"), versions.build(), flags, GENERATED_FLAGS, sources))
    return toolchains_dir() / digest(identity.encode())[:16]


def _library(platform: str, name: str) -> Path:
    _with(platform, *_SHARED_LIBRARIES[name][0])
    return _with(platform, name) / name


def _with(platform: str, *products: str) -> Path:
    """The kit, once it has these."""
    folder = kit(platform)
    is_whole = all((folder / product).exists() for product in products)
    if not is_whole or time.time() - folder.stat().st_mtime > _MARK_SECONDS:
        _make(platform, products)
    return folder


@shared.trusted
def _make(platform: str, products: Sequence[str]) -> None:
    folder, recipes = kit(platform), {product: _PRODUCTS[product] for product in products}
    for name, path in _SOURCES.items():
        if not (folder / name).exists():
            write_atomically(folder / name, path.read_bytes())
    folder.touch()
    # A lock for each product lets jobs that start together share the work out.
    for wait in (0, -1):
        for product, arguments in recipes.items():
            lock = filelock.FileLock(folder / f"{product}.lock", timeout=wait)
            with contextlib.suppress(filelock.Timeout), lock:
                if not (folder / product).exists():
                    _run(*_flags(platform), *arguments, "-o", f"{product}.partial", folder=folder)
                    os.replace(folder / f"{product}.partial", folder / product)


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
