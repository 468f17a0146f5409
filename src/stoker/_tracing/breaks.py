"""Functions that have no trace as a whole, and run as Python around their compiled modules.

The finding is saved beside the traces, so that the next process need not trace to learn it. A
stale one costs speed and never a result, so it is keyed loosely.
"""

import itertools
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch

from stoker._protocol.key import digest
from stoker._torch import modules
from stoker._tracing import cases, reach, saved
from stoker._tracing.cases import Call
from stoker._tracing.record import Break, modules_in, source_digests

_LOOKUPS = (torch.nn.Embedding, torch.nn.EmbeddingBag)


def is_scrap(module: torch.nn.Module) -> bool:
    """Whether it is one of torch's single operators other than a product, which gains nothing."""
    if modules.uncompiled(module) is not module or _is_packed(module):
        return True
    own = type(module).forward.__module__.startswith("torch.nn.")
    if not own or not all(map(is_scrap, module.children())):
        return False
    # Such operators can be fused where one follows another.
    pairs = itertools.pairwise(module.children())
    return not _multiplies(module) and all(any(map(_is_packed, pair)) for pair in pairs)


def _is_packed(module: torch.nn.Module) -> bool:
    """Whether it is one of torch's quantised layers, which cannot be traced."""
    return type(module).forward.__module__.startswith("torch.ao.nn.quantized.")


def _multiplies(module: torch.nn.Module) -> bool:
    weights = () if isinstance(module, _LOOKUPS) else module.parameters(recurse=False)
    return any(torch.nn.parameter.is_lazy(weight) or weight.dim() > 1 for weight in weights)


def judge(call: Call, inner: bool, reason: str, files: set[str]) -> Break | None:
    """None if the function's own operators are all that there is to compile, and worth a wait.
    The function of an `inner` call takes its module first."""
    function, args, _ = call
    own: Any = args[0] if inner else function
    found = reach.modules(call)
    # A `forward` method reaches its module, but never calls it.
    owner = getattr(own, "__self__", own) if getattr(own, "__name__", "") == "forward" else own
    has_modules = any(each is not owner and not is_scrap(each) for each in found)
    if has_modules or (inner and not _multiplies(own)):
        return Break(reason, has_modules, source_digests(modules_in(files)))
    return None


def name_of(call: Call) -> str:
    """By the code, classes and switches that the call reaches, whatever its arguments hold."""
    parts: list[object] = [torch.is_grad_enabled()]
    for value in cases.reached(*call):
        if type(value) is types.CodeType:
            parts += (value.co_qualname, value.co_code)
        elif type(value) is bool or issubclass(type(value), torch.nn.Module):
            parts.append(value if type(value) is bool else type(value).__qualname__)
    return f"{digest(repr(parts).encode())}.break"


def file_of(folder: Path, call: Call, found: Break) -> tuple[Path, bytes]:
    return folder / name_of(call), msgspec.json.encode(found)


def read(folder: Path, call: Call) -> Break | None:
    if not saved.paths(folder, ".break"):
        return None
    try:
        found = msgspec.json.decode((file := folder / name_of(call)).read_bytes(), type=Break)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    saved.mark_used(file)
    return _if_fresh(found)


def among(offered: Mapping[str, Break], name: str) -> Break | None:
    return _if_fresh(offered[name]) if name in offered else None


def _if_fresh(found: Break) -> Break | None:
    sources = source_digests(name for name in found.sources if name in sys.modules)
    return found if sources.items() <= found.sources.items() else None
