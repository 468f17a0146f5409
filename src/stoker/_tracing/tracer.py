"""Tracing one call, in a forked child whose side effects are thrown away."""

import builtins
import contextlib
import dis
import enum
import functools
import io
import itertools
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from stoker._errors import CallerOnlyError, UnsupportedError, describe
from stoker._graph import caches, ops
from stoker._graph.model import Graph
from stoker._torch import patches, symbols
from stoker._torch.dynamo import appends, calls, decoders
from stoker._torch.guards import assumptions, conditions, identity
from stoker._torch.guards.reads import Reads
from stoker._tracing import frame, privacy, reach
from stoker._tracing.backend import Backend
from stoker._tracing.record import (
    Envelope,
    Global,
    Record,
    Subject,
    Traced,
    library_versions,
    modules_in,
    source_digests,
)


def trace(
    call: tuple[Any, tuple[Any, ...], dict[str, Any]],
    tensors: list[torch.Tensor],
    varying: frozenset[int],
    history: bytes | None,
    subject: Subject,
    hides_gpus: bool,
) -> Traced:
    """`varying` numbers the dimensions of `tensors`. Raises UnsupportedError where Dynamo has to
    run in the caller's process."""
    dynamic = subject.dynamic
    once = functools.partial(_trace, call, tensors, history, subject, hides_gpus)

    def attempt(varying: frozenset[int], axis: decoders.Axis = None) -> tuple[Traced, Graph]:
        traced, graph, lists = once(varying, axis)
        while lists:
            try:
                with patches.applied([appends.unseen(lists)]):
                    return once(varying, axis)[:2]
            except appends.WasRead as read:
                lists.remove(read.args[0])
            except Exception:
                break
        return traced, graph

    may_decode = dynamic is None and not torch.is_grad_enabled()
    has_tokens = any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors)

    def as_decoder(axis: decoders.Axis) -> Traced | None:
        with (
            contextlib.suppress(UnsupportedError, RuntimeError),
            decoders.at_any_size(tensors, axis),
        ):
            traced, graph = attempt(frozenset(), axis)
            return traced if caches.kept_keys(graph)[1:] else None
        return None

    try:
        with patches.applied([decoders.stopping_at_a_cache] * (may_decode and has_tokens)):
            traced, graph = attempt(varying)
    except decoders.MetCache as met:
        return as_decoder(met.axis) or attempt(varying)[0]
    if may_decode and (keys := caches.kept_keys(graph))[1:]:
        return as_decoder(caches.axis(graph, keys)) or traced
    if dynamic is not False and any(node.op in ops.OWN for node in graph.body.nodes):
        # Batch and time always vary, down to 1, so one trace is made for all of their sizes. A
        # model that treats a size of 1 apart refuses that, and keeps the first trace.
        everything = frozenset(range(sum(tensor.dim() for tensor in tensors)))
        with contextlib.suppress(UnsupportedError, RuntimeError), symbols.size_oblivious(True):
            return attempt(everything)[0]
    return traced


