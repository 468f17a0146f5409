"""Telling a wrong result from rounding.

A result that is close to the uncompiled one passes at once. Any other passes only if rounding
explains it: it is about as near to a float64 run as eager is, or it differs only where and as much
as eager itself does when each operator's last bits are shaken. The latter covers ties.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from stoker._fx import interpret, names
from stoker._graph import ops
from stoker._graph.model import Arg, Enum, Node
from stoker._torch import operators, tensors

# Runs the graph again on fresh inputs, each through a function, and gives what is compared.
Rerun = Callable[[interpret.Lowering, Callable[[Any], Any]], Sequence[Any]]
_SAME_ORDER = 10
# The pairs of shaken runs, and how much further than in those a value may move.
_SHAKES, _REACH = 3, 4
# These may choose either of two equal elements, or subtract a mean and so magnify its rounding.
_SENSITIVE = re.compile(
    r"topk|(arg)?sort|kthvalue|(nan)?median|mode|(var|std)(_mean)?|_?native_\w+_norm\w*"
)


def find(
    actual: Sequence[Any], expected: Sequence[Any], rerun: Rerun, lenient: bool
) -> tuple[int, str] | None:
    """The first value that differs, and how. `lenient` passes a long graph's rounding at once."""
    suspects: dict[int, torch.Tensor] = {}
    for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if theirs is not None:
            if _form(ours) != _form(theirs):
                return place, f"it is {_form(ours)}, and should be {_form(theirs)}"
            if (wrong := _wrong(_tensor(ours), _tensor(theirs), lenient)) is not None:
                suspects[place] = wrong
    pairs = {place: (_tensor(actual[place]), _tensor(expected[place])) for place in suspects}
    if any(ours.is_floating_point() for ours, _ in pairs.values()):
        # Not every operator takes float64.
        with contextlib.suppress(Exception):
            exact = rerun(_InFloat64(), _widened)
            pairs = {at: pair for at, pair in pairs.items() if not _as_accurate(*pair, exact[at])}
    spreads = {at: torch.zeros(pair[1].shape, dtype=torch.float64) for at, pair in pairs.items()}
    for shaken in _shaken_runs(rerun) if pairs else ():
        for at, (_, theirs) in pairs.items():
            if _form(shaken[at]) == _form(expected[at]):
                spreads[at] = spreads[at].maximum(_distance(_tensor(shaken[at]), theirs))
        pairs = {at: p for at, p in pairs.items() if not _unstable(*p, suspects[at], spreads[at])}
        if not pairs:
            break
    return next(((at, _describe(*pair, suspects[at])) for at, pair in pairs.items()), None)


def _form(value: Any) -> str:
    if not torch.is_tensor(value):
        return type(value).__name__
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def _tensor(value: Any) -> torch.Tensor:
    if torch.is_tensor(value):
        return value.detach().cpu()
    return torch.tensor(value, dtype=torch.float64 if type(value) is float else None)


def _wrong(ours: torch.Tensor, theirs: torch.Tensor, lenient: bool) -> torch.Tensor | None:
    """Which elements are not close, if any."""
    if not (ours.is_floating_point() or ours.is_complex()) or not ours.numel():
        return None if torch.equal(ours, theirs) else ours != theirs
    relative, absolute = tensors.tolerances(ours.dtype)
    if lenient and ours.itemsize > 1:
        slack = torch.finfo(ours.dtype).eps * (256 if ours.itemsize > 2 else 2)
        relative, absolute = max(relative, slack), absolute + slack * _typical(theirs)
    if ours.itemsize < 4:
        ours, theirs = ours.float(), theirs.float()
    if (ours - theirs).abs().max() <= absolute:
        return None
    wrong = ~torch.isclose(ours, theirs, relative, absolute, equal_nan=True)
    return wrong if wrong.any() else None


