"""AOTAutograd, traced again for inputs that overlap or start elsewhere than in the first trace."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from stoker._errors import describe
from stoker._fx.encode import addresses_storage
from stoker._runtime import overlap
from stoker._runtime.registry import registry

Compiled = Callable[..., Any]
Compiler = Callable[[fx.GraphModule, Sequence[Any]], Compiled]
MAX_RETRACES = 8


def compile_checked(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    forward: Compiler,
    backward: Compiler,
    fall_back: Callable[[str], Compiled],
) -> Compiled:
    """`fall_back` gives Dynamo's own graph, which is right for any inputs, with a reason."""
    offsets = False

    def watched(graph: fx.GraphModule, examples: Sequence[Any]) -> Compiled:
        nonlocal offsets
        offsets = offsets or addresses_storage(graph)
        return forward(graph, examples)

    def trace(graph: fx.GraphModule, examples: Sequence[Any]) -> Compiled:
        compiler = aot_autograd(
            fw_compiler=watched, bw_compiler=backward, keep_inference_input_mutations=True
        )
        return compiler(graph, examples)

    tensors = [place for place, value in enumerate(inputs) if overlap.is_plain(value)]
    first = trace(module, inputs)
    written = _written_inputs(tensors, len(inputs))
    signature = overlap.signature_reader(tensors, written, offsets)
    if signature is None:
        return first
    traced = signature(inputs)
    retraced: dict[Hashable, Compiled] = {}
    tracing = threading.Lock()

    def retrace(args: Sequence[Any]) -> Compiled:
        if len(retraced) >= MAX_RETRACES:
            return fall_back(f"its inputs overlap or start in more than {MAX_RETRACES} ways")
        registry.count("traces")
        try:
            with torch._guards.tracing(None):
                return trace(_plain_copy(module), args)
        except Exception as error:
            return fall_back(f"it cannot be traced for overlapping inputs: {describe(error)}")

    def call(*args: Any) -> Any:
        found = signature(args)
        if found == traced:
            return first(*args)
        # A retrace has no guards of Dynamo's, so it holds for one set of sizes.
        case = (found, *(overlap.layout(a)[1:] if torch.is_tensor(a) else a for a in args))
        run = retraced.get(case)
        if run is None:
            with tracing:
                run = retraced.get(case) or retrace(args)
                if len(retraced) < MAX_RETRACES:
                    retraced[case] = run
        return run(*args)

    return call


def _written_inputs(tensors: Sequence[int], count: int) -> set[int]:
    """The inputs that the trace just made writes to."""
    context = TracingContext.try_get()
    if context is None or context.fw_metadata is None:
        return set(tensors)
    infos = context.fw_metadata.input_info
    written = {place for place, info in enumerate(infos) if info.mutates_data}
    # AOTAutograd renumbers inputs that it merges, and then any of them may be the one.
    return written if len(infos) == count or not written else set(tensors)


def _plain_copy(module: fx.GraphModule) -> fx.GraphModule:
    """The graph without Dynamo's sources and symbols, which belong to the first trace."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.meta = {}
    return fx.GraphModule(module, graph)
