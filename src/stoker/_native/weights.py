"""Noticing that weights have changed, and holding weights without keeping them alive."""

import ctypes
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy
import torch

from stoker._native.overlap import span
from stoker._torch.tensors import write_counts

_RUN_BYTES = 32
# Where a weight is sampled: at its ends, and at steps of the golden ratio, which no row's length
# or block's size lines up with.
_SHARES = numpy.array([0, 1, *(step * 0.6180339887 % 1 for step in range(1, 15))])
# The address space as two arrays, so that one indexing reads the samples of every weight.
_BYTES = numpy.frombuffer(memoryview((ctypes.c_char * 2**57).from_address(1)), numpy.uint8)
_RUNS: Any = numpy.ndarray(len(_BYTES) - _RUN_BYTES, f"V{_RUN_BYTES}", _BYTES.data, strides=1)


class Stamp:
    """What some weights held at one moment, in a form that is quick to compare.

    A write through `.data` or numpy leaves no mark on a tensor, so a stamp has samples of the
    weights' memory as well as their versions and addresses.
    """

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._marks = _marks(weights)
        runs: list[int] = []
        single: list[int] = []
        for weight in filter(_is_readable, weights):
            start, size = weight.data_ptr() - 1, span(weight) * weight.itemsize
            if size < _RUN_BYTES:
                single += range(start, start + size)
            else:
                runs += _runs_of(start, size)
        self._runs, self._single = numpy.array(runs, int), numpy.array(single, int)
        self._sample = self._read()

    def holds(self, weights: Sequence[torch.Tensor]) -> bool:
        # The addresses go first, since only they show that the samples can still be read.
        return _marks(weights) == self._marks and self._read() == self._sample

    @property
    def key(self) -> Hashable:
        return tuple(self._marks), self._sample

    def _read(self) -> bytes:
        # This tight loop waits for many cache lines at once, and the copying for one at a time.
        _BYTES.take(self._runs, mode="clip")
        sample: bytes = _RUNS[self._runs].tobytes()
        return sample + _BYTES[self._single].tobytes() if len(self._single) else sample


def _is_readable(weight: torch.Tensor) -> bool:
    """Offloading frees a weight by shrinking its storage, and leaves its shape as it was."""
    if not weight.is_cpu or not weight.data_ptr():
        return False
    end = (int(weight.storage_offset()) + span(weight)) * weight.itemsize
    return end <= weight.untyped_storage().nbytes()


def _marks(weights: Sequence[torch.Tensor]) -> list[int]:
    return [*write_counts(weights), *map(torch.Tensor.data_ptr, weights)]


def _runs_of(start: int, size: int) -> list[int]:
    last = start + size - _RUN_BYTES
    if size <= len(_SHARES) * _RUN_BYTES:
        return [*range(start, last, _RUN_BYTES), last]
    runs = start + (_SHARES * (size - _RUN_BYTES)).astype(int)
    if not any(_RUNS[runs].tobytes().replace(b"\x80", b"")):
        # Zeros of either sign stay zeros when a sparse weight is scaled, so find something else.
        found = int((_BYTES[start : start + size] & 0x7F).argmax())
        return [*runs.tolist(), min(max(start + found - _RUN_BYTES // 2, start), last)]
    return list(runs.tolist())


class WeakWeights:
    """Weights by their places among a graph's inputs."""

    def __init__(self, weights: Iterable[tuple[int, torch.Tensor]]) -> None:
        self.references = {place: weakref.ref(weight) for place, weight in weights}

    def at(self, places: Iterable[int]) -> list[torch.Tensor] | None:
        """None once the model has gone."""
        found: list[Any] = [self.references[place]() for place in places]
        return None if any(weight is None for weight in found) else found
