"""What a call can reach without running it: its modules, and the state that it may read."""

import collections
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from stoker._protocol.key import digest
from stoker._torch.guards import identity

_MAX_ITEMS = 256
ATOMS = frozenset((type(None), bool, int, float, str, bytes, torch.dtype))
TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
CONTAINERS = frozenset(map(type, vars(torch.nn.Module()).values())) - ATOMS
# How far `modules` and `owned` look. Each module starts the count anew.
_FAR = 8


def values(roots: Iterable[Any], steps: int, owning: bool = False) -> Iterator[Any]:
    """Items and attributes, and the code, closures and globals of functions and `forward` methods.

    An object does not own what its methods and hooks refer to, so `owning` leaves those out.
    """
    unvisited = collections.deque((root, 0, True) for root in roots)
    yield from (root for root, *_ in unvisited.copy())
    seen: dict[int, object] = {}
    while unvisited:
        holder, depth, into_code = unvisited.popleft()
        if id(holder) in seen:
            continue
        seen[id(holder)], is_module = holder, issubclass(type(holder), torch.nn.Module)
        into_code &= not (owning and (is_module or type(holder) is types.MethodType))
        for value in _parts(holder, into_code, steps == _FAR and not owning):
            yield value
            kind = type(value)
            if kind in ATOMS or kind in TENSORS or (kind in CONTAINERS and not value):
                continue
            if issubclass(kind, torch.nn.Module):
                unvisited.append((value, 0, into_code))
            elif depth < steps:
                unvisited.append((value, depth + 1, into_code))


def modules(roots: Iterable[Any], owning: bool = False) -> list[torch.nn.Module]:
    found = (
        each for each in values(roots, _FAR, owning) if issubclass(type(each), torch.nn.Module)
    )
    return [*{id(module): module for module in found}.values()]


def owned(wrapped: object) -> set[int]:
    """The ids of the modules and tensors that an object owns, or a function closes over."""
    kinds = (torch.nn.Module, torch.Tensor)
    return {id(each) for each in values([wrapped], _FAR, True) if issubclass(type(each), kinds)}


def build(module: torch.nn.Module) -> str:
    """A digest of its classes and the sizes of its weights."""
    parts: list[object] = [(type(m).__module__, type(m).__qualname__) for m in module.modules()]
    parts += (w.shape for w in module.parameters() if not torch.nn.parameter.is_lazy(w))
    return digest(repr(parts).encode())


def _parts(holder: Any, into_code: bool, into_classes: bool) -> list[Any]:
    """It runs none of the user's code."""
    kind = type(holder)
    if issubclass(kind, dict):
        # Hooks are kept under numbers that never come again.
        names = [key for key in [*dict.keys(holder)][:_MAX_ITEMS] if type(key) is str]
        found = [*dict.values(holder)]
        return [
            *names,
            *(found if len(found) > _MAX_ITEMS and _are_weights(found) else found[:_MAX_ITEMS]),
        ]
    for container in (list, tuple, set, frozenset):
        if issubclass(kind, container):
            return [*container.__iter__(holder)][:_MAX_ITEMS]
    if kind is types.MethodType:
        return [holder.__self__, holder.__func__]
    if kind is functools.partial:
        return [holder.func, holder.args, holder.keywords]
    if kind is types.FunctionType:
        return [holder.__code__, *_reach(holder)] if into_code else []
    if issubclass(kind, torch.nn.Module):
        return [*vars(holder).values(), kind.forward]
    if issubclass(kind, type):
        return [*vars(holder).values()] if into_classes and not identity.is_fixed(holder) else []
    # Libraries' own objects, such as loggers, queues and locks, change without meaning anything.
    if kind is not types.SimpleNamespace and identity.is_fixed(kind):
        return []
    try:
        own = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        own = {}
    if str(kind.__module__).startswith("stoker."):
        return [own.get("__wrapped__")]
    return [*own.values(), *(kind.__mro__ if into_classes else ())]


def _are_weights(found: list[Any]) -> bool:
    return issubclass(type(found[0]), torch.nn.Module | torch.Tensor)


def _reach(function: types.FunctionType) -> list[Any]:
    """Of a library's function, such as a decorator's wrapper, only the closure."""
    if identity.is_fixed(function):
        return identity.cells(function)
    scope, names = function.__globals__, _names(function.__code__)
    found = [scope[name] for name in names if name in scope]
    imported = [vars(value) for value in found if type(value) is types.ModuleType]
    members = (module[name] for module in imported for name in names if name in module)
    settings = (m for m in members if type(m) in ATOMS or issubclass(type(m), torch.nn.Module))
    return [*found, *settings, *identity.cells(function), *(function.__defaults__ or ())]


def _names(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if type(each) is types.CodeType)
    return [*code.co_names, *(name for each in inner for name in _names(each))]
