"""A target is two halves: `build` in the worker, and `load`, which needs no compiler."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stoker._errors import StokerError
from stoker._graph.expr import Expr
from stoker._graph.model import Graph
from stoker._graph.protocol import BuildRequest

# Takes the graph's inputs and gives its outputs, or None, having done nothing, if they do not fit.
Run = Callable[[list[Any]], Sequence[Any] | None]
# Loaded native code. Takes the values of the graph's symbols, whose guards the caller has checked.
Artifact = Callable[[tuple[int, ...]], Run]


class NativeError(StokerError):
    """A check inside native code failed. Running the graph uncompiled gives eager's error."""


@dataclass(frozen=True)
class Built:
    blobs: dict[str, bytes]
    notes: dict[str, bytes]
    guards: tuple[Expr, ...]
    needs: tuple[str, ...]


def build(graph: Graph, request: BuildRequest) -> Built:
    module = importlib.import_module(f"stoker._targets.{request.parts.target}.build")
    built: Built = module.build(graph, request)
    return built


def load(target: str, graph: Graph, blobs: Mapping[str, bytes]) -> Artifact:
    module = importlib.import_module(f"stoker._targets.{target}.load")
    artifact: Artifact = module.load(graph, blobs)
    return artifact
