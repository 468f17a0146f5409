"""What the backend needs from Dynamo's private state while a frame is being compiled."""

import functools
import inspect
import math
import re
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame, exc
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource, RandomValueSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.utils import guard_failures
from torch._guards import CompileContext, TracingContext
from torch.autograd import forward_ad
from torch.fx._lazy_graph_module import _LazyGraphModule

from stoker import _places
from stoker._torch import entry, patches
from stoker._torch.dynamo import breaks, exact
from stoker._torch.dynamo.assumed import unchanged
from stoker._torch.guards.lookups import Lookups
from stoker._torch.guards.reads import Reads

_LAYOUT = {"stride", "is_contiguous", "dim_order", "storage_offset", "data_ptr", "untyped_storage"}
_REFUSED = "an operator refused its arguments while it was traced"
_UNCHANGED = "the classes, modules and environment variables that it read are unchanged"
# Whom to tell when a frame that stoker has compiled reaches its limit, by Dynamo's number for it.
_frames: dict[int | None, Callable[[str], object]] = {}


def frame_name() -> str:
    try:
        frame = InstructionTranslator.current_tx()
    except AttributeError:
        return "graph"
    code, given = frame.f_code, frame.f_locals
    first = next(iter(given["args"]), None) if type(given.get("args")) is tuple else None
    # Dynamo wraps torch's own modules, and decorators wrap a `forward` under any name.
    is_call = code.co_name == "forward" or bool(code.co_flags & inspect.CO_VARARGS)
    for held in (given.get("self"), given.get("fn"), first):
        if isinstance(held, torch.nn.Module) and is_call:
            return type(held).__name__
    resumed = r"(?:torch_dynamo_resume_in_)+(\w+?)(?:_at_\d+)*_at_(\d+)"
    return re.sub(resumed, r"\1 (after line \2)", code.co_name)


def place() -> str:
    """The user's line: where the frame begins if it is theirs, or else where it was called."""
    try:
        code = InstructionTranslator.current_tx().f_code
    except AttributeError:
        return _places.here()
    is_installed = "-packages/" in code.co_filename
    own = "" if is_installed else _places.users([(code.co_filename, code.co_firstlineno)])
    return own or _places.here()


def origin(module: torch.fx.GraphModule) -> str | None:
    """The graph break that ends this graph, and why its frame is being traced once more."""
    said, end = [], getattr(module, "compile_subgraph_reason", None)
    if end is not None and end.graph_break:
        said.append(f"it ends where {breaks.explained(end.reason, end.user_stack)}")
    compile_id = CompileContext.current_compile_id()
    if compile_id and compile_id.frame_compile_id:
        failures = guard_failures.get(InstructionTranslator.current_tx().f_code) or ()
        if latest := [str(getattr(failure, "reason", failure)) for failure in failures][-1:]:
            guard = re.sub(r"^\d+/\d+: |\s+#.*", "", latest[0].partition("\n")[0])
            said.append(f"it was traced again, because this no longer held: {guard:.200}")
    return "; ".join(said) or None


