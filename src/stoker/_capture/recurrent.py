"""Having a tracer follow stoker's stand-ins for RNNs, for the length of one of stoker's traces."""

import contextlib
import functools
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import convert_frame, exc, variables
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch.nn.utils import rnn

from stoker._ops import standins

_FUNCTIONS: dict[Any, Any] = {
    rnn.pack_padded_sequence: standins.pack_padded_sequence,
    rnn.pad_packed_sequence: standins.pad_packed_sequence,
}
_FORWARDS = {forward.__code__ for forward in standins.FORWARDS.values()}


@functools.cache
def follow_for(backend: Callable[..., Any]) -> None:
    """Dynamo gives a named backend no say in tracing, so each frame's backend is looked at."""
    compile_frame = convert_frame.compile_frame

    def scoped(code: types.CodeType, *args: Any, **kwargs: Any) -> Any:
        given: Any = kwargs["compiler_fn"] if "compiler_fn" in kwargs else args[4]
        given = getattr(given, "_torchdynamo_orig_backend", given)
        ours = getattr(given, "compiler_fn", given) is backend and code not in _FORWARDS
        if not ours:
            return compile_frame(code, *args, **kwargs)
        with in_dynamo(), _without_full_collections():
            return compile_frame(code, *args, **kwargs)

    convert_frame.compile_frame = scoped


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """Tracing keeps most of what it allocates, so each pass over the whole heap is time lost."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 50_000) if thresholds[0] else 0, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def in_dynamo() -> Iterator[None]:
    """Dynamo compiles one frame at a time, so no other backend sees these patches."""
    inline = InstructionTranslatorBase.inline_user_function_return
    call_skipped = variables.SkipFunctionVariable.call_function
    batches: dict[torch.fx.Node, Any] = {}
    none = variables.ConstantVariable.create(None)

    def inline_instead(tx: Any, function: Any, args: Any, kwargs: Any, **more: Any) -> Any:
        code = function.get_code()
        if code in _FORWARDS:
            # So that a saved trace guards against this method being patched.
            tx.output.tracing_context.traced_code.append(code)
            function = variables.UserFunctionVariable(standins.forward)  # type: ignore[arg-type]
        elif code is standins.remember_batch.__code__:
            batches[args[0].as_proxy().node] = args[1]
            return none
        elif code is standins.recall_batch.__code__:
            return batches.get(args[0].as_proxy().node, none)
        elif code is standins.eager_forward.__code__:
            exc.unimplemented(
                gb_type="An RNN on a GPU, under autocast or with inputs that do not fit it",
                context="",
                explanation="stoker leaves this call to eager.",
                hints=[],
            )
        return inline(tx, function, args, kwargs, **more)

    def call_instead(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        for original, stand_in in _FUNCTIONS.items():
            if function.value is original:
                return inline(tx, variables.UserFunctionVariable(stand_in), args, kwargs)
        return call_skipped(function, tx, args, kwargs)

    with (
        torch._dynamo.config.patch(allow_rnn=True),
        patch.object(InstructionTranslatorBase, "inline_user_function_return", inline_instead),
        patch.object(variables.SkipFunctionVariable, "call_function", call_instead),
    ):
        yield


@contextlib.contextmanager
def in_python() -> Iterator[None]:
    """For torch.export, which runs the model's Python. The stand-ins are right when run eagerly,
    as another thread may do meanwhile."""

    def jump(*args: Any, _stand_in: Any, **kwargs: Any) -> Any:
        return _stand_in(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for kind in standins.FORWARDS:
            stack.enter_context(patch.object(kind, "forward", standins.forward))
        # Users hold these functions by name, so it is their code that is swapped.
        for original, stand_in in _FUNCTIONS.items():
            for name, value in (
                ("__kwdefaults__", {"_stand_in": stand_in}),
                ("__code__", jump.__code__),
            ):
                stack.callback(setattr, original, name, getattr(original, name))
                setattr(original, name, value)
        yield
