"""Guarding a dictionary by the keys that were looked up in it.

Dynamo does not guard a lookup that raised KeyError. And it guards a subclass of dict by its length
and the places of its keys, so that a library's registry would spoil every trace whenever it grew.
"""

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import ConstDictKeySource
from torch._dynamo.variables import ConstDictVariable

from stoker._torch import versions
from stoker._torch.guards import identity
from stoker._torch.guards.reads import watch
from stoker._torch.patches import replaced

_LAZILY_GUARDED = (dict, collections.OrderedDict, collections.defaultdict)


class Lookups:
    def __init__(self) -> None:
        # The ids of dictionaries that the traced code used as a whole.
        self._whole: set[int] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        general = ConstDictVariable.install_dict_contains_guard

        def contains(variable: Any, tx: Any, asked: Any, **more: Any) -> None:
            if not _guard_key(variable, tx, asked.vt if versions.since(16) else asked[0]):
                general(variable, tx, asked, **more)

        def looked_up(variable: Any, tx: Any, key: Any, *, result: Any) -> None:
            if result is None or variable.source in tx.output.guard_on_key_order:
                asked = variable._lookup_key(tx, key) if versions.since(16) else [key]
                contains(variable, tx, asked)

        def used_whole(builder: Any, guard: Any, *, result: Any) -> None:
            self._whole.add(id(builder.get(guard)))

        def fetched_by_place(key: Any, writer: Any, *, result: Any) -> None:
            """Dynamo's bytecode does so to rebuild a dictionary, or to take an input from it."""
            self._whole.add(id(resolved(writer.tx.output, key.base)))

        with (
            replaced(ConstDictVariable, "install_dict_contains_guard", contains),
            watch(ConstDictVariable, "getitem_const_raise_exception_if_absent", looked_up),
            watch(ConstDictVariable, "getitem_const", looked_up),
            watch(GuardBuilder, "DICT_KEYS_MATCH", used_whole),
            watch(ConstDictKeySource, "reconstruct", fetched_by_place),
        ):
            yield

    def only_keys_matter(self, value: object) -> bool:
        registry = (
            type(value) not in _LAZILY_GUARDED or value is torch.utils._pytree.SUPPORTED_NODES
        )
        return (
            isinstance(value, dict)
            and registry
            and not isinstance(value, collections.OrderedDict)
            and id(value) not in self._whole
            and all(isinstance(key, str | type) for key in value)
        )


def resolved(output: Any, source: Any) -> Any:
    """The object at the end of one of Dynamo's paths."""
    scope = {"G": output.global_scope, "L": output.local_scope}
    return source.get_value(scope, dict(_get_closure_vars()), weakref.WeakKeyDictionary())


def is_nameable(key: object) -> bool:
    return type(key) in (str, bytes, int) or (
        isinstance(key, type) and identity.importable(key) is not None
    )


def _guard_key(variable: Any, tx: Any, key: Any) -> bool:
    if variable.source is None or tx.output.side_effects.is_modified(variable):
        return False
    if not key.is_python_constant() or not is_nameable(value := key.as_python_constant()):
        variable.install_dict_keys_match_guard()
        return False
    kind, present = type(variable), key in variable
    if versions.since(12):
        check = kind.CONTAINS_GUARD if present else kind.NOT_CONTAINS_GUARD
    else:
        check = functools.partial(kind.CONTAINS_GUARD, invert=not present)
    install_guard(variable.make_guard(functools.partial(check, key=value)))
    return True
