"""What `torch.compile` looks at before it runs anything compiled. Dynamo is never imported."""

import os
import sys
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace

_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._is_tracing
_fx_tracing = _symbolic_trace.is_fx_symbolic_tracing
_modules = sys.modules
# Stances that put off compiling, which stoker does anyway.
_USUAL = ("default", "eager_then_compile", "aot_eager_then_compile")
# Why a call has to run the function itself, whatever has been compiled.
EAGER = {
    "mode": "a dispatch mode was active, which has to see each operator",
    "tracing": "FX or the JIT was tracing the call",
    "forward": "forward-mode differentiation was under way, and native code has no tangents",
    "force_eager": "the stance is force_eager",
}


def unusual() -> str | None:
    """What stands in the way of a usual call: a key of EAGER, or a stance, or "force_backend"."""
    if _dispatch_modes():
        return "mode"
    if _jit_tracing() or _fx_tracing():
        return "tracing"
    if forward_ad._current_level >= 0:
        return "forward"
    dynamo: Any = _modules.get("torch._dynamo.eval_frame")
    found = dynamo and getattr(dynamo, "_stance", None)
    if found is None or found.stance in _USUAL:
        return "force_backend" if found and found.backend else None
    return str(found.stance)


def why_disabled() -> str | None:
    """Why nothing may be traced or loaded."""
    for name in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(name) == "1":
            return f"{name} is set"
    if getattr(_modules.get("torch._dynamo.config"), "disable", False):
        return "torch._dynamo.config.disable is set"
    return None
