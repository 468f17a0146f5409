"""Imported once by the parent that every job is forked from."""

import os
import traceback

from stoker._paths import runtime_dir

os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(runtime_dir() / "inductor")
# Asking for a GPU in the usual way would make the parent unfit to fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
try:
    import torch

    # A process that has run a parallel kernel cannot fork safely.
    torch.set_num_threads(1)

    from stoker._targets.inductor import build

    build.warm_up()
except Exception:
    # Each job meets the same fault, and reports it to its client.
    traceback.print_exc()
