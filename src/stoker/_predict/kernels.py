"""The kernels that a trace runs, one for each step or fused as a compiler would, and its memory."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker._predict.steps import Operand, Step, Trace
from stoker._predict.work import PRODUCTS, UNKNOWN, Work, traffic, work_of

# The C library gives an allocation of this size fresh pages, and never recycles it.
FRESH_BYTES = 32 << 20
_ALONE = PRODUCTS | {UNKNOWN, "unaligned matmul", "depthwise convolution", "random"}
# What stoker's own CPU kernels apply to their results.
_EPILOGUES = {
    **dict.fromkeys(("convolution", "1x1 convolution"), ("batch_norm", "add", "relu")),
    **dict.fromkeys(("linear", "matmul", "matvec"), ("relu",)),
}


class Kernel(NamedTuple):
    steps: list[Step]
    works: list[Work]
    # Bytes that it reads and writes, apart from those of weights.
    activations: int
    weights: int
    fresh: int


class Plan(NamedTuple):
    kernels: list[Kernel]
    peak_bytes: int
    # All that one call reads of the weights, which decides whether they stay in the cache.
    weight_bytes: int


@dataclass(eq=False)
class _Group:
    members: list[tuple[int, Step, Work]]
    # Until something outside it needs a result, more steps can join.
    open: bool
    # The storages that are needed outside it.
    shared: set[int] = field(default_factory=set)


def plan(trace: Trace, on_gpu: bool, compiled: bool) -> Plan:
    steps = _needed(trace) if compiled else trace.steps
    groups = _fused(trace, steps, on_gpu) if compiled else _apart(steps, on_gpu)
    kernels, moved = [], []
    read: dict[tuple[int, tuple[int, ...]], int] = {}
    for group in groups:
        reads, writes = _edges(group)
        weights = {(o.place, o.shape): o.nbytes for o in reads if o.place in trace.weights}
        read |= weights
        old = {operand.place for operand in reads}
        new = {o.place for o in writes if o.place in trace.born and o.place not in old}
        fresh = sum(trace.sizes[place] for place in new if trace.sizes[place] >= FRESH_BYTES)
        total, streamed = sum(o.nbytes for o in (*reads, *writes)), sum(weights.values())
        _, own, works = map(list, zip(*group.members))
        kernels.append(Kernel(own, works, total - streamed, streamed, fresh))
        moved.append((old, {operand.place for operand in writes}))
    if compiled:
        peak = _compiled_peak(trace, kernels, moved)
    else:
        scratch = [0 if on_gpu else _scratch(kernel) for kernel in kernels]
        peak = _peak(trace, {p: (at, trace.died.get(p)) for p, at in trace.born.items()}, scratch)
    return Plan(kernels, peak, sum(read.values()))


def _apart(steps: list[Step], on_gpu: bool) -> list[_Group]:
    return [
        _Group([(0, step, work_of(step, on_gpu))], False, {o.place for o in step.writes})
        for step in steps
    ]


def _needed(trace: Trace) -> list[Step]:
    """Without those whose results nothing uses."""
    wanted, kept = _lasting(trace), []
    for step in reversed(trace.steps):
        if "." in step.name or any(operand.place in wanted for operand in step.writes):
            wanted.update(operand.place for operand in step.reads)
            kept.append(step)
    return kept[::-1]


def _lasting(trace: Trace) -> set[int]:
    return {p for p in range(len(trace.sizes)) if p not in trace.born or p not in trace.died}


def _fused(trace: Trace, steps: list[Step], on_gpu: bool) -> list[_Group]:
    """A loop joins the loops that made its inputs. A product's result may take an epilogue."""
    groups: dict[_Group, None] = {}
    makers: dict[int, _Group] = {}
    for number, step in enumerate(steps):
        work = work_of(step, on_gpu)
        sources = [*dict.fromkeys(makers[o.place] for o in step.reads if o.place in makers)]
        joined = [] if work.kind in _ALONE else _joinable(step, sources)
        opens = work.kind not in _ALONE or (work.kind in _EPILOGUES and not on_gpu)
        group = joined[0] if joined else _Group([], opens)
        for other in joined[1:]:
            group.members += other.members
            group.shared |= other.shared
            for _, member, _ in other.members:
                makers |= {o.place: group for o in member.writes if makers[o.place] is other}
            del groups[other]
        for operand in step.reads:
            if (maker := makers.get(operand.place, group)) is not group:
                maker.open = False
                maker.shared.add(operand.place)
        group.members.append((number, step, work))
        # It runs where its last step did.
        groups.pop(group, None)
        groups[group] = None
        makers |= {operand.place: group for operand in step.writes}
    for place in _lasting(trace) & makers.keys():
        makers[place].shared.add(place)
    for group in groups:
        group.members.sort(key=lambda member: member[0])
    return list(groups)


