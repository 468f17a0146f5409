"""Finding the user's own line among the frames of libraries."""

import inspect
import os
import sysconfig
import traceback
from collections.abc import Iterable

_OURS = os.path.dirname(__file__) + os.sep
_PYTHONS = sysconfig.get_path("stdlib") + os.sep
Frame = tuple[str, int | None]


def here() -> str:
    """The user's `file:line` that has led to this call."""
    frames = traceback.walk_stack(inspect.currentframe())
    return users((frame.f_code.co_filename, line) for frame, line in frames)


def users(innermost_first: Iterable[Frame]) -> str:
    """A program that is installed as a package has only such frames, and gets its innermost."""
    found = min(innermost_first, key=lambda frame: _distance(frame[0]), default=None)
    return spelled(*found) if found and _distance(found[0]) < 2 else ""


def spelled(file: str, line: int | None) -> str:
    """Short where that is unambiguous: from the working folder, or from the library's package."""
    if "-packages/" in file:
        return f"{file.rpartition('-packages/')[2]}:{line or 0}"
    try:
        return f"{file.removeprefix(os.getcwd() + os.sep)}:{line or 0}"
    except FileNotFoundError:
        return f"{file}:{line or 0}"


def at(where: str | None) -> str:
    return f" at {where}" if where else ""


def _distance(file: str) -> int:
    """0 for the user's code, 1 for a library's, and 2 for Python's, torch's and stoker's."""
    if file.startswith((_OURS, "<frozen", "<eval_with_key")) or "-packages/torch/" in file:
        return 2
    return 1 if "-packages/" in file else 2 * file.startswith(_PYTHONS)
