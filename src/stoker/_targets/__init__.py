"""A target is two halves: `build` in the worker, and `load`, which needs no compiler."""

import contextlib
import functools
import importlib
import importlib.metadata
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from stoker._errors import BuildError, StokerError
from stoker._graph.expr import Expr
from stoker._graph.model import Graph
from stoker._protocol.messages import BuildRequest

# Takes the graph's inputs and gives its outputs, or None, having done nothing, if they do not fit.
Run = Callable[[list[Any]], Sequence[Any] | None]
# Loaded native code. Takes the values of the graph's symbols, whose guards the caller has checked.
Artifact = Callable[[tuple[int, ...]], Run]


# The dtype in which each kind of Python scalar crosses to native code.
SCALARS = {"float": "float64", "bool": "bool", "int": "int64"}
# What a client and a worker need for each target. Artifacts load only in the version that made
# them, so a new pin also raises key.CODEGEN, and has to keep released IREE bundles running.
_PACKAGES = {
    "iree": ("iree-base-runtime==3.13.0", "iree-base-compiler==3.13.0"),
    "xla": ("jaxlib==0.10.2", "jaxlib==0.10.2"),
}


class NativeError(StokerError):
    """A check inside native code failed. Running the graph uncompiled gives eager's error."""

    @property
    def lacked_memory(self) -> bool:
        return bool(re.search("bad_alloc|allocate memory|out of memory|empty_strided", str(self)))


@dataclass(frozen=True)
class Built:
    blobs: dict[str, bytes]
    notes: dict[str, bytes]
    guards: tuple[Expr, ...]
    needs: tuple[str, ...] = ()


@functools.cache
def missing(target: str, to_build: bool = False) -> str | None:
    """What to install before this process can use a target."""
    if target not in _PACKAGES:
        return None
    package, version = _PACKAGES[target][to_build].split("==")
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if importlib.metadata.version(package) == version:
            return None
    return (
        f"the target {target} needs {package} {version}{' on the server' * to_build}:"
        f" pip install {package}=={version}, or pip install 'stoker[{target}]'"
    )


def build(graph: Graph, request: BuildRequest) -> Built:
    if reason := missing(request.parts.target, to_build=True):
        raise BuildError(reason)
    module = importlib.import_module(f"stoker._targets.{request.parts.target}.build")
    built: Built = module.build(graph, request)
    return built


def load(target: str, graph: Graph, blobs: Mapping[str, bytes], replays: bool = False) -> Artifact:
    module = importlib.import_module(f"stoker._targets.{target}.load")
    if target == "inductor":
        return cast(Artifact, module.load(graph, blobs, replays))
    call = importlib.import_module("stoker._targets.mlir.call")
    return cast(Artifact, call.artifact(graph, blobs, module.executable))