def _joinable(step: Step, sources: list[_Group]) -> list[_Group]:
    loops = []
    for group in sorted(sources, key=lambda group: -group.members[-1][0]):
        epilogues = _EPILOGUES.get(group.members[0][2].kind)
        if group.open and epilogues is None:
            loops.append(group)
        elif group.open and epilogues and not step.arguments.get("training"):
            name = "batch_norm" if "batch_norm" in step.name else step.name.removesuffix("_")
            if name in epilogues:
                return [group]
    return loops


def _edges(group: _Group) -> tuple[list[Operand], list[Operand]]:
    """What passes between the kernel and memory."""
    reads: dict[Operand, None] = {}
    writes: dict[int, Operand] = {}
    for _, step, _ in group.members:
        taken, made = traffic(step)
        reads |= {operand: None for operand in taken if operand.place not in writes}
        writes |= {operand.place: operand for operand in made}
    alone = len(group.members) == 1
    # Two arguments of one step may be equal parts of one storage, as attention's are.
    listed = traffic(group.members[0][1])[0] if alone else list(reads)
    return listed, [operand for place, operand in writes.items() if place in group.shared]


def _scratch(kernel: Kernel) -> int:
    """oneDNN convolves copies in a layout of its own, and then copies the result back."""
    step, work = kernel.steps[0], kernel.works[0]
    if "convolution" not in work.kind or not step.writes:
        return 0
    out = step.writes[0].nbytes
    return max(sum(operand.nbytes for operand in step.reads), out)


def _compiled_peak(
    trace: Trace, kernels: list[Kernel], moved: list[tuple[set[int], set[int]]]
) -> int:
    """A compiler frees each buffer after its last use, and lets a loop write over its input."""
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for number, (reads, writes) in enumerate(moved):
        first |= {place: number for place in writes if place not in first and place in trace.born}
        last |= dict.fromkeys(reads | writes, number + 1)
    lives = {p: (at, last[p] if p in trace.died else None) for p, at in first.items()}
    reused = []
    for number, (kernel, (reads, writes)) in enumerate(zip(kernels, moved)):
        ending = {trace.sizes[p] for p in reads if p in lives and lives[p][1] == number + 1}
        new = {trace.sizes[p] for p in writes if first.get(p) == number}
        in_place = not any(w.kind in _ALONE or w.kind.endswith("copy") for w in kernel.works)
        reused.append(-max(ending & new, default=0) * in_place)
    return _peak(trace, lives, reused)


def _peak(trace: Trace, lives: dict[int, tuple[int, int | None]], extra: list[int]) -> int:
    changes: dict[int, int] = defaultdict(int)
    for place, size in enumerate(trace.sizes):
        if place not in trace.born:
            changes[0] += size
    for place, (start, end) in lives.items():
        changes[start] += trace.sizes[place]
        if end is not None:
            changes[end] -= trace.sizes[place]
    held = itertools.accumulate(changes[at] for at in range(len(extra) + 1))
    return max(size + more for size, more in zip(held, [*extra, 0]))
