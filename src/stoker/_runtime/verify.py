"""Comparing native results with the uncompiled graph's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stoker._errors import describe
from stoker._fx import interpret
from stoker._graph import model
from stoker._graph.model import Arg, Enum, Graph
from stoker._targets import NativeError, Run

# How many of a graph's first native calls are compared.
CALLS = 3
# A long graph gathers more rounding than assert_close allows one operator. Native code then has to
# be about as near to a float64 run as eager is.
_SAME_ORDER = 10


class _InFloat64(interpret.Lowering):
    def literal(self, arg: Arg) -> Any:
        value = super().literal(arg)
        floating = isinstance(arg, Enum) and getattr(value, "is_floating_point", False) is True
        return torch.float64 if floating else value


def compare(
    graph: Graph, native: Run, uncompiled: Callable[[list[Any]], Sequence[Any]], args: list[Any]
) -> tuple[Sequence[Any], str | None]:
    """The uncompiled results, which alone touch the caller's tensors, and any difference."""
    written = sorted(model.mutated_inputs(graph))
    copies, spare = _with_copies(args, written), _with_copies(args, written)
    before = torch.get_rng_state()
    # Native code goes first, so that nothing has happened if it asks for the call to be repeated.
    with torch.random.fork_rng(devices=[]):
        try:
            outputs, refusal = native(copies), "it refuses these inputs"
        except NativeError as error:
            outputs, refusal = None, describe(error)
    results = uncompiled(list(args))
    if outputs is None:
        return results, refusal
    expected = [*results, *(args[place] for place in written)]
    with torch.random.fork_rng(devices=[]):
        actual = [*outputs, *(copies[place] for place in written)]
        differences = {i: _difference(*pair) for i, pair in enumerate(zip(actual, expected))}
        wrong = {place: text for place, text in differences.items() if text}
        if wrong:
            torch.set_rng_state(before)
            exact = _in_float64(graph, spare, written)
            for place, text in wrong.items():
                if exact is None or not _same_order(actual[place], expected[place], exact[place]):
                    return results, f"in result {place}, {text}"
    return results, None


def _with_copies(args: list[Any], written: list[int]) -> list[Any]:
    copies = list(args)
    for place in written:
        tensor = args[place]
        storage = tensor.untyped_storage().clone()
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        copies[place] = tensor.new_empty(0).set_(storage, *layout)
    return copies


def _difference(actual: Any, expected: Any) -> str | None:
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return " ".join(str(error).split())[:300]
    return None


def _in_float64(graph: Graph, args: list[Any], written: list[int]) -> list[Any] | None:
    wide = [a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args]
    try:
        return [*interpret.Program(graph.body, _InFloat64())(wide), *(wide[i] for i in written)]
    except Exception:
        # Not every operator takes float64.
        return None


def _same_order(actual: Any, expected: Any, exact: Any) -> bool:
    if not (torch.is_tensor(actual) and actual.is_floating_point()):
        return False
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    finite = expected.isfinite()
    if _difference(actual[~finite], expected[~finite]) or not finite.any():
        return False
    native_error, eager_error = ((t - exact)[finite].abs().max() for t in (actual, expected))
    # Where eager is far from the float64 run, as with other random draws, that run proves nothing.
    trusted = eager_error <= exact[finite].abs().max() * torch.finfo(expected.dtype).eps ** 0.5
    return bool(trusted and native_error <= _SAME_ORDER * eager_error)
