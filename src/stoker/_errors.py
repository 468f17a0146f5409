"""The exception tree. Only its root is public."""

import contextlib
from collections.abc import Iterator


class StokerError(Exception):
    """Base of all that stoker raises."""


class SettingError(StokerError, ValueError):
    """An option or environment variable is unknown or has a bad value."""


class FormatError(StokerError):
    """Bytes are not a valid graph, request or record."""


class TooLargeError(FormatError):
    """Bytes are past a stated limit."""


class UnsupportedError(StokerError):
    """A valid program that stoker cannot compile."""


class GraphBreakError(UnsupportedError):
    """Dynamo cannot follow a function to its end. `files` are the sources on the stack there."""

    def __init__(self, reason: str, files: set[str]) -> None:
        super().__init__(reason)
        self.files = files


class CallerOnlyError(UnsupportedError):
    """Only Dynamo in the caller's process can trace the call, or any part of it."""


class BuildError(StokerError):
    """The server refused a job, or the job failed. Asking again would not help."""

    def __init__(self, reason: str | None, log: str = "", cause: str = "compiler") -> None:
        super().__init__(reason)
        self.log, self.cause = log, cause


class UnreachableError(StokerError):
    """The server is missing, slow or failing. Asking again may help."""


class CorruptError(StokerError):
    """Stored bytes are missing or do not match their digest."""


class BundleError(StokerError):
    """A bundle cannot be read, written or run here."""


class InputError(StokerError, RuntimeError):
    """A bundle was called with arguments outside what it was exported for."""


class RecompileError(StokerError, RuntimeError):
    """A call needs a new trace, and torch's stance forbids that."""


@contextlib.contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    """Around the import of an optional package."""
    try:
        yield
    except ImportError as error:
        raise StokerError(f"{what} needs {error.name}: pip install 'stoker[{extra}]'") from None


def describe(error: BaseException) -> str:
    """One line that names the cause, for a reason or a warning."""
    text = " ".join(str(error).strip().split("\n\n")[0].split())[:600]
    return text if isinstance(error, StokerError) else f"{type(error).__name__}: {text}"


def require_tuple(args: object) -> None:
    if not isinstance(args, tuple):
        raise UnsupportedError(f"args must be a tuple, such as (x,), not a {type(args).__name__}")
