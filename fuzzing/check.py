"""Building programs together, and comparing each with eager."""

import functools
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fuzzing import judge
from fuzzing.graphs import Native, NotNative
from fuzzing.isolation import Died, in_child
from fuzzing.program import Program
from fuzzing.tracing import Traced, trace

_ERRORS = (RuntimeError, IndexError, ValueError)
_SPECIAL_CALLS = 4


class Finding(NamedTuple):
    program: Program
    # "wrong", "crash" or "not native".
    kind: str
    detail: str


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    # By seed, how torch's tracing alone makes a program differ from eager, before any compiler.
    mistraced: dict[int, str] = field(default_factory=dict)

    def __add__(self, other: "Report") -> "Report":
        return Report(
            self.findings + other.findings,
            self.counts + other.counts,
            self.mistraced | other.mistraced,
        )


class _Call(NamedTuple):
    """One program's inputs for one call, and what eager makes of them."""

    traced: Traced
    sizes: Mapping[int, int]
    special: Sequence[str]
    # The results and then the inputs, or the error.
    expected: Any

    @classmethod
    def of(cls, traced: Traced, sizes: Mapping[int, int], special: Sequence[str] = ()) -> "_Call":
        args = traced.program.arguments(sizes, special)
        try:
            return cls(traced, sizes, special, traced.program(*args) + args)
        except _ERRORS as error:
            return cls(traced, sizes, special, error)

    @property
    def raises(self) -> bool:
        return isinstance(self.expected, Exception)

    def arguments(self) -> list[Any]:
        return self.traced.arguments(self.sizes, self.special)

    def difference(self, results: Sequence[Any], args: list[Any], counts: Counter[str]) -> Any:
        program = self.traced.program
        again = functools.partial(program.arguments, self.sizes, self.special)
        actual = [*results, *args[len(program.symbolic) :]]
        return judge.difference(program, again, actual, self.expected, counts)


def isolated(programs: Sequence[Program], verify: bool = False) -> Report:
    """`check`, in a child. A group that kills it, or does not build, is halved."""
    try:
        return in_child(lambda: check(programs, verify))
    except Died as error:
        kind, detail = "crash", str(error)
    except RuntimeError as error:
        kind, detail = "not native", str(error).strip().splitlines()[-1]
    if len(programs) == 1:
        return Report([Finding(programs[0], kind, detail)])
    half = len(programs) // 2
    return isolated(programs[:half], verify) + isolated(programs[half:], verify)


def check(programs: Sequence[Program], verify: bool = False) -> Report:
    """Raises NotNative if they do not run natively. `verify` leaves that option at its default."""
    report, env, traced = Report(), ShapeEnv(duck_shape=False), []
    for program in programs:
        try:
            traced.append(trace(program, env))
        except Exception as error:
            report.mistraced[program.seed] = f"it is not traced: {error!r:.120}"
    if traced:
        _Group(traced, verify, report).compare()
    first = {id(finding.program): finding for finding in reversed(report.findings)}
    return Report([*reversed(first.values())], report.counts, report.mistraced)


class _Group:
    def __init__(self, traced: list[Traced], verify: bool, report: Report) -> None:
        self.report = report
        self.usual = [self._call(each, {}) for each in traced]
        inputs = [x for t in traced for x in (*[None] * len(t.program.symbolic), *t.program.inputs)]
        weights = [place for place, each in enumerate(inputs) if each and each.is_weight]
        options = {"freeze": traced[0].program.freeze} | ({} if verify else {"verify": False})
        self.native = Native([each.module for each in traced], weights, **options)
        if verify:
            self.native.warm_up([call.arguments() for call in self.usual])

    def compare(self) -> None:
        self._run(self.usual, "usual")
        special = [list(self._special_calls(call.traced)) for call in self.usual]
        for calls in zip(*special):
            self._run([u if c.raises else c for u, c in zip(self.usual, calls)], "special")
            for place, call in enumerate(calls):
                if call.raises:
                    self._expect_error(place, call)
        for place, (traced, *_) in enumerate(self.usual):
            if traced.program.symbolic and traced.resizable:
                self._resize(place, self._call(traced, dict(traced.program.symbolic)))
        if reason := self.native.reason():
            raise NotNative(reason)

    def _call(self, traced: Traced, sizes: Mapping[int, int], special: Sequence[str] = ()) -> _Call:
        """Where tracing has already changed the result, the compiler answers for the graph."""
        call = _Call.of(traced, sizes, special)
        args = call.arguments()
        try:
            results = traced.module(*args)
        except _ERRORS as error:
            as_traced: Any = error
            detail = None if type(error) is type(call.expected) else f"it raises {error!r:.120}"
        else:
            as_traced = [*results, *args[len(traced.program.symbolic) :]]
            lost = f"it loses {call.expected!r:.120}" if call.raises else None
            detail = lost or call.difference(results, args, Counter())
        if detail is None:
            return call
        self.report.mistraced.setdefault(traced.program.seed, detail)
        return call._replace(expected=as_traced)

    def _special_calls(self, traced: Traced) -> Iterator[_Call]:
        """Special values in all the data, and then in one input at a time."""
        inputs, draw = traced.program.inputs, random.Random(traced.program.seed)
        yield self._call(traced, {}, [x.name for x in inputs if not x.bound and not x.is_weight])
        names = [x.name for x in inputs if not (x.is_weight and traced.program.freeze)]
        for _ in range(_SPECIAL_CALLS - 1):
            yield self._call(traced, {}, [draw.choice(names)] if names else [])

    def _with(self, place: int, call: _Call) -> list[_Call]:
        return [*self.usual[:place], call, *self.usual[place + 1 :]]

    def _run(self, calls: list[_Call], label: str, only: int | None = None) -> None:
        inputs = [call.arguments() for call in calls]
        results = self.native(inputs, build=only is None)
        for place in range(len(calls)) if only is None else [only]:
            call = calls[place]
            if label == "usual" or call is not self.usual[place]:
                self.report.counts[f"calls with {label} inputs"] += 1
                if detail := call.difference(results[place], inputs[place], self.report.counts):
                    self._found(call, f"with {label} inputs {[*call.special]}, {detail}")

    def _expect_error(self, place: int, call: _Call) -> None:
        self.report.counts["calls that must raise"] += 1
        try:
            self.native([each.arguments() for each in self._with(place, call)])
        except _ERRORS as error:
            if type(error) is not type(call.expected):
                self._found(call, f"it raises {error!r:.90}, and eager {call.expected!r:.90}")
        else:
            self._found(call, f"it returns, and eager raises {call.expected!r:.120}")

    def _resize(self, place: int, call: _Call) -> None:
        try:
            if not call.raises:
                self._run(self._with(place, call), "resized", only=place)
        except NotNative:
            self.report.counts["second sizes that need another variant"] += 1

    def _found(self, call: _Call, detail: str) -> None:
        self.report.findings.append(Finding(call.traced.program, "wrong", detail))
