"""Keeping environment values and local paths out of what is published.

The guards hold such text only as a digest. This looks for what has got in by another way, such as a
result or a dictionary's key, and that trace then stays on its machine.
"""

import os
import re
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

# A shorter value would be found by chance.
_LEAST_LENGTH = 8


def of_a_trace(
    data: bytes, results: Any, code: Iterable[types.CodeType], read: Collection[str], names: Any
) -> str | None:
    """Why it may not be published. `results` are the constants that a call returns or stores,
    `code` is what was traced, and `read` has the names of the variables that it read."""
    spelled = {*_texts([*code]), *names}
    if known := next((name for name in read if os.environ.get(name)), None):
        # Text that is not in the source may have been made of the value, as by `upper`.
        made = set(_texts(results)) - spelled
        if made:
            return f"it holds text that may come from the environment variable {known}"
    return leak(data, "\n".join(spelled))


def leak(data: bytes, public: str = "") -> str | None:
    for name, value in os.environ.items():
        if len(value) >= _LEAST_LENGTH and os.fsencode(value) in data and value not in public:
            return f"it holds the value of the environment variable {name}"
    for folder in set(re.findall(rb"/[\w.-]{2,}(?=/)", data)):
        if os.path.isdir(folder):
            return f"it holds a path under {os.fsdecode(folder)}"
    return None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, types.CodeType):
        value = (value.co_consts, value.co_names, value.co_varnames)
    if isinstance(value, str | bytes):
        yield os.fsdecode(value)
    elif isinstance(value, tuple | list | frozenset):
        for item in value:
            yield from _texts(item)
