"""`stoker.compare`. Importing this does not import torch."""

from collections.abc import Callable, Mapping
from typing import Any

from stoker._compare.comparison import Comparison


def compare(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, object] | None = None,
) -> Comparison:
    """Time `model(*args, **kwargs)` in eager, by default, with `freeze` and at each precision.

    It is timed as inference, in eval mode and without gradients, and each call gets a copy of the
    arguments. This waits for four builds, and reports its progress on standard error.
    """
    from stoker._compare import timing

    return timing.compare(model, args, dict(kwargs or {}), dict(options or {}))
