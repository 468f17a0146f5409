"""What `torch.compile` looks at before it runs anything compiled. Dynamo is never imported."""

import os
import sys
from typing import Any

import torch
from torch.fx import _symbolic_trace

_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._is_tracing
_modules = sys.modules
# Stances that put off compiling, which stoker does anyway.
_USUAL = ("default", "eager_then_compile", "aot_eager_then_compile")


def why_eager() -> str | None:
    """Why this call has to run the function itself, whatever has been compiled."""
    if _dispatch_modes():
        return "a dispatch mode was active, which has to see each operator"
    if _jit_tracing() or _symbolic_trace._is_fx_tracing_flag:
        return "FX or the JIT was tracing the call"
    return None


def stance() -> str | None:
    """What `torch.compiler.set_stance` asks for, unless that is the usual."""
    if "torch._dynamo.eval_frame" not in _modules:
        return None
    found: Any = getattr(_modules["torch._dynamo.eval_frame"], "_stance", None)
    if found is None or found.stance in _USUAL:
        return found and found.backend and "force_backend"
    return str(found.stance)


def why_disabled() -> str | None:
    """Why nothing may be traced or loaded."""
    for name in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(name) == "1":
            return f"{name} is set"
    if getattr(_modules.get("torch._dynamo.config"), "disable", False):
        return "torch._dynamo.config.disable is set"
    return None
