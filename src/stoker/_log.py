"""The `stoker` logger, and the counters that go with its warnings."""

import json
import logging
import sys
from collections import Counter
from datetime import UTC, datetime
from typing import Any

log = logging.getLogger("stoker")
_warned: set[str] = set()
counts: Counter[str] = Counter()


def count(name: str, amount: int = 1) -> None:
    counts[name] += amount


def failed(cause: str, message: str) -> None:
    count("failures")
    warn_once(cause, message)


def warn_once(cause: str, message: str) -> None:
    """Warn about each cause once, however many graphs or calls it touches."""
    if cause not in _warned:
        _warned.add(cause)
        log.warning("stoker: %s", message)


def set_level(level: str) -> None:
    log.setLevel(level.upper())
    # Python's handler of last resort drops everything below a warning.
    if log.level < logging.WARNING and not log.hasHandlers():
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
