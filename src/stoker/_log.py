"""The `stoker` logger."""

import logging

log = logging.getLogger("stoker")
_warned: set[str] = set()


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
