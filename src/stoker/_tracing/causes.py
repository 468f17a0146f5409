"""Why a call needs a new trace."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from stoker._log import log
from stoker._tracing.cases import Call

if TYPE_CHECKING:
    from stoker._call.trace import Trace

# The traces that were used last are the likeliest to differ in one thing only.
_COMPARED = 4


def of_a_miss(traces: "Sequence[Trace]", call: Call, inner: bool) -> str | None:
    """What sets the call apart from the trace that it comes nearest to. The function of an `inner`
    call takes its module first."""
    try:
        failures = [
            (found, trace) for trace in traces[:_COMPARED] if (found := trace.failure(call))
        ]
        if not failures:
            return None
        failure, nearest = max(failures, key=lambda pair: pair[0][0])
        return nearest.explained(failure, _names(call, inner))
    except Exception:
        log.info("stoker: a guard's failure could not be explained", exc_info=True)
        return None


def _names(call: Call, inner: bool) -> dict[str, str]:
    """The user's names for the function and its positional arguments."""
    function, args, _ = call
    owner: Any = args[0] if inner else function
    is_module = isinstance(owner, torch.nn.Module)
    own = "self" if is_module else getattr(function, "__name__", "function")
    names = {"L['function'].__self__": "self", "L['function']": own}
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(owner.forward if is_module else owner).parameters.values()
        named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        names |= {f"L['args'][{at}]": name for at, name in enumerate(["self"] * inner + named)}
    return names
