"""When a graph's variants are checked, and what follows from the verdict.

A call that finds no code leaves an example, on which the code is checked in the background when it
comes. Where there is no example, the variant's first call runs both ways. Code that rounds to fewer
bits has its error measured instead, and again on a sample of its calls.
"""

import contextlib
import functools
import math
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from stoker._background import openmp
from stoker._background.tasks import COMPUTE, Task, runner
from stoker._fx import interpret
from stoker._graph import expr, model
from stoker._log import warn_once
from stoker._native import mapped, pages
from stoker._native.frozen import NotPrepared, Observer
from stoker._native.variants import OTHER_LAYOUT, Loaded, Symbols, Variants
from stoker._report import ledger
from stoker._supply.checks import errors, examples, trials, verdicts, vouched
from stoker._supply.checks.examples import Example
from stoker._supply.checks.verdicts import Slower, Verdict
from stoker._targets import Run

# How many calls verify=True compares, and how many may be inconclusive before the default gives up.
CALLS = 3
# Code is clearly slower if the best of its runs takes this much longer than the best uncompiled.
_SLOWER, _TIMINGS = 1.5, 5
# A loss of fewer seconds is the fixed cost of a call, or noise.
_NEGLIGIBLE = 50e-6
_CHECKING = "its native code is being compared with eager"
_MEASURING = "the error of rounding is being measured"


