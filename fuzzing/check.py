"""Comparing programs with eager through `stoker.compile`, by default and with the check off."""

import functools
import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

import stoker
from fuzzing import judge
from fuzzing.group import Group, imported
from fuzzing.isolation import Died, in_child
from fuzzing.program import Program

_ERRORS = (RuntimeError, IndexError, ValueError, AssertionError)
_SPECIAL_CALLS = 4
# A trace, a forward graph and a backward graph may each take a call to ask for.
_WARM_UP_CALLS = 5
# The second takes its trace and code from the first, and so costs no build.
MODES = {"by default": {}, "with the check off": {"verify": False, "policy": "offline"}}


class NotNative(Exception):
    """The programs stay uncompiled. The message says why."""


class Finding(NamedTuple):
    program: Program
    # "wrong", "error", "crash" or "not native".
    kind: str
    detail: str


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    # Why a group ran uncompiled, where that is no fault.
    notes: list[str] = field(default_factory=list)

    def __add__(self, other: "Report") -> "Report":
        return Report(
            self.findings + other.findings, self.counts + other.counts, self.notes + other.notes
        )


class _Call:
    """One program's inputs for one call, and what eager makes of them."""

    def __init__(
        self,
        program: Program,
        sizes: Mapping[int, int] = {},
        special: Sequence[str] = (),
        extreme: bool = False,
    ) -> None:
        self.program = program
        self.arguments = functools.partial(program.arguments, sizes, special, extreme)
        kind = "extreme" if extreme else "special" if special else "resized" if sizes else "usual"
        self.label = f"{kind} inputs", f" {[*special]}" * bool(special)
        self.error: Exception | None = None
        try:
            args = self.arguments()
            self.expected = program(*args) + args
        except _ERRORS as error:
            self.error = error


def isolated(programs: Sequence[Program]) -> Report:
    """`check`, in a child. A group that kills it, or does not build, is halved."""
    try:
        return in_child(lambda: check(programs))
    except Died as error:
        kind, detail = "crash", str(error)
    except RuntimeError as error:
        detail = _last_error(str(error))
        kind = "not native" if "NotNative" in detail else "error"
    if len(programs) == 1:
        return Report([Finding(programs[0], kind, detail)])
    half, note = len(programs) // 2, f"{len(programs)} programs were halved: {detail}"
    return Report(notes=[note]) + isolated(programs[:half]) + isolated(programs[half:])


def _last_error(traceback: str) -> str:
    return ["", *re.findall(r"^[\w.]+: .*", traceback, re.MULTILINE)][-1] or traceback


def check(programs: Sequence[Program]) -> Report:
    """Raises NotNative if they ought to run natively with the check off, and do not."""
    report = Report()
    if programs:
        usual = [_Call(program) for program in programs]
        special = [[*_special_calls(program)] for program in programs]
        with imported(programs) as group:
            for mode in MODES:
                _Comparison(group, mode, usual, report).run(special)
    first = {id(finding.program): finding for finding in reversed(report.findings)}
    return Report([*reversed(first.values())], report.counts, report.notes)


def _special_calls(program: Program) -> Iterator[_Call]:
    """Special values in all the data, then in one input at a time, and then extreme ones."""
    inputs, draw = program.inputs, random.Random(program.seed)
    data = [x.name for x in inputs if not x.bound and not x.is_weight]
    yield _Call(program, special=data)
    names = [x.name for x in inputs if not (x.is_weight and program.freeze)]
    for _ in range(_SPECIAL_CALLS - 1):
        yield _Call(program, special=[draw.choice(names)] if names else [])
    # Whether a sum of such terms overflows depends on their order, which eager does not define.
    adds = program.has_gradients or any(step.accuracy == "adds" for step in program.steps)
    yield _Call(program, special=data, extreme=not adds)


class _Comparison:
    def __init__(self, group: Group, mode: str, usual: list[_Call], report: Report) -> None:
        self.group, self.mode, self.usual, self.report = group, mode, usual, report
        options = {"freeze": group.programs[0].freeze, **MODES[mode]}
        # Only marked sizes are symbols. A group that looks like a decoder would have a hundred.
        self.compiled = stoker.compile(group.module, dynamic=False, options=options)
        self.is_checked = "verify" not in options

    def run(self, special: list[list[_Call]]) -> None:
        if not self._warm_up():
            reasons = "; ".join({graph.reason or "" for graph in stoker.stats().graphs} - {""})
            if not (self.is_checked or any(program.may_break for program in self.group.programs)):
                raise NotNative(reasons)
            self.report.notes.append(f"uncompiled {self.mode}: {reasons}")
        if self._compare(self.usual):
            self.report.counts[f"programs native {self.mode}"] += len(self.usual)
        for calls in zip(*special):
            self._compare([u if call.error else call for u, call in zip(self.usual, calls)], calls)
            for place in (place for place, call in enumerate(calls) if call.error):
                self._expect_error(place, calls[place])
        if not self.is_checked:
            with torch.compiler.set_stance("eager_on_recompile"):
                self._resize()

    def _warm_up(self) -> bool:
        for _ in range(_WARM_UP_CALLS):
            is_native = self._call(self.usual)[0]
            stoker.wait()
            if is_native:
                return True
        return False

    def _call(self, calls: Sequence[_Call]) -> tuple[bool, list[list[Any]]]:
        """Whether all of it ran natively, and each program's results and then its inputs."""
        inputs, before = [call.arguments() for call in calls], stoker.stats()
        results, after = self.group(self.compiled, inputs), stoker.stats()
        native = (
            after.native_calls > before.native_calls and after.eager_calls == before.eager_calls
        )
        return native, [ours + args for ours, args in zip(results, inputs)]

    def _compare(self, calls: Sequence[_Call], judged: Sequence[_Call] | None = None) -> bool:
        is_native, results = self._call(calls)
        counts = self.report.counts
        for call, actual in zip(calls, results):
            if call in (judged or calls):
                counts[f"{'native' if is_native else 'uncompiled'} calls with {call.label[0]}"] += 1
                detail = judge.difference(
                    call.program, call.arguments, actual, call.expected, counts
                )
                if detail:
                    self._found(call, detail)
        return is_native

    def _with(self, place: int, call: _Call) -> list[_Call]:
        return [*self.usual[:place], call, *self.usual[place + 1 :]]

    def _expect_error(self, place: int, call: _Call) -> None:
        self.report.counts["calls that must raise"] += 1
        try:
            self._call(self._with(place, call))
        except Exception as error:
            if type(error) is not type(call.error):
                self._found(call, f"it raises {error!r:.90}, and eager {call.error!r:.90}")
        else:
            self._found(call, f"it returns, and eager raises {call.error!r:.120}")

    def _resize(self) -> None:
        """One program at a time, since any of them may have assumed its first sizes."""
        for place, program in enumerate(self.group.programs):
            if program.symbolic and not (call := _Call(program, dict(program.symbolic))).error:
                self._compare(self._with(place, call), [call])

    def _found(self, call: _Call, detail: str) -> None:
        text = f"{self.mode}, with {''.join(call.label)}, {detail}"
        self.report.findings.append(Finding(call.program, "wrong", text))
