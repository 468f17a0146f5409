"""Where this machine's toolchain lies, which is all that a job may read beside its own folder."""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from stoker._errors import BuildError
from stoker._protocol import platform

# Of an installation, only these. Its prefix may be a home folder, or hold an `etc` or a `src`.
_PARTS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "targets", "nvvm")
_SYSTEM = """
    /usr/share /nix/store /gnu/store /etc/ld.so.cache /etc/ld.so.conf /etc/ld.so.conf.d
    /etc/ld.so.preload /etc/localtime /etc/passwd /etc/group /etc/nsswitch.conf /etc/os-release
    /etc/clang /dev/zero /dev/random /dev/urandom /proc/self /proc/cpuinfo /proc/meminfo /proc/stat
    /sys/devices/system /sys/kernel/mm
"""
_FOR_A_GPU = "/sys /proc/driver /proc/devices /proc/modules /proc/sys/vm /usr/lib/wsl"
_PREFIX_VARIABLES = ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")
_PATH_VARIABLE = re.compile(r"(?!PYTHONPATH|CUDA_PATH)\w*PATH|GCC_EXEC_PREFIX|PYTHONPYCACHEPREFIX")
# An absolute path in what a compiler says that it would run.
_NAMED = re.compile(r"""(?:^|[\s"':]|-[ILB]|sysroot=|(?:PATH|GCC)=)(/[^\s"':]+)""", re.MULTILINE)


def paths(on_gpu: bool) -> set[Path]:
    """Without symbolic links. They need not exist."""
    variables = (value for name, value in os.environ.items() if _PATH_VARIABLE.fullmatch(name))
    listed = (entry for value in variables for entry in value.split(":"))
    system = _SYSTEM.split() + _FOR_A_GPU.split() * on_gpu
    found = _resolved({*system, *listed, *_python(), *(programs := set(_compiler()))})
    prefixes = {"/", "/usr", "/usr/local", "/usr/local/cuda", sys.prefix, sys.base_prefix}
    prefixes |= {os.environ.get(name, "") for name in _PREFIX_VARIABLES}
    for program in _resolved(programs | {shutil.which("nvcc") or ""}):
        prefixes |= {str(each.parent) for each in program.parents if each.name in _PARTS}
    for prefix in _resolved(prefixes):
        # A cross compiler, as conda's is, has a folder that is named for its target.
        parts = (*_PARTS, "pyvenv.cfg", *(each.name for each in prefix.glob("*-linux*")))
        found |= _resolved({str(prefix / part) for part in parts})
    return found - _resolved({"/", os.path.expanduser("~")})


def _resolved(names: set[str]) -> set[Path]:
    return {Path(os.path.realpath(name)) for name in names if name.startswith("/")}


def _python() -> Iterator[str]:
    """Not all of `sys.path`, which has the current folder and the projects of editable installs."""
    yield from (entry for entry in sys.path if any(Path(entry).glob("*.dist-info")))
    for name in ("stoker", "torch", "triton", "iree", "jaxlib"):
        if spec := importlib.util.find_spec(name):
            yield from spec.submodule_search_locations or ()


def _compiler() -> Iterator[str]:
    """Asking it sees through a wrapper."""
    with contextlib.suppress(BuildError, OSError):
        command = platform.compiler()
        yield from filter(None, map(shutil.which, command))
        asking = [*command, "-###", "-E", "-x", "c++", os.devnull]
        said = subprocess.run(asking, capture_output=True, text=True, errors="replace").stderr
        yield from _NAMED.findall(re.sub("(?m)^Configured with: .*", "", said))
