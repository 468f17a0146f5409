"""Remembering the reads that a slow check has made, so that a call can repeat them quickly."""

import gc
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

ABSENT = NotImplemented
HEAP_TYPE = 1 << 9
_ABSENTS, _END = itertools.repeat(ABSENT), (object(),)
_are_disjoint: Any = type({}.keys()).isdisjoint


class Pins:
    """While each read gives the very same object, so would the check. The objects are held, so none
    can be taken for a later one at its address."""

    def __init__(self) -> None:
        self._attributes: tuple[list[Any], list[str], list[Any]] = [], [], []
        self._entries: tuple[list[Any], list[str], list[Any]] = [], [], []
        # By a class's id: the keys of its dictionary, and the names that were not among them.
        self._lacking: dict[int, tuple[Any, set[str]]] = {}
        self._views: list[Iterable[Any]] = []
        self._contents: list[Any] = []
        self._seen: set[tuple[int, str]] = set()

    def attribute(self, holder: object, name: str) -> Any:
        return self._note(self._attributes, holder, name, getattr(holder, name, ABSENT))

    def inherited(self, kind: type, name: str) -> Any:
        """A class's member as it was written, or else its metaclass's."""
        self.attribute(kind, "__mro__")
        for base in (*kind.__mro__, *type(kind).__mro__):
            found = vars(base).get(name, ABSENT)
            if base.__flags__ & HEAP_TYPE and self is not UNPINNED:
                # The dictionary behind the class's read-only view is quicker to read.
                members = gc.get_referents(vars(base))[0]
                if found is ABSENT:
                    self._lacking.setdefault(id(base), (members.keys(), set()))[1].add(name)
                else:
                    self._note(self._entries, members, name, found)
            if found is not ABSENT:
                return found
        return ABSENT

    def contents(self, container: Any) -> None:
        views = [container, container.values()] if isinstance(container, Mapping) else [container]
        self._views += (*views, _END)
        self._contents += itertools.chain(*views, _END)

    def hold(self) -> bool:
        holders, names, attributes = self._attributes
        classes, keys, entries = self._entries
        same, get = operator.is_, dict.get
        return (
            all(map(same, map(getattr, holders, names, _ABSENTS), attributes))
            and all(map(same, map(get, classes, keys, _ABSENTS), entries))
            and all(itertools.starmap(_are_disjoint, self._lacking.values()))
            and all(map(same, itertools.chain.from_iterable(self._views), self._contents))
        )

    def _note(self, reads: Any, holder: object, name: str, found: Any) -> Any:
        if (read := (id(holder), name)) not in self._seen:
            self._seen.add(read)
            for column, value in zip(reads, (holder, name, found)):
                column.append(value)
        return found


class _Unpinned(Pins):
    def contents(self, container: Any) -> None:
        pass

    def _note(self, reads: Any, holder: object, name: str, found: Any) -> Any:
        return found


UNPINNED = _Unpinned()