def _typical(tensor: torch.Tensor) -> float:
    """The size of its usual element, which zeros and a mask's huge values do not sway."""
    sizes = tensor.flatten()[:: tensor.numel() // 1024 | 1].abs().double()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    return 2 * float(sizes.kthvalue(len(sizes) // 4 + 1).values) if len(sizes) else 0


def _distance(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """Zero between equal infinities and between NaNs, and infinite from either to anything else."""
    wide = torch.complex128 if ours.is_complex() else torch.float64
    ours, theirs = ours.to(wide), theirs.to(wide)
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    return (ours - theirs).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _as_accurate(ours: torch.Tensor, theirs: torch.Tensor, exact: Any) -> bool:
    if not ours.is_floating_point() or not torch.is_tensor(exact) or exact.shape != ours.shape:
        return False
    exact, apart = _tensor(exact), _distance(ours, theirs) > 0
    # Where eager overflows and float64 does not, either result is right.
    finite = theirs.double().isfinite()
    errors, eager_errors = _distance(ours, exact), _distance(theirs, exact)
    precision = torch.finfo(ours.dtype).eps
    if (apart & ~finite & ~(errors <= precision**0.5 * exact.abs())).any():
        return False
    if not (apart & finite).any():
        return True
    error, eager_error = errors[finite].max(), eager_errors[finite].max()
    # Where eager is far from the float64 run, as with other random draws, that run proves nothing.
    trusted = eager_error <= exact[finite].abs().max() * precision**0.5
    return bool(error <= eager_error * (_SAME_ORDER if trusted else precision**0.5))


def _unstable(
    ours: torch.Tensor, theirs: torch.Tensor, wrong: torch.Tensor, spread: torch.Tensor
) -> bool:
    distance, moved = _distance(ours, theirs)[wrong], spread[wrong] > 0
    if ours.is_floating_point() or ours.is_complex():
        # A few runs can leave one element nearly still, so each may move as far as the average.
        usual = spread.masked_fill(spread.isinf(), 0).mean()
        moved = distance <= _REACH * spread[wrong].clamp(min=usual)
    # Of thousands of ties, a few fall the same way in every run.
    return bool(moved.float().mean() >= 0.9)


def _describe(ours: torch.Tensor, theirs: torch.Tensor, wrong: torch.Tensor) -> str:
    distance = _distance(ours, theirs).masked_fill(~wrong, -1)
    index = tuple(map(int, torch.unravel_index(distance.argmax(), distance.shape)))
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ by up to {distance.max():.3g}:"
        f" at {list(index)} it has {ours[index].item():.7g} for {theirs[index].item():.7g}"
    )


def _widened(value: Any) -> Any:
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


class _InFloat64(interpret.Lowering):
    def literal(self, arg: Arg) -> Any:
        value = super().literal(arg)
        floating = isinstance(arg, Enum) and getattr(value, "is_floating_point", False) is True
        return torch.float64 if floating else value


def _shaken_runs(rerun: Rerun) -> Iterator[Sequence[Any]]:
    """In pairs with opposite noise, so that a near tie falls the other way in one of the two."""
    for seed in range(_SHAKES):
        for sign in (1, -1):
            try:
                yield rerun(_Shaken(seed, sign), lambda value: value)
            except Exception:
                # Noise can push a value out of an operator's range.
                continue


class _Shaken(interpret.Lowering):
    def __init__(self, seed: int, sign: int) -> None:
        self.generator, self.sign = torch.Generator().manual_seed(seed), sign

    def function(self, node: Node) -> Callable[..., Any]:
        function = super().function(node)
        if node.op not in ops.tensor_ops():
            return function
        name = node.op.split(".")[1]
        if operators.returns_views(names.resolve(node.op)):
            return function

        def shaken(*args: Any, **kwargs: Any) -> Any:
            if _SENSITIVE.fullmatch(name) and args[0].is_floating_point():
                noise = self._noise(args[0]) * (args[0].abs() + (_typical(args[0]) or 1))
                args = (args[0] + noise.nan_to_num(0, 0, 0), *args[1:])
            result = function(*args, **kwargs)
            for tensor in filter(torch.is_tensor, interpret.flatten(result)):
                if name.removeprefix("new_").startswith("empty"):
                    tensor.fill_(torch.nan if tensor.is_floating_point() else self.sign > 0)
                elif tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel():
                    self._shake(tensor)
            return result

        return shaken

    def _shake(self, tensor: torch.Tensor) -> None:
        # Terms of both signs cancel, which leaves errors as large as those of a usual element.
        floor = _typical(tensor) if (tensor < 0).any() and (tensor > 0).any() else 0
        noise = self._noise(tensor) * (tensor.abs() + floor)
        # Whole numbers are mostly exact, and may be used as indices.
        tensor += noise.nan_to_num(0, 0, 0) * (tensor != tensor.round())

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        size = torch.finfo(like.dtype).eps * (4 if like.itemsize > 2 else 1) * self.sign
        return (torch.randn(like.shape, generator=self.generator) * size).to(like)
