"""Noticing that weights have changed, and holding weights without keeping them alive."""

import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from stoker._native import mapped
from stoker._native.overlap import layout, span
from stoker._targets.inductor.libraries import Helpers
from stoker._torch import tensors

# The bytes of one weight's mark, as marks.cpp writes it.
_MARK = 24
# A sweep reads its weights once in this many seconds. Where that would be felt, it reads so many
# bytes for each second that calls take: more of those whose memory torch shares with others.
_SWEEP_SECONDS, _EXPOSED_RATE, _OTHER_RATE = 1.0, 350e6, 70e6
# It may read this much at any call.
_PIECE = 1 << 18
# Asking whether a mapped weight was written to counts as reading at least this much.
_ASKING = 4 << 20


def checksum(weight: torch.Tensor) -> int:
    """It is negative for a weight that its file vouches for, which is not read."""
    return mapped.signature(weight) or Helpers.checksum(weight, 0, 1 << 62)


def identity(weights: Iterable[torch.Tensor]) -> tuple[Any, ...]:
    """Tells weights apart for as long as their storages live."""
    stored = filter(tensors.has_storage, weights)
    return tuple((tensors.storage_number(weight), layout(weight)) for weight in stored)


class Stamp:
    """What some weights held when they were prepared.

    A weight's checksum is compared whenever its mark is new, as it is after any write through
    torch. Other writes leave no mark, so the calls also go round all checksums, a piece at a time.
    """

    def __init__(self, checksums: list[int]) -> None:
        self.checksums = checksums
        # The marks at which the checksums were last right.
        self.marks = b""
        self._sweeps: dict[tuple[int, ...], _Sweep] = {}

    def holds(self, weights: Sequence[torch.Tensor], marks: bytes) -> bool:
        for place, (weight, expected) in enumerate(zip(weights, self.checksums)):
            part = slice(place * _MARK, (place + 1) * _MARK)
            if marks[part] != self.marks[part] and checksum(weight) != expected:
                return False
        # Taking a view changes a mark, so this is where one shows.
        exposed, sweeps = [*map(tensors.is_exposed, weights)], {}
        for wanted, rate in ((True, _EXPOSED_RATE), (False, _OTHER_RATE)):
            if places := tuple(at for at, found in enumerate(exposed) if found == wanted):
                sweeps[places] = self._sweeps.get(places) or _Sweep(places, weights)
                sweeps[places].rate = rate
        self._sweeps, self.marks = sweeps, marks
        return True

    def sweep(self, weights: Sequence[torch.Tensor], began: float) -> bool:
        """After a call that `began` then. False if a weight has changed."""
        return all(each.go_on(weights, self.checksums, began) for each in self._sweeps.values())


class _Sweep:
    rate = _OTHER_RATE

    def __init__(self, places: Sequence[int], weights: Sequence[torch.Tensor]) -> None:
        self._sizes = [(at, span(weights[at]) * weights[at].itemsize) for at in places]
        self._total = sum(size for _, size in self._sizes)
        # Which weight it is at, how far it has come in that, and the checksum so far.
        self._at = 0, 0, 0
        self._due, self._then = 0.0, time.perf_counter()

    def go_on(self, weights: Sequence[torch.Tensor], checksums: list[int], began: float) -> bool:
        now = time.perf_counter()
        wanted = self._total * min((now - self._then) / _SWEEP_SECONDS, 1)
        self._due, self._then = self._due + min(wanted, self.rate * (now - began) + _PIECE), now
        while self._due > 0:
            turn, start, found = self._at
            place, size = self._sizes[turn % len(self._sizes)]
            if checksums[place] < 0:
                self._due, self._at = self._due - max(_ASKING, size / 8), (turn + 1, 0, 0)
                if checksum(weights[place]) != checksums[place]:
                    return False
                continue
            stop = min(start + max(int(self._due) & -64, _PIECE), size)
            found = (found + Helpers.checksum(weights[place], start, stop)) % 2**64
            self._due -= stop - start or 1
            self._at = (turn + 1, 0, 0) if stop == size else (turn, stop, found)
            if stop == size and found != checksums[place] != checksum(weights[place]):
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
