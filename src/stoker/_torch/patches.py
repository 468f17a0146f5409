"""Changing torch's code, or the code that it generates. A change that finds nothing raises."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from stoker._errors import UnsupportedError
from stoker._torch import versions

Wrap = Callable[[Any], Any]


@dataclass(frozen=True)
class Patch:
    """Replaces attributes of one of torch's classes or modules. `wrap` is given the stock value."""

    owner: object
    names: tuple[str, ...]
    wrap: Wrap


def patching(owner: object, *names: str, when: bool = True) -> Callable[[Wrap], Patch]:
    """A decorator. `when` is false on the versions that need no such patch."""
    return lambda wrap: Patch(owner, names if when else (), wrap)


@contextlib.contextmanager
def applied(patches: Iterable[Patch]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for patch in patches:
            for name in patch.names:
                new = patch.wrap(_stock(patch.owner, name))
                stack.enter_context(replaced(patch.owner, name, new))
        yield


def replaced(owner: object, name: str, value: object) -> AbstractContextManager[object]:
    _stock(owner, name)
    return mock.patch.object(owner, name, value)


def for_good(patch: Patch) -> None:
    for name in patch.names:
        setattr(patch.owner, name, patch.wrap(_stock(patch.owner, name)))


def rewritten(text: str, pattern: str, replacement: str, flags: int = re.MULTILINE) -> str:
    text, count = re.subn(pattern, replacement, text, flags=flags)
    if not count:
        raise _changed(f"generates nothing like {pattern!r}")
    return text


def found(text: str, pattern: str, flags: int = re.MULTILINE) -> re.Match[str]:
    if match := re.search(pattern, text, flags):
        return match
    raise _changed(f"generates nothing like {pattern!r}")


def watching(
    owner: Any, name: str, observer: Callable[..., None], failures: tuple[type[Exception], ...]
) -> AbstractContextManager[object]:
    """Shows each call to the observer, with a result of None if the call raised a failure."""
    original = _stock(owner, name)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        positional = (*args, *kwargs.values()) if name != "__init__" else args
        try:
            result = original(*args, **kwargs)
        except failures:
            observer(*positional, result=None)
            raise
        observer(*positional, result=result)
        return result

    return replaced(owner, name, watched)


def _stock(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise _changed(f"has no {getattr(owner, '__name__', owner)}.{name}")
    return getattr(owner, name)


def _changed(how: str) -> UnsupportedError:
    return UnsupportedError(f"torch {versions.build()} {how}, which stoker has to change")
