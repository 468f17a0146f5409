"""What a long `wait()` is waiting for, as one line at a terminal."""

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator

# A shorter wait shows nothing.
_QUIET_SECONDS = 2


@contextlib.contextmanager
def line(pending: Callable[[], list[str]]) -> Iterator[Callable[[], None] | None]:
    """Gives what brings the line up to date, or None where nobody is watching."""
    began, shown = time.monotonic(), False

    def show() -> None:
        nonlocal shown
        seconds, things = time.monotonic() - began, pending()
        if seconds >= _QUIET_SECONDS and things:
            more = f" (1 of {len(things)})" * (len(things) > 1)
            text = f"stoker: waiting {seconds:.0f} s{more} for {things[0]}"
            width = shutil.get_terminal_size().columns - 1
            printable = "".join(filter(str.isprintable, text))
            print(f"\r{printable[:width]}\x1b[K", end="", file=sys.stderr, flush=True)
            shown = True

    try:
        yield show if getattr(sys.stderr, "isatty", bool)() else None
    finally:
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
