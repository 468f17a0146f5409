"""One call, run uncompiled and natively. Only the uncompiled run has effects."""

import collections
import contextlib
import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stoker._errors import describe
from stoker._fx import attention, interpret, names
from stoker._graph import model, ops
from stoker._graph.model import Graph
from stoker._log import log
from stoker._native import overlap
from stoker._supply.checks import differences, errors
from stoker._supply.checks.examples import with_copies
from stoker._targets import NativeError, Run
from stoker._torch.tensors import pytree, uncounted_writes

Uncompiled = Callable[[list[Any]], Sequence[Any]]


@dataclass
class Outcome:
    # The uncompiled graph's.
    results: Sequence[Any]
    # False if the two runs could not be compared, which says nothing of the code.
    conclusive: bool = False
    difference: str | None = None
    # The CPU time that this thread spent in native code, over that in the uncompiled graph.
    # Infinite if the second includes a full collection of garbage, which could hide slow code.
    ratio: float = 0
    # For code that rounds to fewer bits, this is measured in place of a difference.
    error: float | None = None
    # Whether native code took the inputs.
    ran: bool = True


class _Tape:
    """Lets custom operators run once. Later runs get the same results, and their arguments are
    compared like outputs."""

    def __init__(self) -> None:
        self.recorded: dict[str, list[tuple[Any, torch.Tensor]]] = collections.defaultdict(list)

    @contextlib.contextmanager
    def playing(self, record: bool, cast: Callable[[Any], Any]) -> Iterator[dict[str, list[Any]]]:
        given: dict[str, list[Any]] = collections.defaultdict(list)
        turns: collections.Counter[str] = collections.Counter()

        def call(op: str, run: Callable[[], Any], arguments: Any) -> Any:
            given[op] += filter(torch.is_tensor, pytree.tree_leaves(_cloned(arguments)))
            if record:
                with interpret.intercepting(None):
                    result = run()
                self.recorded[op].append((_cloned(result), torch.get_rng_state()))
                return result
            result, stream = self.recorded[op][turns[op]]
            turns[op] += 1
            torch.set_rng_state(stream)
            return pytree.tree_map(cast, _cloned(result))

        with interpret.intercepting(call):
            yield given


def _cloned(values: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, _copy, values)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    is_bytes = overlap.is_plain(tensor) and tensor.dtype == torch.bool
    return overlap.copy_of(tensor) if is_bytes else tensor.detach().clone()


def run(
    graph: Graph, native: Run, uncompiled: Uncompiled, args: list[Any], exacting: bool, rounds: bool
) -> Outcome:
    """`exacting` is verify=True, under which custom operators run in both, natively first."""
    gpus = {arg.device for arg in args if torch.is_tensor(arg) and arg.is_cuda}
    # A graph names no GPU by its index, so it runs on the current one.
    with torch.cuda.device(*gpus) if gpus else contextlib.nullcontext():
        return _run(graph, native, uncompiled, args, exacting, rounds, gpus)


def _run(
    graph: Graph,
    native: Run,
    uncompiled: Uncompiled,
    args: list[Any],
    exacting: bool,
    rounds: bool,
    gpus: set[torch.device],
) -> Outcome:
    written = sorted(model.mutated_inputs(graph))
    nodes = list(model.walk(graph.body))
    custom = any(ops.is_opaque(node.op) for node in nodes)
    draws = custom or any(map(names.draws, nodes))
    unwritten = {f"output {place}" for place in attention.state_outputs(graph)}
    tape = _Tape() if custom and not exacting else None
    start = _streams(gpus) if draws else []

    def observed(
        function: Run, inputs: list[Any], cast: Callable[[Any], Any] | None = None
    ) -> tuple[Any, dict[Any, Any]]:
        """The results, and by name all that is compared. Only the first run has no `cast`."""
        given: dict[str, list[Any]] = {}
        with contextlib.ExitStack() as stack:
            if tape:
                given = stack.enter_context(tape.playing(cast is None, cast or _as_is))
            if cast and draws:
                stack.callback(_set_streams, gpus, _streams(gpus))
                _set_streams(gpus, start)
            results = function(list(inputs))
            seen = {f"output {place}": value for place, value in enumerate(results or ())}
            seen |= {f"the write to input {place}": inputs[place] for place in written}
            for op, values in sorted(given.items()):
                seen |= {f"value {at} passed to {op}": value for at, value in enumerate(values)}
            return results, seen | dict(enumerate(_streams(gpus) if draws else ()))

    def rerun(lowering: interpret.Lowering, cast: Callable[[Any], Any]) -> list[Any]:
        inputs = [*map(cast, with_copies(graph, before, written))]
        with interpret.as_traced():
            seen = observed(interpret.Program(graph.body, lowering), inputs, cast)[1]
        return [seen[name] for name in compared]

    def natively() -> tuple[Any, dict[Any, Any], float] | Exception:
        began = time.thread_time()
        try:
            found = observed(native, with_copies(graph, before, written), _as_is)
        except Exception as error:
            return error
        return *found, time.thread_time() - began

    before = with_copies(graph, args, written)
    early = natively() if exacting else None
    sweeps, began = gc.get_stats()[-1], time.thread_time()
    # The caller counts the writes, as it does for native code.
    with uncounted_writes(args[at] for at in written):
        results, expected = observed(interpret.Uncompiled(graph.body) if tape else uncompiled, args)
    outcome, seconds = Outcome(results), time.thread_time() - began
    is_timed = gc.get_stats()[-1] == sweeps
    try:
        if isinstance(ran := early or natively(), Exception):
            raise ran
        outputs, actual, native_seconds = ran
        outcome.ratio = native_seconds / max(seconds, 1e-9) if is_timed else math.inf
        outcome.ran = outputs is not None
        streams = [name for name in expected if not isinstance(name, str)]
        # Streams end apart when another thread draws meanwhile, and the results then differ too.
        if outputs is None or not all(torch.equal(actual[n], expected[n]) for n in streams):
            return outcome
        compared = [name for name in expected if isinstance(name, str) and name not in unwritten]
        with interpret.as_traced():
            pairs = [actual[name] for name in compared], [expected[name] for name in compared]
            found = None if rounds else differences.find(*pairs, rerun, lenient=not exacting)
            outcome.error = errors.error_of(*pairs) if rounds else None
        outcome.conclusive = True
        outcome.difference = f"in {compared[found[0]]}, {found[1]}" if found else None
    except NativeError as error:
        outcome.conclusive = not error.lacked_memory
        outcome.difference = f"it fails where eager does not: {describe(error)}"
    except Exception:
        log.info("stoker: native code could not be compared", exc_info=True)
    return outcome


def _as_is(value: Any) -> Any:
    return value


def _streams(gpus: set[torch.device]) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]


def _set_streams(gpus: set[torch.device], states: list[torch.Tensor]) -> None:
    torch.set_rng_state(states[0])
    for gpu, state in zip(gpus, states[1:]):
        torch.cuda.set_rng_state(state, gpu)
