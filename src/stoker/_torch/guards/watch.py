"""Noticing that a model is as it was, which is far quicker than checking its guards again.

Most guards are about what the dictionaries of modules and classes hold. They cannot change their
minds while each dictionary has its version, each object its class and its dictionary, and each
function its code.
"""

import ctypes
import functools
import gc
import sys
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch

_WORD, _HEAD = 8, object.__basicsize__
# The address space as an array, so that one indexing reads a word of every object.
_WORDS = numpy.frombuffer(memoryview((ctypes.c_char * 2**57).from_address(_WORD)), numpy.uint64)
# Where CPython keeps an object's class, a dictionary's version, and a dictionary that it manages.
_CLASS, _VERSION, _MANAGED = _HEAD - _WORD, _HEAD + _WORD, -3 * _WORD
# And a class's bases in order, a function's code and defaults, and a cell's contents.
_MRO = _HEAD + 41 * _WORD
_FIELDS = {types.FunctionType: (4, 5, 6), types.CellType: (0,)}
_MANAGES_DICT, _IS_HEAP_TYPE = 1 << 4, 1 << 9
# Python 3.13 does not count every write in that word, so torch's watcher of dictionaries does.
_IN_MEMORY = sys.version_info < (3, 13)
_dict_version: Any = torch._C._dynamo.guards.dict_version


class Watch:
    """The objects that one passing check has found. It keeps no module or tensor alive."""

    def __init__(self, roots: Sequence[object], values: Sequence[object], *tensors: Any) -> None:
        """`tensors` has the dictionary of each, and its key there."""
        self.roots, self._ids = [*map(id, roots)], [*map(id, values)]
        self._holders, self._keys = map(list, tensors)
        # What `read` gave before a check that found these same objects.
        self.trusted: object = None
        dicts = {id(value): value for value in values if issubclass(type(value), dict)}
        objects = {id(each): each for v in (*roots, *values) for each in _changing(v)}
        pointers, words = dict[int, int](), list[int]()
        for address, each in objects.items():
            words += (address + _HEAD + _WORD * at for at in _FIELDS.get(type(each), ()))
            for offset, target in _pointers(each):
                pointers[address + offset] = id(target)
            if (own := _dict_of(each)) is not None:
                dicts[id(own)] = own
        words += (address + _VERSION for address in dicts if _IN_MEMORY)
        self._places = numpy.array([*pointers, *words], int) // _WORD - 1
        self._pointers = numpy.array([*pointers.values()], numpy.uint64).tobytes()
        self._dicts = [*dicts.values()]
        self._held = [None, *(v for v in objects.values() if not type(v).__weakrefoffset__)]
        end = functools.partial(_end, self._places, self._held, self._dicts, self._holders)
        self._ends = [weakref.ref(v, end) for v in objects.values() if type(v).__weakrefoffset__]

    def read(self) -> tuple[bytes, object]:
        words = _WORDS.take(self._places, mode="clip").tobytes()
        return words, _IN_MEMORY or [*map(_dict_version, self._dicts)]

    def tensors(self) -> Iterator[object]:
        return map(dict.__getitem__, self._holders, self._keys)

    def adopt(
        self, state: Any, roots: Sequence[object], values: Sequence[object], *_: object
    ) -> bool:
        """After a check that has passed, and `state` read before it. False if it found others."""
        is_same = [*map(id, roots)] == self.roots and [*map(id, values)] == self._ids
        if is_same := is_same and bool(self._held) and state[0].startswith(self._pointers):
            self.trusted = state
        return is_same


def _changing(value: Any) -> Sequence[object]:
    """The value if it can change, or for a class those of its bases that can."""
    kind = type(value)
    if issubclass(kind, type):
        return [base for base in value.__mro__ if base.__flags__ & _IS_HEAP_TYPE]
    can_change = kind.__flags__ & _IS_HEAP_TYPE or kind in (*_FIELDS, types.ModuleType)
    # A tensor has a check of its own, and a weak reference would forbid `swap_tensors`.
    return [value] if can_change and not issubclass(kind, torch.Tensor) else []


def _pointers(value: Any) -> Iterator[tuple[int, object]]:
    """The words that, once they change, lead to objects which are not being watched."""
    kind = type(value)
    yield _CLASS, kind
    if issubclass(kind, type):
        yield _MRO, value.__mro__
    elif (own := _dict_of(value)) is not None:
        yield _MANAGED if kind.__flags__ & _MANAGES_DICT else kind.__dictoffset__, own


def _dict_of(value: Any) -> Any:
    if issubclass(type(value), type):
        return gc.get_referents(vars(value))[0]
    if issubclass(type(value), torch.nn.Module) or type(value) is types.ModuleType:
        return object.__getattribute__(value, "__dict__")
    return None


def _end(places: Any, held: list[Any], dicts: list[Any], holders: list[Any], _: object) -> None:
    """One of the objects is about to be freed, so no address may be read again."""
    places.fill(id(None) // _WORD)
    del held[:], dicts[:], holders[:]
