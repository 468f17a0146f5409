"""Dynamo on one call, with its bytecode and guards handed back and nothing installed."""

import builtins
import collections
import contextlib
import pickle
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch._dynamo import convert_frame, exc, pgo, source, symbolic_convert, utils, variables
from torch._dynamo.eval_frame import set_enable_dynamic
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileContext, compile_context
from torch.fx.experimental import _config as shapes_config

from stoker._errors import GraphBreakError
from stoker._torch import module_calls
from stoker._torch.dynamo import breaks, exact
from stoker._torch.guards import identity
from stoker._torch.guards.lookups import Lookups
from stoker._torch.guards.reads import Reads
from stoker._torch.guards.recording import Recording
from stoker._torch.guards.writer import Writer
from stoker._torch.patches import applied, patching
from stoker._torch.recurrent import tracing as recurrent

# Among the globals of Dynamo's bytecode: its module of helpers, and how the graph's name starts.
HELPERS, GRAPH = utils, "__compiled_fn"
# The last is raised by an operator that fake tensors cannot follow.
_BREAKS = (exc.Unsupported, exc.UserError, exc.UncapturedHigherOrderOpError, exc.TorchRuntimeError)
_CONFIG = {
    # This would make the bytecode import Dynamo.
    "record_runtime_overhead": False,
    "enable_cpp_symbolic_shape_guards": False,
    "use_lamba_guard_for_object_aliasing": False,
}


class Output(NamedTuple):
    bytecode: types.CodeType
    guards: Writer
    # Dynamo's memory of which sizes and numbers vary.
    history: bytes


def trace(
    function: Callable[..., Any],
    arguments: dict[str, Any],
    backend: Callable[..., Any],
    reads: Reads,
    varying: Iterable[tuple[torch.Tensor, int]],
    history: bytes | None,
    dynamic: bool | None,
) -> Output:
    """It changes the process for good, so it is for a child. `varying` has dimensions to mark."""
    memory = pickle.loads(history) if history else pgo.CodeState()
    pgo._CODE_STATE = collections.defaultdict(lambda: memory)
    for tensor, dim in varying:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    shapes_config.use_duck_shape = False
    module_calls.remove_gate()
    lookups, recording = Lookups(), Recording()
    with (
        torch._dynamo.config.patch(_CONFIG),
        contextlib.nullcontext() if dynamic is None else set_enable_dynamic(dynamic),
        recurrent.in_dynamo(),
        exact.tracing(),
        utils.get_metrics_context(),
        utils.dynamo_timed("stoker"),
        torch_function_mode_stack_state_mgr,
        compile_context(CompileContext(convert_frame.get_compile_id({}))),
        lookups.watching(),
        applied([_globals_without_a_module]),
    ):
        with reads.watching():
            output = _compile(function, arguments, backend)
        with recording.active():
            output.build_guards(function.__code__, strict_error=True)
    entered = set(output.graph_capture_output().traced_code)
    return Output(output.bytecode, Writer(recording, entered, lookups), pickle.dumps(memory))


@patching(symbolic_convert.InliningInstructionTranslator, "get_globals_source_and_value")
def _globals_without_a_module(stock: Any) -> Any:
    """Dynamo imports the module that a function's globals name. Under `runpy` or `exec` there is
    none or another, so such globals are reached through their function."""
    known: dict[int, Any] = {}

    def found(frame: Any, name: str) -> Any:
        scope = frame.f_globals
        if identity.module_of(scope) or scope.get("__name__", "").startswith("namedtuple_"):
            return stock(frame, name)
        if path := getattr(frame.funcvar, "get_source", lambda: None)():
            known[id(scope)] = source.AttrSource(path, "__globals__")
        if id(scope) not in known:
            return stock(frame, name)
        variable = variables.LazyVariableTracker.create(scope, known[id(scope)])
        return scope, variable, source.DictGetItemSource(known[id(scope)], name)

    return found


def _compile(function: Any, arguments: dict[str, Any], backend: Callable[..., Any]) -> Any:
    try:
        return convert_frame.compile_frame(
            function.__code__,
            function.__globals__,
            dict(arguments),
            vars(builtins),
            (),  # type: ignore[arg-type]
            compiler_fn=backend,
            one_graph=True,
            restart_reasons=set(),
        )
    except exc.BackendCompilerFailed as error:
        raise error.inner_exception from None
    except _BREAKS as error:
        stack = getattr(error, "real_stack", None) or ()
        reason = breaks.explained(str(error), stack)
        raise GraphBreakError(reason, {frame.filename for frame in stack}) from None
