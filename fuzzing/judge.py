"""Whether a result differs from eager's by more than rounding."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fuzzing.program import Program

# An error this many times eager's is no longer of the same order, as in tests/support.py.
ORDER = 10
_NUDGED_RUNS = 24
# The defaults of torch.testing.assert_close, as (rtol, atol).
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


def apart(actual: Tensor, expected: Tensor) -> Tensor:
    """The elements for which assert_close would fail."""
    if actual.dtype not in _TOLERANCES:
        return actual != expected
    return ~torch.isclose(actual, expected, *_TOLERANCES[actual.dtype], equal_nan=True)


def is_as_accurate(actual: Tensor, eager: Sequence[Tensor], exact: Tensor) -> Tensor:
    """The elements whose error is of the same order as the largest that eager makes."""
    errors = torch.stack([(each.double() - exact).abs() for each in eager])
    worst = errors.nan_to_num(0, 0, 0).max()
    return (actual.double() - exact).abs() <= ORDER * worst


def difference(
    program: Program,
    arguments: Callable[[], list[Tensor]],
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    counts: Counter[str],
) -> str | None:
    """Each sequence holds the results, and then the inputs as they were left."""
    if len(actual) != len(expected):
        return f"there are {len(actual)} values, and eager has {len(expected)}"
    wrong = {}
    for place, (ours, eager) in enumerate(zip(actual, expected)):
        if (ours.dtype, ours.shape) != (eager.dtype, eager.shape):
            return (
                f"value {place} is {ours.dtype}{[*ours.shape]}, not {eager.dtype}{[*eager.shape]}"
            )
        if (mask := apart(ours, eager)).any():
            wrong[place] = mask
    rounds = any(step.accuracy != "exact" for step in program.steps)
    if wrong and (rounds or program.has_gradients):
        wrong = _beyond_rounding(program, arguments, actual, expected, wrong, counts)
    for place, mask in wrong.items():
        ours, eager = actual[place][mask][:3].tolist(), expected[place][mask][:3].tolist()
        return f"value {place} differs in {int(mask.sum())} of {mask.numel()}: {ours}, not {eager}"
    return _shared_memory(actual, expected)


def _beyond_rounding(
    program: Program,
    arguments: Callable[[], list[Tensor]],
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    wrong: dict[int, Tensor],
    counts: Counter[str],
) -> dict[int, Tensor]:
    exact = list(expected)
    # A view of a float's bits has no float64 form.
    with contextlib.suppress(RuntimeError, IndexError, AssertionError):
        wide = program.in_float64(*arguments())
        if [each.shape for each in wide] == [each.shape for each in expected]:
            exact = wide

    def remaining(runs: list[Sequence[Tensor]]) -> dict[int, Tensor]:
        left = {}
        for place, mask in wrong.items():
            eager = [run[place] for run in runs]
            if actual[place].is_floating_point():
                # Only some of eager's kernels multiply padding by an infinite weight.
                truth = exact[place].where(exact[place].isfinite(), eager[0])
                mask = mask & ~is_as_accurate(actual[place], eager, truth)
                # Whether a value is NaN, or which infinity, can hang on the last bit of another.
                kinds = [each.isfinite() != eager[0].isfinite() for each in eager]
                kinds += [each.isnan() != eager[0].isnan() for each in eager]
                kinds += [each.isinf() & (each != eager[0]) for each in eager]
                mask = (
                    mask
                    & ~torch.stack(kinds).any(0)
                    & apart(actual[place], exact[place].to(actual[place].dtype))
                )
            elif _count_off(actual[place], exact[place]) <= ORDER * max(
                _count_off(each, exact[place]) for each in eager
            ):
                continue
            if mask.any():
                left[place] = mask
        return left

    if not remaining([expected]):
        counts["calls judged against float64"] += 1
        return {}
    left = remaining([expected, *_nudged_runs(program, arguments)])
    counts["calls judged against nudged runs"] += not left
    return left


def _count_off(values: Tensor, exact: Tensor) -> int:
    """The error of integers or bools, which have no last bits, is how many of them differ."""
    return int((values != exact).sum())


class _Nudge(torch.autograd.Function):
    """Moves each finite, nonzero element by at most one place, forwards and backwards."""

    @staticmethod
    def forward(_: object, x: Tensor) -> Tensor:
        way = torch.randint(-1, 2, x.shape).to(x.dtype)
        moved = x.nextafter(way * torch.inf)
        return _in_any_layout(x).copy_(moved.where((way != 0) & (x != 0) & x.isfinite(), x))

    @staticmethod
    def backward(context: object, gradient: Tensor) -> Tensor:
        return _Nudge.forward(context, gradient)


def _in_any_layout(x: Tensor) -> Tensor:
    """Eager picks a kernel by the layout, and its kernels differ in what they make of infinity."""
    layouts = [torch.empty_like(x), x.new_empty(x.shape), x.new_empty(*x.shape, 2)[..., 0].detach()]
    if x.dim() == 4:
        layouts.append(torch.empty_like(x, memory_format=torch.channels_last))
    return layouts[int(torch.randint(len(layouts), ()))]


def _nudged(x: Tensor) -> Tensor:
    return _Nudge.apply(x) if x.is_floating_point() else _in_any_layout(x).copy_(x)


def _nudged_runs(program: Program, arguments: Callable[[], list[Tensor]]) -> list[list[Tensor]]:
    """Eager's results, had each inexact step rounded another way, or met another layout.

    One run can be right by luck, and a comparison or an argmax turns a last bit into a whole step.
    """
    runs = []
    torch.manual_seed(program.seed)
    for _ in range(_NUDGED_RUNS):
        args = arguments()
        with contextlib.suppress(RuntimeError, IndexError, AssertionError):
            nudged = program(*args, nudge=_nudged)
            runs.append(nudged + args)
    return runs


def _shared_memory(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
    owners: dict[int, int] = {}
    for place, tensor in enumerate(actual):
        first = owners.setdefault(_storage(tensor), place)
        if tensor.numel() and _storage(expected[first]) != _storage(expected[place]):
            return f"values {first} and {place} share memory, and eager's do not"
    return None


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
