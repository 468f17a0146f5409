"""When a graph's variants are checked, and what follows from the verdict.

A call that finds no code leaves an example, on which the code is checked in the background when it
comes. Where there is no example, the variant's first call runs both ways. Code that rounds to fewer
bits has its error measured instead, and again on the first calls with each set of weights.
"""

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
from stoker._native import pages
from stoker._native.frozen import NotPrepared, Sample
from stoker._native.variants import Loaded, Symbols, Variants
from stoker._native.weights import Stamp
from stoker._report import ledger
from stoker._supply.checks import errors, examples, trials, verdicts
from stoker._supply.checks.examples import Example
from stoker._supply.checks.verdicts import Slower, Verdict

# How many calls verify=True compares, and how many may be inconclusive before the default gives up.
CALLS = 3
# Code is clearly slower if the best of its runs takes this much longer than the best uncompiled.
_SLOWER, _TIMINGS = 1.5, 5
# A loss of fewer seconds is the fixed cost of a call, or noise.
_NEGLIGIBLE = 50e-6
_CHECKING = "its native code is being compared with eager"


class Checker:
    def __init__(self, variants: Variants, step_up: errors.StepUp) -> None:
        self.variants, self.graph, self.settings = variants, variants.graph, variants.settings
        self._example: Example | None = None
        self._meter = errors.Meter(variants, step_up)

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

    def admit(self, loaded: Loaded) -> None:
        """Put newly loaded code in the table, with the checks that it still has to pass."""
        verify, example = self.settings.verify, self._example
        verdict = verdicts.read(self.settings.home, loaded.variant) if verify is None else None
        if loaded.rounds and not self._unnoticed:
            self.variants.add(replace(loaded, trials=CALLS))
        elif verdict is not None and (verdict.error or 0) <= self.settings.tolerance:
            if not self._rejects(verdict):
                self.variants.add(replace(loaded, slow=self._slow_sizes(verdict)))
        elif example and expr.hold(loaded.variant.guards, example.symbols):
            self._example = None
            self.variants.add(replace(loaded, trials=CALLS, held=True))
            work = functools.partial(self._check_example, loaded, example)
            runner.add(Task(COMPUTE, self.variants.row, work, _CHECKING))
        else:
            self.variants.add(replace(loaded, trials=0 if verify is False else CALLS))

    def sampler(self, loaded: Loaded, symbols: Symbols) -> Sample | None:
        if not (loaded.rounds and self._unnoticed):
            return None
        # The table holds the result, and must not keep itself alive through it.
        sample = weakref.WeakMethod(self._sample)
        return lambda args: alive(loaded, symbols, args) if (alive := sample()) else None

    def trial(
        self, loaded: Loaded, symbols: Symbols, args: list[Any], uncompiled: trials.Uncompiled
    ) -> Sequence[Any]:
        """A call that is also a check. Its results are the uncompiled graph's."""
        row, exacting = self.variants.row, self.settings.verify is True
        if loaded.frozen:
            loaded.frozen.inputs(args, self.settings.waits)
        native = loaded.run(symbols, wait=True)
        try:
            outcome = trials.run(self.graph, native, uncompiled, args, exacting, loaded.rounds)
        except Exception:
            row.eager_calls += 1
            raise
        if outcome.error is not None and not self._meter.accepts(outcome.error, symbols, args):
            row.eager_calls += 1
            return outcome.results
        verdict = Verdict(outcome.difference, error=outcome.error)
        if outcome.conclusive and not exacting:
            verdicts.write(self.settings.home, loaded.variant, verdict)
        if outcome.conclusive and self._rejects(verdict):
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
            example = Example(self.graph, symbols, args)
            runner.add(Task(COMPUTE, None, lambda: self._check_example(loaded, example), _CHECKING))
            runner.start()
        return outcome.results

    def _sample(self, loaded: Loaded, symbols: Symbols, args: list[Any]) -> None:
        example = Example(self.graph, symbols, args)
        if example.is_kept:
            work = functools.partial(self._verdict, loaded, example, timed=False)
            runner.add(Task(COMPUTE, None, work, "the error of rounding is being measured"))
            runner.start()
        elif self.variants.row.error is None:
            self.variants.change(loaded.variant, trials=1)

    def _check_example(self, loaded: Loaded, example: Example) -> None:
        try:
            if (verdict := self._verdict(loaded, example, self._minds_speed)) is not None:
                verdicts.write(self.settings.home, loaded.variant, verdict)
                if not self._rejects(verdict):
                    self.variants.change(loaded.variant, trials=0, slow=self._slow_sizes(verdict))
        finally:
            self.variants.change(loaded.variant, held=False)

    def _verdict(self, loaded: Loaded, example: Example, timed: bool) -> Verdict | None:
        """None if the graph has stepped up, or if the weights went or changed meanwhile. A call is
        then checked instead."""
        if self.variants.table.closed or (found := example.inputs()) is None:
            return None
        (args, weights), written = found, model.mutated_inputs(self.graph)
        held, stamp = [weight.untyped_storage() for weight in weights], Stamp(weights)
        native = loaded.run(example.symbols, wait=True)
        uncompiled = interpret.Uncompiled(self.graph.body, _GivingWay())
        inputs = functools.partial(examples.with_copies, self.graph, args, written)
        try:
            # The other cores are the user's, and one thread's CPU time is safe from their load.
            with openmp.one_core():
                if loaded.frozen:
                    loaded.frozen.inputs(args, wait=True)
                _ = uncompiled.program
                outcome = trials.run(self.graph, native, uncompiled, inputs(), False, loaded.rounds)
                ratio = outcome.ratio if outcome.conclusive and not outcome.difference else 0
                if ratio > _SLOWER and timed:
                    ratio = _ratio(native, uncompiled, inputs, time.thread_time)
            if ratio > _SLOWER and timed:
                # By the clock, pauses would count.
                unpaused = interpret.Uncompiled(self.graph.body)
                ratio = min(ratio, _ratio(native, unpaused, inputs, time.perf_counter))
        except (NotPrepared, RuntimeError, IndexError, ValueError):
            # The example's own call failed too, or the weights are not ready.
            return None
        # This thread's temporaries lie in a heap of its own, which no call would use again.
        pages.give_back()
        if not outcome.conclusive or not stamp.holds(weights):
            return None
        del held
        if (error := outcome.error) is not None and not self._meter.accepts(
            error, example.symbols, args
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


class _GivingWay(interpret.Lowering):
    def function(self, node: model.Node) -> Callable[..., Any]:
        runner.give_way()
        function = super().function(node)

        def step(*args: Any, **kwargs: Any) -> Any:
            runner.give_way()
            return function(*args, **kwargs)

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
