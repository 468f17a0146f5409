"""A trace as it is saved: guards, Dynamo's bytecode and the graph, with no user's tensor."""

import sys
from dataclasses import dataclass
from typing import Any, Literal

# Raise this when a record, or anything that it pickles, changes. Older ones are then ignored.
VERSION = 1
# How a global of the traced frame is found again.
Global = tuple[Literal["module", "builtins", "graph", "value"], Any]


@dataclass
class Record:
    # Marshalled code that defines `check`, with what it refers to.
    guards: bytes
    constants: list[Any]
    fingerprints: list[bytes]
    # Marshalled code that calls the graph, and then replays the model's side effects.
    bytecode: bytes
    bytecode_constants: tuple[Any, ...]
    globals: dict[str, Global]
    graph: bytes
    # Tensors that the traced code spelled out, as in torch.tensor([1, 2]).
    literals: list[Any]
    # The sizes that it was traced at, so that a build can start before the next call.
    symbols: tuple[int, ...]
    # How each weight is reached from the function, so that `freeze` need not wait for a call.
    weights: dict[int, str]
    # The outputs that are inputs, by their places.
    returned_inputs: dict[int, int]
    # The arguments of `overlap.signature_reader`, and what it has to give.
    overlap: tuple[list[int], set[int], bool, Any]
    # Dynamo's memory of which sizes and numbers vary. Only a tracing child unpickles it.
    history: bytes


@dataclass
class Envelope:
    """Says what has to be imported before the record can be unpickled."""

    modules: list[str]
    versions: dict[str, str]
    record: bytes


def library_versions(modules: list[str]) -> dict[str, str]:
    packages = {name.partition(".")[0] for name in modules} & sys.modules.keys()
    return {name: str(vars(sys.modules[name]).get("__version__", "")) for name in sorted(packages)}
