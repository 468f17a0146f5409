"""Imported once by the parent that every job for a CPU is forked from."""

import os
import traceback

from stoker._paths import runtime_dir

os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(runtime_dir() / "inductor")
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
