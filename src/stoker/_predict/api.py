"""`stoker.predict`. Importing this does not import torch."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from stoker._predict.prediction import Prediction


def predict(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    hardware: str | os.PathLike[str] | None = None,
    compiled: bool = True,
) -> Prediction:
    """The time and peak memory of `model(*args, **kwargs)`, which is neither run nor changed.

    Tensors may be real, fake or on the meta device. A function that calls `backward` is a training
    step; anything else is inference. `hardware` is a name such as "H100", or a file's path. By
    default it is this machine, once `stoker calibrate` has measured it.
    """
    from stoker._predict import estimate, models

    device = models.device_for(hardware, (model, args, kwargs))
    found = estimate.estimate(models.trace(model, args, kwargs or {}, device), device, compiled)
    if compiled and (precision := models.precision_of(model)) != "full":
        note = f"This is the time at full precision. It takes no account of {precision}."
        return dataclasses.replace(found, notes=(*found.notes, note))
    return found
