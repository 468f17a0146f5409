"""Warnings, the `stoker` logger, and the counters that go with them."""

import contextlib
import json
import logging
import re
import sys
import warnings
from collections import Counter
from datetime import UTC, datetime
from typing import Any

log = logging.getLogger("stoker")
# Or Python's handler of last resort would print each warning a second time.
log.addHandler(logging.NullHandler())
_warned: set[str] = set()
_to_raise: list[Warning] = []
counts: Counter[str] = Counter()


class StokerWarning(UserWarning):
    """Filter it by `module="stoker"`, or by its message, which starts with "stoker: "."""


def count(name: str, amount: int = 1) -> None:
    counts[name] += amount


def failed(cause: str, message: str, where: str | None = None) -> None:
    count("failures")
    warn_once(cause, message, where)


def warn_once(cause: str, message: str, where: str | None = None) -> None:
    """Warn about each cause once, however many graphs or calls it touches.

    It is one of Python's warnings, and goes to the logger's handlers too. Where one of those writes
    to standard error, only that shows it. `where` is the user's `file:line`.
    """
    if cause in _warned:
        return
    _warned.add(cause)
    text, (file, _, line) = f"stoker: {message}", (where or "stoker:0").rpartition(":")
    action = _action(text, int(line))
    if action == "error":
        # Raised here, it would leave background work half done.
        _to_raise.append(StokerWarning(text))
    elif action == "ignore" or not log.isEnabledFor(logging.WARNING):
        return
    log.warning("%s", text)
    if action != "error" and not _logs_to_the_screen():
        warnings.warn_explicit(text, StokerWarning, file, int(line), module="stoker")


def raise_warnings() -> None:
    """Those that a filter has made errors of."""
    if _to_raise:
        with contextlib.suppress(IndexError):
            raise _to_raise.pop(0)


def _action(text: str, line: int) -> str:
    """As Python finds it. Its own filters name a module by a string, and others by a pattern."""
    filters: Any = warnings.filters
    for action, message, category, module, number in filters:
        is_ours = module is None or (module != "__main__" and re.match(module, "stoker"))
        is_such = issubclass(StokerWarning, category) and re.match(message or "", text)
        if is_ours and is_such and number in (0, line):
            return str(action)
    return "default"


def _logs_to_the_screen() -> bool:
    return any(getattr(handler, "stream", None) is sys.stderr for handler in _handlers())


def _handlers() -> list[logging.Handler]:
    every = (*log.handlers, *logging.root.handlers * log.propagate)
    return [handler for handler in every if type(handler) is not logging.NullHandler]


def set_level(level: str) -> None:
    log.setLevel(level.upper())
    if log.level < logging.WARNING and not _handlers():
        log.addHandler(logging.StreamHandler())


def event(name: str, level: int = logging.INFO, /, **facts: Any) -> None:
    """One line of a server's or a worker's log."""
    log.log(level, name, extra={"facts": facts})


def as_events() -> None:
    """Log one JSON object a line. Its escapes keep a client's text from forging another line."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Events())
    logging.basicConfig(handlers=[handler], force=True)
    log.handlers.clear()
    log.setLevel(log.level or logging.INFO)


class _Events(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "facts", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)
