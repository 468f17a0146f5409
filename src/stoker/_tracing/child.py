"""What a tracing child does with its copy of a call."""

import contextlib
import os
import traceback
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from stoker._errors import CallerOnlyError, GraphBreakError, UnsupportedError, describe
from stoker._torch import cuda
from stoker._tracing import breaks, causes, saved, shared
from stoker._tracing.cases import Call
from stoker._tracing.record import OF_OTHER_CODE, Envelope, Subject, Traced
from stoker._tracing.severed import Severed

if TYPE_CHECKING:
    from stoker._call.table import Table
    from stoker._call.trace import Trace

# A model may take this many traces of one case to settle.
_SETTLING = 3


@dataclass(frozen=True)
class Order:
    """What has become known while the child waited for its turn."""

    # The dimensions of the call's tensors that have varied, by their numbers.
    varying: frozenset[int]
    history: bytes | None
    newer: list[Envelope]
    # How many traces in a row were made for this very case.
    repeats: int
    offers: shared.Offers


def answer(
    table: "Table",
    subject: Subject,
    call: Call,
    tensors: list[torch.Tensor],
    severed: Severed | None,
    order: Order,
) -> Traced:
    try:
        if severed:
            severed.enter()
        if any((trace := opened(table, each)) and trace.holds(*call) for each in order.newer):
            return Traced()
        if isinstance(found := _offered(table, subject, call, order.offers), Traced):
            return found
        return replace(_traced(table, subject, call, tensors, severed, order), unshared=found)
    except (MemoryError, ChildProcessError):
        raise
    except UnsupportedError as error:
        return _refusal(table, subject, call, error)
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{last.filename.rpartition('/')[2]}:{last.lineno}"
        fault = UnsupportedError(f"the tracer failed at {place} with {describe(error)}")
        traced = _refusal(table, subject, call, fault)
        traced.traceback, traced.file = traceback.format_exc(), None
        return traced


def opened(table: "Table", envelope: Envelope, rehearsing: bool = True) -> "Trace | None":
    with contextlib.suppress(*OF_OTHER_CODE):
        return table.open_if_fresh(envelope, rehearsing=rehearsing)
    return None


def _offered(table: "Table", subject: Subject, call: Call, offers: shared.Offers) -> Traced | str:
    """What the server has for the call, or else why it has nothing."""
    may_break = offers.breaks and not subject.fullgraph
    if may_break and (found := breaks.among(offers.breaks, breaks.name_of(call))):
        return Traced(broken=found, file=breaks.file_of(table.folder, call, found), shared=())
    others = []
    for envelope, file in offers.traces:
        if (trace := opened(table, envelope)) and trace.holds(*call):
            if taken := trace.example(call):
                return Traced(envelope, file=file, shared=taken[0], example=taken[1])
        elif trace:
            others.append(trace)
    if cause := causes.of_a_miss(others, call, subject.inner):
        return f"the server's trace does not fit: {cause}"
    return offers.lack or shared.STALE * bool(offers.traces or offers.breaks)


def _traced(
    table: "Table",
    subject: Subject,
    call: Call,
    tensors: list[torch.Tensor],
    severed: Severed | None,
    order: Order,
) -> Traced:
    # Dynamo would otherwise start CUDA, only to save the state of its generator.
    if hides_gpus := not severed and cuda.may_see_gpus():
        cuda.hide()
    # It does the same with the CPU's, whose lock a lost thread may hold.
    users, torch.random.default_generator = torch.default_generator, torch.Generator()
    # Inductor makes its folder when it is imported, though nothing is put there.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = "/"
    from stoker._tracing import rehearsal, tracer

    try:
        traced = tracer.trace(call, tensors, order.varying, order.history, subject, hides_gpus)
    finally:
        if severed:
            severed.check()
    torch.random.default_generator = users
    assert traced.envelope is not None
    trace = table.open(traced.envelope, rehearsing=True)
    if not trace.holds(*call):
        raise UnsupportedError("its guards do not hold for the call that was traced")
    reason = None
    if trace.record.forward.gpu is not None:
        # Its twins would have to run on the GPU. The docs say so, since every such trace would.
        pass
    elif order.repeats >= _SETTLING and (
        cause := rehearsal.in_twin(lambda: _after(trace, call, subject))
    ):
        reason = f"each call changes what the next one reads, and would need a trace: {cause}"
    elif table.settings.verify is not False or table.settings.publish_key:
        try:
            difference = rehearsal.difference(call, trace.run, tensors, traced.reads_threads)
            reason = difference and f"torch traces it wrongly: {difference}"
        except rehearsal.Incomparable as error:
            traced.unchecked = str(error)
    if reason:
        # Dynamo in the caller's process would do no better.
        found = _refusal(table, subject, call, UnsupportedError(reason))
        return found if found.broken else Traced(untraceable=reason)
    if not traced.local:
        traced.file = saved.file_of(table.folder, traced.envelope)
    return traced


def _after(trace: "Trace", call: Call, subject: Subject) -> str | None:
    """Why the trace no longer holds for its own call, once it has run."""
    trace.run(*call)
    return causes.of_a_miss([trace], call, subject.inner)


def _refusal(table: "Table", subject: Subject, call: Call, error: UnsupportedError) -> Traced:
    reason = describe(error)
    files = error.files if isinstance(error, GraphBreakError) else None
    may_descend = subject.inner or not (subject.fullgraph or isinstance(error, CallerOnlyError))
    if not (found := may_descend and breaks.judge(call, subject.inner, reason, files or set())):
        return Traced(refusal=reason)
    # Only the files on the way to a graph break say when it may have gone.
    return Traced(broken=found, file=breaks.file_of(table.folder, call, found) if files else None)
