"""`stoker.export` and `stoker.load`. Importing this does not import torch."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stoker._bundle.bundle import Bundle
from stoker._paths import typed


def export(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    platforms: Sequence[str] | None = None,
    options: Mapping[str, object] | None = None,
) -> Bundle:
    """Trace a model for inference, and wait until the server has built it.

    `dynamic_shapes` is as for `torch.export.export`. `platforms` names the CPU levels to build
    for, by default this host's. The bundle shares the model's weights, and copies none.
    """
    from stoker._bundle import exporting

    return exporting.export(model, args, kwargs or {}, dynamic_shapes, platforms, options)


def load(path: str | os.PathLike[str], *, options: Mapping[str, object] | None = None) -> Bundle:
    """Open a saved bundle. It holds native code, so load only what you would run as a program."""
    from stoker._bundle import loading

    return loading.load(typed(path), options)