def as_called(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Dynamo traces a float from Python's `random` as a float32 tensor, and passes a float64."""
    drawn = [isinstance(source, RandomValueSource) for source in _sources(module)]
    return [
        value.double() if is_drawn and value.is_floating_point() else value
        for value, is_drawn in zip(inputs, drawn)
    ]


def runner(module: torch.fx.GraphModule) -> Callable[..., Any]:
    """Its code alone. A lazy module's `forward` goes through the hooks that are set for all."""
    _LazyGraphModule.force_recompile(module)
    return module.forward


def input_paths(module: torch.fx.GraphModule) -> list[str]:
    """How each input is reached from the frame's locals `L` and globals `G`."""
    return [source.name if source else "" for source in _sources(module)]


def traced_inputs(module: torch.fx.GraphModule) -> list[Any]:
    """With their symbolic sizes."""
    return [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]


def may_read_strides() -> bool:
    """Whether any of the Python that was traced could tell one layout from another."""
    return any(not _LAYOUT.isdisjoint(code.co_names) for code in TracingContext.get().traced_code)


def _sources(module: torch.fx.GraphModule) -> list[Any]:
    given = [node.meta.get("grapharg") for node in module.graph.find_nodes(op="placeholder")]
    return [getattr(arg, "source", None) for arg in given]


def add_missing_guards(module: torch.fx.GraphModule) -> None:
    """Dynamo takes -0.0 for 0.0, and forgets the dtype that `torch.autocast` defaulted to."""
    context = TracingContext.try_get()
    if context is None:
        return
    guards = context.guards_context.dynamo_guards
    autocasts, dtypes = enters_autocast(module), _autocast_dtypes()

    def stoker_guards(builder: Any, _: Any) -> None:
        for guard in list(guards):
            if guard.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH"):
                _guard_sign_of_zero(builder, guard)
        if autocasts:
            builder.guard_manager.root.add_lambda_guard(
                lambda _: _autocast_dtypes() == dtypes, [f"autocast dtypes == {dtypes}"], None
            )

    install_guard(GlobalStateSource().make_guard(stoker_guards))


def enters_autocast(module: torch.fx.GraphModule) -> bool:
    return any("_enter_autocast" in str(node.target) for node in module.graph.nodes)


def _autocast_dtypes() -> tuple[torch.dtype, torch.dtype]:
    return torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")


def _guard_sign_of_zero(builder: GuardBuilder, guard: Any) -> None:
    if signs := list(_signs_of_zeros(builder.get(guard))):
        builder.get_guard_manager(guard).add_lambda_guard(
            lambda value: list(_signs_of_zeros(value)) == signs,
            [f"the sign of zero in {guard.name} is unchanged"],
            None,
        )


def _signs_of_zeros(value: object) -> Iterator[float]:
    if isinstance(value, float) and value == 0:
        yield math.copysign(1, value)
    elif isinstance(value, complex):
        yield from _signs_of_zeros((value.real, value.imag))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _signs_of_zeros(item)


def on_recompile_limit(report: Callable[[str], object]) -> None:
    """Past its limit Dynamo runs this frame's new cases eagerly, and tells no backend."""
    if compile_id := CompileContext.current_compile_id():
        _frames[compile_id.frame_id] = report
        _observe_limit()


@functools.cache
def _observe_limit() -> None:
    def observing(exceeds: Any) -> Any:
        def observed(cache_size: Any, compile_id: Any) -> tuple[bool, str]:
            exceeded, limit = exceeds(cache_size, compile_id)
            if exceeded and compile_id.frame_id in _frames:
                _frames[compile_id.frame_id](
                    f"Dynamo reached its {limit}, so new cases run eagerly and uncounted. Raise"
                    f" torch._dynamo.config.{limit} or pass dynamic=True; TORCH_LOGS=recompiles"
                    " shows what changes"
                )
            return exceeded, limit

        return observed

    patches.for_good(patches.Patch(convert_frame, ("exceeds_recompile_limit",), observing))


def around_frames_for(
    backend: Callable[..., Any],
    context: Callable[[types.CodeType], AbstractContextManager[object]],
    ran_eagerly: Callable[[str, str], object],
) -> None:
    """Dynamo gives a named backend no say in tracing, so each frame's backend is looked at.
    `ran_eagerly` is told the name of a frame that is left to Python for one call, and why."""

    def left_to_python(code: types.CodeType, compile_id: Any, reason: str) -> Any:
        ran_eagerly(code.co_name, reason)
        # Dynamo gives a frame up once it has been asked about it some hundred times.
        convert_frame.FRAME_COMPILE_COUNTER[compile_id.frame_id] -= 1
        # Under fullgraph=True, newer versions raise unless they have counted a frame.
        count = getattr(eval_frame, "set_fullgraph_compiled_frame_count", None)
        if count and count(-1) >= 0:
            count(1)
        whole = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
        return ConvertFrameReturn(whole, apply_to_code=False)

    def scoping(compile_frame: Any) -> Any:
        def scoped(code: types.CodeType, *args: Any, **kwargs: Any) -> Any:
            given: Any = kwargs["compiler_fn"] if "compiler_fn" in kwargs else args[4]
            given = getattr(given, "_torchdynamo_orig_backend", given)
            if getattr(given, "compiler_fn", given) is not backend:
                return compile_frame(code, *args, **kwargs)
            if forward_ad._current_level >= 0:
                return left_to_python(code, kwargs["compile_id"], entry.EAGER["forward"])
            reads = Reads()
            try:
                with context(code), exact.tracing(), Lookups().watching(), reads.watching():
                    found = compile_frame(code, *args, **kwargs)
            except (exc.TorchRuntimeError, IndexError):
                # Eager raises an error of its own type, after the Python that comes before it.
                return left_to_python(code, kwargs["compile_id"], _REFUSED)
            if found.guarded_code is not None:
                root = found.guarded_code.guard_manager.root
                root.add_dual_level_match_guard(-1, ["forward mode is off"], None)
                root.add_lambda_guard(unchanged(reads), [_UNCHANGED], None)
            return found

        return scoped

    patches.for_good(patches.Patch(convert_frame, ("_compile",), scoping))
