"""Imported once by the parent that every job which needs no GPU is forked from."""

import compileall
import os
import sys
import traceback

from stoker import _targets
from stoker._paths import runtime_dir

os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(runtime_dir() / "inductor")
if not sys.dont_write_bytecode:
    # A job cannot save the bytecode of what only it imports.
    compileall.compile_dir(_targets.__path__[0], quiet=2)
try:
    import torch

    from stoker._torch import cuda

    # A process that has started CUDA, or run a parallel kernel, cannot fork safely.
    cuda.hide()
    torch.set_num_threads(1)

    from stoker._targets.inductor import build

    build.warm_up()
except Exception:
    # Each job meets the same fault, and reports it to its client.
    traceback.print_exc()