class Checker:
    def __init__(self, variants: Variants, step_up: errors.StepUp) -> None:
        self.variants, self.graph, self.settings = variants, variants.graph, variants.settings
        self._example: Example | None = None
        self._meter = errors.Meter(variants, step_up)
        # Code that is being checked in the background, and is in no table yet.
        self.waiting: list[Loaded] = []

    @functools.cached_property
    def _unnoticed(self) -> bool:
        return examples.runs_unnoticed(self.graph)

    @property
    def _in_background(self) -> bool:
        return self.settings.verify is None and self._unnoticed

    def expect(self, symbols: Symbols, args: Sequence[Any]) -> None:
        """Keep this call for the code that is on its way."""
        if self._example is None and not self.settings.waits and self._in_background:
            self._example = Example(self.graph, symbols, args)

    def forget(self, symbols: Symbols) -> None:
        if (example := self._example) and example.symbols == symbols:
            self._example = None

    def has_code_for(self, symbols: Symbols) -> bool:
        return any(expr.hold(each.variant.guards, symbols) for each in self.waiting.copy())

    def admit(self, loaded: Loaded) -> None:
        """Publish newly loaded code: after its check, or with the trials that it still needs."""
        verify, example = self.settings.verify, self._example
        home, publish = self.settings.home, self.variants.publish
        verdict = verdicts.read(home, loaded.variant, self.graph) if verify is None else None
        if loaded.rounds and not self._unnoticed:
            publish(replace(loaded, trials=CALLS))
        elif verdict is not None and (verdict.error or 0) <= self.settings.tolerance:
            if not self._rejects(verdict):
                publish(replace(loaded, slow=self._slow_sizes(verdict)))
                self._share(loaded, verdict)
        elif example and expr.hold(loaded.variant.guards, example.symbols):
            self._example = None
            self.waiting.append(loaded)
            work = functools.partial(self._check_and_publish, loaded, example)
            runner.add(Task(COMPUTE, self.variants.row, work, _CHECKING))
        else:
            publish(replace(loaded, trials=0 if verify is False else CALLS))

    def sampler(self, loaded: Loaded, symbols: Symbols) -> Observer | None:
        if not loaded.rounds:
            return None
        # The table holds the result, and must not keep itself alive through it.
        sample = weakref.WeakMethod(self._sample)
        return lambda *call: alive(loaded, symbols, *call) if (alive := sample()) else None

    def trial(
        self,
        loaded: Loaded,
        symbols: Symbols,
        args: list[Any],
        uncompiled: trials.Uncompiled,
        prepares: bool,
    ) -> Sequence[Any]:
        """A call that is also a check. Its results are the uncompiled graph's."""
        row, exacting = self.variants.row, self.settings.verify is True
        if loaded.frozen:
            loaded.frozen.find([args[place] for place in loaded.frozen.places], prepares)
        native, began = loaded.run(symbols, wait=True), time.perf_counter()
        try:
            outcome = self._compared(loaded, native, uncompiled, args, exacting)
        except Exception:
            row.eager_calls += 1
            raise
        self._meter.charge(time.perf_counter() - began if self._meter.has_measured else 0)
        if outcome.error is not None and not self._meter.accepts(outcome.error, symbols, args):
            row.eager_calls += 1
            return outcome.results
        verdict = Verdict(outcome.difference, error=outcome.error)
        if outcome.conclusive and not exacting:
            verdicts.write(self.settings.home, loaded.variant, self.graph, verdict)
        if not outcome.ran:
            row.fail("layout", OTHER_LAYOUT)
        if not outcome.ran or (outcome.conclusive and self._rejects(verdict)):
            row.count_eager()
            return outcome.results
        row.native_calls += 1
        left = 0 if outcome.conclusive and not exacting else loaded.trials - 1
        self.variants.change(loaded.variant, trials=left)
        if not outcome.conclusive and not left:
            message = f"the native code of {row.name} could not be compared with eager's"
            warn_once(
                message, f"{message}, and is used unchecked; STOKER_LOG=info says more", row.where
            )
        elif not left and outcome.ratio > _SLOWER and self._minds_speed and self._in_background:
            work = functools.partial(self._time, loaded, Example(self.graph, symbols, args))
            runner.add(Task(COMPUTE, None, work, _CHECKING))
            runner.start()
        elif not left:
            self._share(loaded, verdict)
        return outcome.results

    def _compared(
        self, loaded: Loaded, native: Run, uncompiled: Any, args: list[Any], exacting: bool
    ) -> trials.Outcome:
        """On these inputs and, if they prove nothing, on others too."""
        others = None
        if self._unnoticed and not loaded.rounds:
            given = [at for at, spec in enumerate(self.graph.inputs) if _is_argument(spec)]
            if others := examples.livelier(args, given):
                written = set(model.mutated_inputs(self.graph)).difference(given)
                others = examples.with_copies(self.graph, others, written)
        outcome = trials.run(self.graph, native, uncompiled, args, exacting, loaded.rounds)
        if others and outcome.conclusive and not outcome.difference:
            # Eager may refuse values that the program never gives it.
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                again = trials.run(self.graph, native, uncompiled, others, False, False)
                outcome.difference = again.difference if again.conclusive else None
        return outcome

    def _sample(
        self, loaded: Loaded, symbols: Symbols, args: list[Any], calls: int, began: float
    ) -> None:
        if not self._meter.wants_sample(calls, began, self._unnoticed):
            return
        began = time.perf_counter()
        if self._unnoticed and (example := Example(self.graph, symbols, args)).is_kept:
            work = functools.partial(self._measure, loaded, example, time.perf_counter() - began)
            self._meter.sampling = runner.add(Task(COMPUTE, None, work, _MEASURING))
            runner.start()
        else:
            self.variants.change(loaded.variant, trials=1)

    def _measure(self, loaded: Loaded, example: Example, seconds: float) -> None:
        began = time.thread_time()
        self._verdict(loaded, example, timed=False)
        self._meter.charge(seconds + time.thread_time() - began)

    def _time(self, loaded: Loaded, example: Example) -> None:
        if verdict := self._recorded(loaded, example):
            self.variants.change(loaded.variant, slow=self._slow_sizes(verdict))

    def _check_and_publish(self, loaded: Loaded, example: Example) -> None:
        checked = replace(loaded, trials=CALLS)
        try:
            if verdict := self._recorded(loaded, example):
                checked = replace(loaded, slow=self._slow_sizes(verdict))
        finally:
            # Code that was rejected has closed the table.
            self.variants.publish(checked)
            self.waiting.remove(loaded)

    def _recorded(self, loaded: Loaded, example: Example) -> Verdict | None:
        if verdict := self._verdict(loaded, example, self._minds_speed):
            verdicts.write(self.settings.home, loaded.variant, self.graph, verdict)
            self._rejects(verdict)
            self._share(loaded, verdict)
        return verdict

    def _share(self, loaded: Loaded, verdict: Verdict) -> None:
        """An error of rounding is of this model's weights, and a timing of this host."""
        if verdict == Verdict():
            vouched.publish(self.settings, loaded.variant, self.graph)

    def _verdict(self, loaded: Loaded, example: Example, timed: bool) -> Verdict | None:
        """None if the graph has stepped up, or if the weights went or frozen ones changed
        meanwhile. A call is then checked instead."""
        args: Any = example.inputs()
        if self.variants.table.closed or args is None:
            return None
        weights = [args[place] for place in example.lasting] if loaded.frozen else []
        uncompiled = interpret.Uncompiled(self.graph.body, _InBackground(weights))
        written = model.mutated_inputs(self.graph)

        def inputs() -> list[Any]:
            return examples.with_copies(self.graph, args, written)

        try:
            # The other cores are the user's, and one thread's CPU time is safe from their load.
            with openmp.one_core():
                native, _ = loaded.with_weights(example.symbols, args), uncompiled.program
                outcome = self._compared(loaded, native, uncompiled, inputs(), False)
                if outcome.difference:
                    # An optimizer may have stepped between the two runs, and cannot reach copies.
                    args = examples.with_copies(self.graph, args, example.lasting)
                    native = loaded.with_weights(example.symbols, args)
                    outcome = self._compared(loaded, native, uncompiled, inputs(), False)
                ratio = outcome.ratio if outcome.conclusive and not outcome.difference else 0
                if ratio > _SLOWER and timed:
                    ratio = _ratio(native, uncompiled, inputs, time.thread_time)
                if loaded.rounds and loaded.frozen and not loaded.frozen.is_prepared(args):
                    return None
            if ratio > _SLOWER and timed:
                # By the clock, pauses would count.
                unpaused = interpret.Uncompiled(self.graph.body)
                ratio = min(ratio, _ratio(native, unpaused, inputs, time.perf_counter))
        except (NotPrepared, RuntimeError, IndexError, ValueError):
            # The example's own call failed too, or the weights are not ready.
            return None
        # This thread's temporaries lie in a heap of its own, which no call would use again.
        pages.give_back()
        error = outcome.error
        if not outcome.conclusive or not (
            error is None or self._meter.accepts(error, example.symbols, args)
        ):
            return None
        slow = ratio > _SLOWER and timed
        slower = Slower(verdicts.this_host(), example.symbols, ratio) if slow else None
        return Verdict(outcome.difference, slower, error)

    @property
    def _minds_speed(self) -> bool:
        return not self.settings.strict and not self.settings.target_chosen

    def _rejects(self, verdict: Verdict) -> bool:
        if verdict.difference is not None:
            self.variants.set_aside(f"verify found that native code differs: {verdict.difference}")
        return verdict.difference is not None

    def _slow_sizes(self, verdict: Verdict) -> frozenset[Symbols]:
        slower, row = verdict.slower, self.variants.row
        if slower is None or not self._minds_speed or slower.host != verdicts.this_host():
            return frozenset()
        sizes = f" at the sizes {list(slower.symbols)}" * bool(slower.symbols)
        reason = f"native code takes {slower.ratio:.1f} times as long on this host{sizes}"
        if slower.symbols:
            ledger.excused(row.name, reason, row.where)
        else:
            row.note, row.excused = reason, True
        return frozenset([slower.symbols])


def _is_argument(spec: object) -> bool:
    return isinstance(spec, model.Tensor) and spec.role == "argument"


class _InBackground(interpret.Lowering):
    """Gives way to calls, and keeps no more of a checkpoint in memory than one operator reads."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self._weights = {id(weight) for weight in weights}

    def _read(self, arg: Any) -> Any:
        alias = mapped.alias(arg) if id(arg) in self._weights else None
        return arg if alias is None else alias

    def function(self, node: model.Node) -> Callable[..., Any]:
        runner.give_way()
        function = super().function(node)

        def step(*args: Any, **kwargs: Any) -> Any:
            runner.give_way()
            return function(*map(self._read, args), **kwargs)

        return step


def _ratio(
    native: Callable[[list[Any]], object],
    uncompiled: Callable[[list[Any]], object],
    inputs: Callable[[], list[Any]],
    clock: Callable[[], float],
) -> float:
    best = [math.inf, math.inf]
    for _ in range(_TIMINGS):
        for place, run in enumerate((native, uncompiled)):
            args, began = inputs(), clock()
            run(args)
            best[place] = min(best[place], clock() - began)
    return best[0] / max(best[1], 1e-9) if best[0] - best[1] > _NEGLIGIBLE else 1.0
