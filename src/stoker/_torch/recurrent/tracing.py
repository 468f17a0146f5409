"""Having a tracer follow stoker's stand-ins for RNNs, for the length of one of stoker's traces."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import exc, variables
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.user_defined import UserDefinedTupleVariable
from torch._higher_order_ops.associative_scan import associative_scan
from torch.nn.utils import rnn

from stoker._torch import versions
from stoker._torch.patches import applied, patching, replaced
from stoker._torch.recurrent import scans, standins

_FUNCTIONS: dict[Any, Any] = {
    rnn.pack_padded_sequence: standins.pack_padded_sequence,
    rnn.pad_packed_sequence: standins.pad_packed_sequence,
}
# Most versions of Dynamo skip those functions, and torch 2.11 inlines the second.
_BY_CODE = {original.__code__: stand_in for original, stand_in in _FUNCTIONS.items()}
_FORWARDS = {forward.__code__ for forward in standins.FORWARDS.values()}


def is_replaced(code: types.CodeType) -> bool:
    """Whether it is one of torch's own methods, which has a stand-in only where it is called."""
    return code in _FORWARDS


@patching(
    UserDefinedTupleVariable,
    "resolve_data_descriptor",
    when=versions.since(12) and not versions.since(13),
)
def _reading_fields(resolve: Any) -> Any:
    """torch 2.12 looks for the fields of a new PackedSequence in an empty example of one."""

    def resolve_field(variable: Any, tx: Any, name: str, *rest: Any) -> Any:
        if isinstance(variable.value, rnn.PackedSequence) and name in variable.value._fields:
            return variable.items[variable.value._fields.index(name)]
        return resolve(variable, tx, name, *rest)

    return resolve_field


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
        elif code in _BY_CODE:
            function = variables.UserFunctionVariable(_BY_CODE[code])
        elif code is associative_scan.__code__:
            probe = variables.UserFunctionVariable(scans.probe)  # type: ignore[arg-type]
            probed = inline(tx, probe, args, kwargs).items
            if scans.is_linear([each.as_proxy().node for each in probed if each.is_tensor()]):
                tx.output.tracing_context.traced_code.append(code)
                function = variables.UserFunctionVariable(scans.linear)  # type: ignore[arg-type]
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
        applied([_reading_fields]),
        replaced(InstructionTranslatorBase, "inline_user_function_return", inline_instead),
        replaced(variables.SkipFunctionVariable, "call_function", call_instead),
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
            stack.enter_context(replaced(kind, "forward", standins.forward))
        # Users hold these functions by name, so it is their code that is swapped.
        for original, stand_in in _FUNCTIONS.items():
            for name, value in (
                ("__kwdefaults__", {"_stand_in": stand_in}),
                ("__code__", jump.__code__),
            ):
                stack.callback(setattr, original, name, getattr(original, name))
                setattr(original, name, value)
        yield
