"""Noticing that weights have changed, and holding weights without keeping them alive."""

import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from stoker._native.overlap import layout, span
from stoker._targets.inductor.libraries import Storages
from stoker._torch import tensors

# The bytes of one weight's mark, as marks.cpp writes it.
_MARK = 24
# The sweep reads every weight once in this many seconds. Where that would be felt, it reads this
# many bytes for each second that calls take, and a piece more for each call.
_SWEEP_SECONDS, _SWEEP_RATE, _PIECE = 1.0, 350e6, 1 << 18


def checksum(weight: torch.Tensor) -> int:
    return Storages.checksum(weight, 0, 1 << 62)


def identity(weights: Iterable[torch.Tensor]) -> tuple[Any, ...]:
    """Tells weights apart for as long as their storages live."""
    stored = filter(tensors.has_storage, weights)
    return tuple((tensors.storage_number(weight), layout(weight)) for weight in stored)


class Stamp:
    """What some weights held when they were prepared.

    A weight's checksum is compared whenever its mark is new, as it is after any write through
    torch. Other writes leave no mark, so the calls also go round all checksums, a piece at a time.
    """

    def __init__(self, checksums: list[int], weights: Sequence[torch.Tensor]) -> None:
        self.checksums, self._sizes = checksums, [span(w) * w.itemsize for w in weights]
        self._total = sum(self._sizes)
        # The marks at which the checksums were last right.
        self.marks = b""
        # The sweep's weight, how far it has come in that, and the checksum so far.
        self._swept = 0, 0, 0
        self._due, self._then = 0.0, time.perf_counter()

    def holds(self, weights: Sequence[torch.Tensor], marks: bytes) -> bool:
        for place, (weight, expected) in enumerate(zip(weights, self.checksums)):
            part = slice(place * _MARK, (place + 1) * _MARK)
            if marks[part] != self.marks[part] and checksum(weight) != expected:
                return False
        self.marks = marks
        return True

    def sweep(self, weights: Sequence[torch.Tensor], began: float) -> bool:
        """After a call that `began` then. False if a weight has changed."""
        now = time.perf_counter()
        wanted = self._total * min((now - self._then) / _SWEEP_SECONDS, 1)
        self._due += min(wanted, _SWEEP_RATE * (now - began) + _PIECE)
        self._then = now
        while self._due > 0:
            place, start, found = self._swept
            stop = min(start + max(int(self._due) & -64, _PIECE), self._sizes[place])
            found = (found + Storages.checksum(weights[place], start, stop)) % 2**64
            self._due -= stop - start or 1
            is_whole = stop == self._sizes[place]
            self._swept = ((place + 1) % len(weights), 0, 0) if is_whole else (place, stop, found)
            if is_whole and found != self.checksums[place] != checksum(weights[place]):
                return False
        return True


class WeakWeights:
    """Weights by their places among a graph's inputs.

    They are held by their storages, since a weak reference to a tensor forbids `swap_tensors`.
    """

    def __init__(self, weights: Iterable[tuple[int, torch.Tensor]]) -> None:
        self.places = {
            place: (weakref.ref(weight.untyped_storage()), tensors.viewer(weight))
            for place, weight in weights
            if tensors.has_storage(weight)
        }

    def at(self, places: Iterable[int]) -> list[torch.Tensor] | None:
        """None once the model has gone, or has given up its memory."""
        try:
            return [view(storage()) for storage, view in map(self.places.__getitem__, places)]
        except (KeyError, AttributeError, RuntimeError):
            return None
