"""What the backend needs from Dynamo's private state while a frame is being compiled."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource, RandomValueSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext, TracingContext
from torch._inductor import config as inductor_config

from stoker._runtime import ledger

MISTRACED = "it writes through a view from `unfold`, which torch traces wrongly"
# The name and strictness of each frame that stoker has compiled, by Dynamo's number for it.
_frames: dict[int | None, tuple[str, bool]] = {}


def frame_name() -> str:
    try:
        frame = InstructionTranslator.current_tx()
    except AttributeError:
        return "graph"
    code = frame.f_code
    # Dynamo wraps torch's own modules, and transformers wraps its forward methods.
    for held in (frame.f_locals.get("self"), frame.f_locals.get("fn")):
        if isinstance(held, torch.nn.Module) and code.co_name in ("inner", "wrapper", "forward"):
            return type(held).__name__
    return str(code.co_name)


def run_aot(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    inference: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """AOTAutograd with no decompositions, so that the uncompiled graph is as fast as eager."""
    compiler = aot_autograd(
        fw_compiler=_without_draws_of("is_backward", forward),
        bw_compiler=_without_draws_of("is_forward", backward or forward),
        inference_compiler=inference or forward,
        keep_inference_input_mutations=True,
    )
    # Without this, a random operator whose result is unused is dropped, and the stream shifts.
    with inductor_config.patch(fallback_random=True):
        return compiler(module, inputs)


def _without_draws_of(other_half: str, compiler: Callable[..., Any]) -> Callable[..., Any]:
    """Once unused random operators are kept, each half also keeps a copy of the other's."""

    def is_kept(node: torch.fx.Node) -> bool:
        return node.is_impure(impure_random=node.meta.get("partitioner_tag") != other_half)

    def compile_half(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        if module.graph.eliminate_dead_code(is_kept):
            module.recompile()
        return compiler(module, inputs)

    return compile_half


def is_mistraced(forward: torch.fx.GraphModule) -> bool:
    """AOTAutograd undoes `unfold` by its gradient, which zeroes what no window covers and adds up
    what several do."""
    return any(
        node.target is torch.ops.aten.unfold_backward.default for node in forward.graph.nodes
    )


def size_oblivious(on: bool) -> AbstractContextManager[object]:
    """Whether a symbolic size may be 0 or 1."""
    settings: Any = torch.fx.experimental._config
    return settings.patch(backed_size_oblivious=on)  # type: ignore[no-any-return]


def weight_places() -> Sequence[int]:
    context = TracingContext.try_get()
    return context.fw_metadata.static_input_indices if context and context.fw_metadata else ()


def as_called(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Dynamo traces a float from Python's `random` as a float32 tensor, and passes a float64."""
    given = [node.meta.get("grapharg") for node in module.graph.find_nodes(op="placeholder")]
    drawn = [isinstance(getattr(arg, "source", None), RandomValueSource) for arg in given]
    return [
        value.double() if is_drawn and value.is_floating_point() else value
        for value, is_drawn in zip(inputs, drawn)
    ]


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


def watch_recompile_limit(name: str, strict: bool) -> None:
    """Past its limit Dynamo runs new cases eagerly, and tells no backend."""
    if compile_id := CompileContext.current_compile_id():
        _frames[compile_id.frame_id] = (name, strict)
        _observe_limit()


@functools.cache
def _observe_limit() -> None:
    exceeds = convert_frame.exceeds_recompile_limit

    def observed(cache_size: Any, compile_id: Any) -> tuple[bool, str]:
        exceeded, limit = exceeds(cache_size, compile_id)
        if exceeded and compile_id.frame_id in _frames:
            name, strict = _frames[compile_id.frame_id]
            reason = (
                f"Dynamo reached its {limit}, so new cases run eagerly and uncounted. Raise"
                f" torch._dynamo.config.{limit} or pass dynamic=True; TORCH_LOGS=recompiles"
                " shows what changes"
            )
            ledger.uncompiled(name, reason, strict)
        return exceeded, limit

    convert_frame.exceeds_recompile_limit = observed
