"""A trace as it is saved: guards, Dynamo's bytecode and the graph, with no user's tensor."""

import pickle
import sys
import types
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from stoker._protocol.key import digest
from stoker._report.ledger import Row
from stoker._torch.guards import identity

if TYPE_CHECKING:
    from stoker._native.gradients import Plan

# Raise this when a record, or anything that it pickles, changes. Older ones are then ignored.
VERSION = 11
# What loading a trace raises if it was made for other code.
OF_OTHER_CODE = (ImportError, LookupError, AttributeError, pickle.PickleError)
# How a global of the traced frame is found again.
Global = tuple[Literal["module", "builtins", "graph", "value"], Any]


@dataclass
class Half:
    graph: bytes
    # Tensors that the traced code spelled out, as in torch.tensor([1, 2]).
    literals: list[Any]


@dataclass
class Forward(Half):
    # The sizes that it was traced at, so that a build can start before the next call.
    symbols: tuple[int, ...]
    # How each weight is reached from the function, so that nothing need wait for the next call.
    weights: dict[int, str]
    # The weights that the user's options do not reach.
    foreign: list[int]
    # The outputs that are inputs, by their places.
    returned_inputs: dict[int, int]
    # The arguments of `overlap.signature_reader`, and what it has to give.
    overlap: tuple[list[int], set[int], bool, Any]
    # "prompt" or "step" for a decoder's graph.
    role: str
    # The index of the GPU that its inputs are on.
    gpu: int | None


@dataclass
class Backward(Half):
    # None where they depend on data.
    symbols: tuple[int, ...] | None
    plan: "Plan"


@dataclass
class Record:
    # Marshalled code that defines the functions of lines.py, with what they refer to.
    guards: bytes
    constants: list[Any]
    # What each of their lines is about. It is marshalled, since few processes ever read it.
    subjects: bytes
    fingerprints: list[bytes]
    # The fingerprint of each value that `assumed` gives.
    assumptions: list[bytes]
    # Marshalled code that calls the graph, and then replays the model's side effects.
    bytecode: bytes
    bytecode_constants: tuple[Any, ...]
    globals: dict[str, Global]
    forward: Forward
    backward: Backward | None
    # Dynamo's memory of which sizes and numbers vary. Only a tracing child unpickles it.
    history: bytes


@dataclass
class Envelope:
    """Says what has to be imported, and be the same, before the record can be unpickled."""

    modules: list[str]
    versions: dict[str, str]
    # The digest of each source file that tracing entered, by its module.
    sources: dict[str, str]
    record: bytes
    # Why it may not leave this machine.
    private: str | None = None

    @property
    def missing(self) -> list[str]:
        return [name for name in self.modules if name not in sys.modules]

    def fits(self) -> bool:
        """An image may ship without sources. The guards' digests of the code then stand alone."""
        sources = source_digests(self.sources)
        same = all(self.sources[name] == found for name, found in sources.items())
        return same and library_versions(self.modules) == self.versions


@dataclass(frozen=True)
class Break:
    """Why a function has no trace as a whole."""

    reason: str
    # Whether it reaches any module that is worth compiling.
    has_modules: bool
    # The digest of each source file on the stack at the break, by its module.
    sources: dict[str, str]


@dataclass(frozen=True)
class Subject:
    """How a function is to be traced."""

    # Whether it is the call of a module, which is its first argument.
    inner: bool
    dynamic: bool | None
    fullgraph: bool


@dataclass
class Traced:
    """What the tracing child answers. With neither a trace nor a refusal, none was needed."""

    envelope: Envelope | None = None
    # Why the trace holds only in this process.
    local: str | None = None
    # Why it could not be compared with eager.
    unchecked: str | None = None
    # What to save, and where.
    file: tuple[Path, bytes] | None = None
    reads_threads: bool = False
    # The call's inputs to the graph but for its weights, on which to check the native code.
    example: list[Any] | None = None
    # Why Dynamo has to run in the caller's process, and the traceback if that is a fault.
    refusal: str | None = None
    traceback: str | None = None
    # Set in place of a refusal where the function is to run as Python.
    broken: Break | None = None
    # For the server's trace, the sizes at which it serves this call. Otherwise, why none does.
    shared: tuple[int, ...] | None = None
    unshared: str | None = None
    # Why no trace of it is any use, wherever it is made.
    untraceable: str | None = None


class Declined(Exception):
    """A trace whose guards held has run nothing: its graph's row has no code for the call yet or,
    without a row, the inputs share memory in another way than was traced."""

    def __init__(self, row: Row | None) -> None:
        self.row = row


def modules_in(files: set[str]) -> list[str]:
    """Versions stand for the sources of Python, torch and stoker."""
    modules = [m for m in sys.modules.copy().values() if isinstance(m, types.ModuleType)]
    found = (m for m in modules if vars(m).get("__file__") in files and identity.importable(m))
    names = {module.__name__ for module in found if not identity.is_fixed(module)}
    return sorted(name for name in names if name.partition(".")[0] != "stoker")


def library_versions(modules: list[str]) -> dict[str, str]:
    packages = {name.partition(".")[0] for name in modules} & sys.modules.keys()
    return {name: str(vars(sys.modules[name]).get("__version__", "")) for name in sorted(packages)}


def source_digests(modules: Iterable[str]) -> dict[str, str]:
    files = {name: Path(vars(sys.modules[name]).get("__file__") or "") for name in modules}
    sources = {name: file for name, file in files.items() if file.suffix == ".py"}
    return {name: digest(file.read_bytes()) for name, file in sources.items() if file.is_file()}
