"""AOTAutograd, traced again for inputs that overlap or start elsewhere than in the first trace."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import fx

from stoker._background.tasks import runner
from stoker._capture import training
from stoker._errors import UnsupportedError, describe
from stoker._fx.encode import addresses_storage
from stoker._log import count
from stoker._native import overlap
from stoker._torch import aot, functionalized, mistraced, tensors

Compiled = Callable[..., Any]
Compiler = Callable[[fx.GraphModule, Sequence[Any]], Compiled]
MAX_RETRACES = 8


def compile_checked(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    forward: Compiler,
    backward: Compiler,
    inference: Compiler,
    fall_back: Callable[[str], Compiled],
) -> Compiled:
    """`fall_back` gives Dynamo's own graph, which is right for any inputs, with a reason."""
    offsets = views = is_wrong = False

    def watched(compiler: Compiler, graph: fx.GraphModule, examples: Sequence[Any]) -> Compiled:
        nonlocal offsets, views, is_wrong
        is_wrong = is_wrong or mistraced.found_in(graph)
        offsets, views = offsets or addresses_storage(graph), views or _returns_views(graph)
        return compiler(graph, examples)

    forward, inference = partial(watched, forward), partial(watched, inference)
    retraced: dict[Hashable, Compiled] = {}
    tracing = runner.lock()

    def retrace(args: Sequence[Any]) -> Compiled:
        count("traces")
        try:
            with aot.outside_dynamo():
                run = aot.run(_plain_copy(module), args, _refuse_gradients, inference=inference)
            return fall_back(mistraced.REASON) if is_wrong else run
        except Exception as error:
            return fall_back(f"it cannot be traced for these inputs' memory: {describe(error)}")

    def compiled_for(args: Sequence[Any], memory: Hashable = None) -> Compiled:
        # A retrace has no guards of Dynamo's, so it holds for one set of sizes.
        case = (memory, *(overlap.layout(a) if torch.is_tensor(a) else a for a in args))
        with tracing:
            if case not in retraced:
                if len(retraced) >= MAX_RETRACES:
                    return fall_back(f"its inputs overlap or lie in more than {MAX_RETRACES} ways")
                retraced[case] = retrace(args)
            return retraced[case]

    def without_views(args: Sequence[Any]) -> Compiled | None:
        run = compiled_for(args)
        return None if views else run

    if any(map(functionalized.is_wrapped, inputs)):
        reason = "under functionalize, views and further transforms are not supported"
        return functionalized.on_plain_copies(without_views, lambda: fall_back(reason))

    try:
        first = training.compiled(module, inputs, forward, backward, inference)
    except UnsupportedError as error:
        return fall_back(str(error))
    except RuntimeError as error:
        # Dynamo acts on its own kinds, as when it starts again.
        if type(error) is not RuntimeError:
            raise
        return fall_back(f"torch cannot trace it: {describe(error)}")
    if is_wrong:
        return fall_back(mistraced.REASON)
    plain = [place for place, value in enumerate(inputs) if overlap.is_plain(value)]
    signature = overlap.signature_reader(plain, _written_inputs(plain, len(inputs)), offsets)
    if signature is None:
        return first
    traced = signature(inputs)

    def call(*args: Any) -> Any:
        memory = signature(args)
        return (first if memory == traced else compiled_for(args, memory))(*args)

    return call


def _refuse_gradients(*_: object) -> NoReturn:
    """Outside Dynamo there is only AOTAutograd's wrapper, whose faults training.py lists."""
    raise UnsupportedError("it has gradients")


def _returns_views(module: fx.GraphModule) -> bool:
    nodes = [*module.graph.find_nodes(op="placeholder"), *module.graph.output_node().args[0]]  # type: ignore[misc]
    values = [node.meta.get("val") for node in nodes if isinstance(node, fx.Node)]
    storages = [tensors.storage_number(value) for value in values if tensors.has_storage(value)]
    return len(set(storages)) < len(storages)


def _written_inputs(plain: Sequence[int], count: int) -> set[int]:
    """The inputs that the trace just made writes to."""
    facts = aot.facts()
    # AOTAutograd renumbers inputs that it merges, and then any of them may be the one.
    return facts.written if facts and (facts.inputs == count or not facts.written) else set(plain)


def _plain_copy(module: fx.GraphModule) -> fx.GraphModule:
    """The graph without Dynamo's sources and symbols, which belong to the first trace."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.meta = {}
    return fx.GraphModule(module, graph)