def _trace(
    call: tuple[Any, tuple[Any, ...], dict[str, Any]],
    tensors: list[torch.Tensor],
    history: bytes | None,
    subject: Subject,
    hides_gpus: bool,
    varying: frozenset[int],
    axis: decoders.Axis,
) -> tuple[Traced, Graph, set[int]]:
    """With the ids of the lists that the call changes."""
    dims = [(tensor, dim) for tensor in tensors for dim in range(tensor.dim())]
    marked = [dims[place] for place in varying] if subject.dynamic is None else []
    given, reads = dict(zip(("function", "args", "kwargs"), call)), Reads()
    backend = Backend(reads, axis, _ownership(call, subject.inner))
    output = calls.trace(frame.call, given, backend, reads, marked, history, subject.dynamic)
    if hides_gpus and reads.about_gpus:
        raise CallerOnlyError(f"it uses {reads.about_gpus}, and a forked process sees no GPU")
    if backend.forward is None or backend.graph is None:
        raise UnsupportedError("it has no tensor operations of its own")
    writer = output.guards
    writer.write(backend.conditions, backend.growing)
    numbers = [value for value in output.bytecode.co_consts if identity.is_literal(value)]
    reads.note_output("\n".join([repr(numbers), *writer.lines.all]))
    scope = {**conditions.NAMESPACE, "G": vars(frame), "C": writer.constants, "K": writer.objects}
    scope["L"] = given
    assumptions.assume_usual_calls(writer, reads)
    locator = assumptions.Locator(writer, reads, lambda text, more=None: eval(text, scope, more))
    assumed = locator.written()
    names = writer.globals | _globals_read(output.bytecode)
    found = {name: _global(name, output.bytecode) for name in sorted(names) if name in vars(frame)}
    record = Record(
        guards=marshal.dumps(writer.lines.code([*assumed])),
        assumptions=[*assumed.values()],
        constants=writer.constants,
        subjects=marshal.dumps(writer.lines.subjects),
        fingerprints=writer.fingerprints,
        bytecode=marshal.dumps(output.bytecode.replace(co_consts=(), co_filename="<stoker trace>")),
        bytecode_constants=tuple(map(_checked_constant, output.bytecode.co_consts)),
        globals=found,
        history=output.history,
        forward=backend.forward,
        backward=backend.backward,
    )
    literals = [*record.forward.literals, *(record.backward.literals if record.backward else ())]
    pickler = _Pickler(buffer := io.BytesIO(), literals)
    try:
        pickler.dump(record)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UnsupportedError(f"a guarded value cannot be saved: {describe(error)}") from None
    named = {name for kind, name in found.values() if kind == "module"}
    sources = source_digests(modules_in({code.co_filename for code in writer.traced_code}))
    needed = writer.modules | pickler.modules | named | sources.keys()
    modules = sorted(name for name in needed if name.partition(".")[0] != "stoker")
    data, results = buffer.getvalue(), record.bytecode_constants
    private = privacy.of_a_trace(data, results, writer.traced_code, reads.environment, modules)
    envelope = Envelope(modules, library_versions(modules), sources, data, private)
    traced = Traced(
        envelope, reads.local, reads_threads=writer.reads_threads, example=backend.example
    )
    return traced, backend.graph, backend.lists


def _ownership(call: Any, inner: bool) -> Callable[[str, Any], bool]:
    """Whatever comes through an argument may be a stranger's at the next call."""
    owned = reach.owned(call[1][0] if inner else call[0])

    def owns(path: str, value: Any) -> bool:
        given = "L['args']" in path or "L['kwargs']" in path
        return id(value) in owned and (not given or (inner and "L['args'][0]" in path))

    return owns


def _checked_constant(value: Any) -> Any:
    """Dynamo puts any object among a code's constants. A copy will do for few of them."""
    if not isinstance(value, torch.Size | slice | range):
        identity.fingerprint(value)
    if identity.is_plain_instance(value) and not isinstance(value, enum.Enum):
        raise UnsupportedError("its result holds an object that is known only by its address")
    return value


def _globals_read(code: types.CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}


def _global(name: str, code: types.CodeType) -> Global:
    value = vars(frame)[name]
    if value is calls.HELPERS:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        used = {after.argval for step, after in itertools.pairwise(steps) if step.argval == name}
        if used <= vars(frame.DynamoUtils).keys():
            return "value", frame.DynamoUtils
    if name.startswith(calls.GRAPH):
        return "graph", None
    if value is vars(builtins):
        return "builtins", None
    if type(value) is dict and value.get("__name__", "").startswith("namedtuple_"):
        # The globals of a named tuple's constructor, which belong to no module and never change.
        return "value", value
    if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
        return "module", value.__name__
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return "value", value
    raise UnsupportedError(f"it needs a {type(value).__name__} that has no importable name")


class _Pickler(pickle.Pickler):
    """Notes the modules that unpickling will need, and lets no tensor in but the literals."""

    def __init__(self, file: io.BytesIO, literals: list[Any]) -> None:
        super().__init__(file)
        self.literals = {id(tensor) for tensor in literals}
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and id(value) not in self.literals:
            raise UnsupportedError("a guard holds a tensor by value")
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type | types.FunctionType):
            self.modules.add(value.__module__)
        return NotImplemented
