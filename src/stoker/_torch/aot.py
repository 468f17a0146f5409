"""AOTAutograd: from Dynamo's graph to functional graphs of ATen operators."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.schemas import OutputType, SubclassCreationMeta
from torch._guards import TracingContext
from torch._inductor import config as inductor_config

from stoker._torch import lost_checks, numbers, strides, versions
from stoker._torch.patches import applied, for_good

# Dynamo decides branches by this arithmetic before it calls a backend.
for _patch in numbers.PATCHES:
    for_good(_patch)


@dataclass(frozen=True)
class Facts:
    """What it found out about a forward graph. Inputs and outputs are named by their places."""

    inputs: int
    outputs: int
    weights: Sequence[int]
    written: set[int]
    # Outputs that are inputs, and outputs that are views of inputs.
    returned: dict[int, int]
    views: dict[int, int]
    has_effects: bool
    # Whether it changes more of an input than its values.
    reshapes_inputs: bool
    changes_grad_mode: bool
    returns_subclasses: bool


def facts() -> Facts | None:
    """Of the graph that is being compiled, or was last in this frame."""
    context = TracingContext.try_get()
    if context is None or (found := context.fw_metadata) is None:
        return None

    def bases(kind: OutputType) -> dict[int, Any]:
        return {at: o.base_idx for at, o in enumerate(found.output_info) if o.output_type == kind}

    return Facts(
        inputs=len(found.input_info),
        outputs=len(found.output_info),
        weights=found.static_input_indices,
        written={place for place, info in enumerate(found.input_info) if info.mutates_data},
        returned=bases(OutputType.is_input),
        views=bases(OutputType.alias_of_input),
        has_effects=bool(found.tokens),
        reshapes_inputs=bool(found.mutated_inp_runtime_indices),
        changes_grad_mode=found.grad_enabled_mutation is not None,
        returns_subclasses=any(
            isinstance(out, SubclassCreationMeta) for out in found.subclass_fw_graph_out_meta
        ),
    )


@dataclass(frozen=True)
class Gradients:
    """How a forward graph and its backward graph fit together.

    The forward graph's results are the outputs, some hidden bases of outputs, the saved tensors and
    the saved numbers. The backward graph takes the numbers, the tensors and then the gradients.
    """

    # The inputs that have gradients, and the results that do.
    inputs: list[int]
    results: list[int]
    # Outputs that are views of another result, and all outputs that have no gradient.
    views: dict[int, int]
    detached: set[int]
    # Outputs that have gradients, and are views of these inputs.
    input_views: dict[int, int]
    first_saved: int
    # How many of the saved tensors, at their end, may be written to before the backward pass.
    unchecked: int
    numbers: int
    # Whether only AOTAutograd's own wrapper can run the two.
    unusual: bool


def gradients() -> Gradients:
    """Of the pair of graphs that is being compiled."""
    found: Any = TracingContext.get().fw_metadata
    outputs = list(enumerate(found.output_info))
    first_saved = len(outputs) + found.num_intermediate_bases
    own = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)
    flag = "requires_grad_for_backward" if versions.since(12) else "requires_grad"
    results = [at for at, out in outputs if out.output_type in own and getattr(out, flag)]
    starts = {
        OutputType.alias_of_intermediate: len(outputs),
        OutputType.alias_of_intermediate_save_as_output: len(outputs),
        OutputType.alias_of_intermediate_base_is_user_output: 0,
    }
    return Gradients(
        inputs=[place for place, info in enumerate(found.input_info) if info.requires_grad],
        results=[*results, *range(len(outputs), first_saved)],
        views={
            at: starts[out.output_type] + out.base_idx
            for at, out in outputs
            if out.output_type in starts
        },
        detached={at for at, out in outputs if not out.requires_grad},
        input_views={
            at: out.base_idx
            for at, out in outputs
            if out.output_type == OutputType.alias_of_input and out.requires_grad
        },
        first_saved=first_saved,
        unchecked=found.num_tensors_saved_with_no_vc_check,
        numbers=found.num_symints_saved_for_bw,
        unusual=bool(
            found.num_opaque_objects_saved_for_bw
            or found.num_graphsafe_rng_states
            or found.num_backward_tokens
        ),
    )


def both_halves_at_once() -> AbstractContextManager[object]:
    """The backward graph is compiled with the forward one, and takes dense gradients."""
    settings: Any = functorch_config
    return settings.patch(  # type: ignore[no-any-return]
        force_non_lazy_backward_lowering=True, guess_tangent_strides_as_outputs=False
    )


def weight_places() -> Sequence[int]:
    return found.weights if (found := facts()) else ()


def outside_dynamo() -> AbstractContextManager[object]:
    return torch._guards.tracing(None)


def run(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    inference: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """AOTAutograd with no decompositions, so that the uncompiled graph is as fast as eager."""
    compiler = aot_autograd(
        fw_compiler=_without_draws_of("is_backward", forward),
        bw_compiler=_without_draws_of("is_forward", backward or forward),
        inference_compiler=_with_traced_strides(inference or forward),
        keep_inference_input_mutations=True,
    )
    _split_into_views(module)
    _write_lists_in_turn(module)
    module.recompile()
    settings: Any = functorch_config
    with (
        # Without this, a random operator whose result is unused is dropped, and the stream shifts.
        inductor_config.patch(fallback_random=True),
        # Eager's backward pass keeps float32 where the forward pass switched autocast off.
        settings.patch(backward_pass_autocast="off"),
        # With these, AOTAutograd's wrapper refuses `retain_graph=True`.
        settings.patch(donated_buffer=False),
        lost_checks.kept(),
        applied([lost_checks.of_unused_results]),
    ):
        return compiler(module, inputs)


def _split_into_views(module: fx.GraphModule) -> None:
    """The parts from `unsafe_split` and its like are traced as copies, which a write would miss."""
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", node.target)
        if name in ("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"):
            node.op, node.target = "call_method", name.removeprefix("unsafe_")


def _write_lists_in_turn(module: fx.GraphModule) -> None:
    """On a CPU, a `foreach` write sees what it wrote to the tensors earlier in its list.
    AOTAutograd would compute all of them from the old values."""
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "")
        if re.fullmatch(r"_foreach_\w+_", name) and node.target is getattr(torch, name, None):
            node.target, node.args = _in_turn, (name, *node.args)


def _in_turn(name: str, /, *args: Any, **kwargs: Any) -> Any:
    def is_listed(value: Any) -> bool:
        return isinstance(value, list | tuple) or (torch.is_tensor(value) and value.dim() == 1)

    write, given = getattr(torch, name), [*args, *kwargs.values()]
    counts = {len(value) for value in given if is_listed(value)}
    if len(counts) > 1 or not args or not all(tensor.is_cpu for tensor in args[0]):
        return write(*args, **kwargs)
    for at in range(len(args[0])):
        row = [value[at : at + 1] if is_listed(value) else value for value in given]
        write(*row[: len(args)], **dict(zip(kwargs, row[len(args) :])))
    return args[0]


def _without_draws_of(other_half: str, compiler: Callable[..., Any]) -> Callable[..., Any]:
    """Once unused random operators are kept, each half also keeps a copy of the other's."""

    def is_kept(node: fx.Node) -> bool:
        return node.is_impure(impure_random=node.meta.get("partitioner_tag") != other_half)

    def compile_half(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        if module.graph.eliminate_dead_code(is_kept):
            module.recompile()
        return _with_traced_strides(compiler)(module, inputs)

    return compile_half


def _with_traced_strides(compiler: Callable[..., Any]) -> Callable[..., Any]:
    def compile_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        strides.as_traced(module)
        return compiler(module, inputs)

    return compile_graph
