"""The frame that Dynamo traces.

Tracing the user's function itself would make its closure and globals the frame's own. From here
they are reached through `function`, and guarded like any other value.
"""

import threading
from typing import Any


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class DynamoUtils:
    """The helpers that Dynamo's bytecode most often calls, without the import of Dynamo."""

    @staticmethod
    def call_size(tensor: Any, dim: int) -> Any:
        return tensor.size(dim)

    @staticmethod
    def call_stride(tensor: Any, dim: int) -> Any:
        return tensor.stride(dim)

    @staticmethod
    def call_storage_offset(tensor: Any) -> Any:
        return tensor.storage_offset()

    @staticmethod
    def object_setattr_ignore_descriptor(holder: Any, name: str, value: Any) -> None:
        # Only its own class can find a thread's attributes.
        kind: Any = threading.local if isinstance(holder, threading.local) else object
        kind.__getattribute__(holder, "__dict__")[name] = value
