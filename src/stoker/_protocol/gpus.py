"""What a worker needs for CUDA graphs. Nothing here starts CUDA or imports torch."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from stoker._torch import versions

# In place of a capability, this sends a CPU graph along the route of a GPU's, so that the route can
# be tested without one. Only tests and scripts/check-gpu set `rehearsing`.
REHEARSAL = "cpu"
rehearsing = False


@functools.cache
def present() -> tuple[str, ...]:
    """The capabilities of this machine's GPUs."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(sorted({f"sm_{row.replace('.', '')}" for row in listed.stdout.split()}))


@functools.cache
def lack() -> str | None:
    """What this machine needs beside a GPU before it can build for one."""
    if not versions.has_cuda():
        return f"a CUDA build of torch, in place of {versions.build()}"
    if importlib.util.find_spec("triton") is None:
        return "Triton; run pip install triton"
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return "Python.h, which Triton compiles against; install python3-dev"
    # torch looks for the toolkit in this order.
    nvcc = shutil.which("nvcc")
    given = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    home = Path(given or (Path(nvcc).parents[1] if nvcc else "/usr/local/cuda"))
    if not [*home.glob("include/cuda.h"), *home.glob("targets/*/include/cuda.h")]:
        return f"the CUDA toolkit, which is not in {home}; install it, or set CUDA_HOME"
    return None
