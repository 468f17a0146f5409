"""The error of code that rounds to fewer bits: measuring it, and holding it to `tolerance`."""

import math
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stoker._background.tasks import Task
from stoker._log import warn_once
from stoker._native.variants import Symbols, Variants

StepUp = Callable[[str, Symbols, list[Any]], None]
# Results are widened this many elements at a time, since logits can be large.
_PIECE = 1 << 20
# The first calls with each set of weights are sampled. Later samples get this share of the calls'
# time, after a head start of some seconds, and leave some calls out between them.
_FIRST_CALLS, _SHARE, _HEAD_START, _LEAST_GAP = 3, 0.015, 0.05, 32


def error_of(rounded: Sequence[Any], full: Sequence[Any]) -> float:
    """The relative error of the worst floating result.

    Where there is none, as for a graph that ends in `argmax`, it is the share of the elements that
    differ.
    """
    pairs = [pair for pair in zip(rounded, full, strict=True) if torch.is_tensor(pair[1])]
    floating = [pair for pair in pairs if pair[1].is_floating_point() or pair[1].is_complex()]
    errors = [
        (_relative if floating else _share)(ours, theirs)
        if ours.shape == theirs.shape
        else math.inf
        for ours, theirs in floating or pairs
    ]
    return max(errors, default=0.0)


def _relative(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    wide, apart, whole = torch.complex128 if ours.is_complex() else torch.float64, 0.0, 0.0
    # A mask's "minus infinity" may be the least finite number, which would hide every error.
    largest = torch.finfo(theirs.dtype).max / 2
    for pieces in zip(*(each.detach().flatten().split(_PIECE) for each in (ours, theirs))):
        mine, exact = (piece.to(wide) for piece in pieces)
        counted = (mine.abs() < largest) | (exact.abs() < largest)
        apart += float((mine - exact).where(counted, 0).abs().square().sum())
        whole += float(exact.where(counted, 0).abs().square().sum())
    if not apart:
        return 0.0
    return math.sqrt(apart / whole) if whole and math.isfinite(apart) else math.inf


def _share(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return int((ours != theirs).sum()) / max(theirs.numel(), 1)


class Meter:
    def __init__(self, variants: Variants, step_up: StepUp) -> None:
        self.variants, self._step_up = variants, weakref.WeakMethod(step_up)
        self.has_measured = False
        # The seconds that samples may still take, and the calls since the latest.
        self._credit, self._gap = _HEAD_START, 0
        self.sampling: Task | None = None

    def wants_sample(self, calls: int, began: float, in_background: bool) -> bool:
        """After a call that `began` then, and brings those with its weights to `calls`."""
        self._credit += _SHARE * (time.perf_counter() - began)
        self._gap += 1
        is_due = self._credit > 0 and self._gap >= _LEAST_GAP
        is_first = calls <= (_FIRST_CALLS if in_background else 1)
        if is_first or (is_due and (self.sampling is None or self.sampling.done)):
            self._gap = 0
        return not self._gap

    def charge(self, seconds: float) -> None:
        self._credit = min(self._credit, _HEAD_START) - seconds

    def accepts(self, error: float, symbols: Symbols, args: list[Any]) -> bool:
        """Show the error of this call, or give the graph's rounding up because of it."""
        row, settings = self.variants.row, self.variants.settings
        if error <= settings.tolerance:
            row.error, self.has_measured = max(error, row.error or 0), True
            return True
        reason = (
            f"its error in {settings.rounding} was {error:.3g}, and the tolerance is"
            f" {settings.tolerance:g}"
        )
        if self.variants.close() and (step_up := self._step_up()):
            message = f"{row.name} steps up to {settings.stepped_up().rounding} precision: {reason}"
            message += ". A higher `tolerance` would keep it"
            warn_once(f"{row.key} {settings.tolerance} steps up", message, row.where)
            step_up(reason, symbols, args)
        return False
