"""Graphs with gradients under the backend, joined to autograd as saved traces are.

AOTAutograd's own wrapper gives zeros to outputs that the loss does not use, hides the way from one
output to another, and has no double backward.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from stoker._capture import plans
from stoker._errors import UnsupportedError
from stoker._fx.interpret import Uncompiled
from stoker._graph.model import Graph
from stoker._native import overlap
from stoker._native.dispatch import Dispatcher
from stoker._native.gradients import Gradients
from stoker._torch import aot, modes

Compiled = Callable[..., Any]
Compiler = Callable[[fx.GraphModule, Sequence[Any]], Compiled]


def compiled(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    forward: Compiler,
    backward: Compiler,
    inference: Compiler,
) -> Compiled:
    """Raises UnsupportedError where neither wrapper would give eager's gradients."""
    halves: list[tuple[fx.GraphModule, Any]] = []

    def kept(compiler: Compiler) -> Compiler:
        def compile_half(graph: fx.GraphModule, examples: Sequence[Any]) -> Compiled:
            halves.append((graph, run := compiler(graph, examples)))
            return run

        return compile_half

    with aot.both_halves_at_once():
        stock = aot.run(module, inputs, kept(forward), kept(backward), inference)
    if len(halves) < 2 or (facts := aot.facts()) is None:
        return stock
    (first, run), (second, whole) = halves
    if facts.returns_subclasses or not all(map(_is_plain, inputs)):
        # Only AOTAutograd's wrapper takes these apart.
        found = aot.gradients()
        results = len(found.results) + len(found.views) + len(found.input_views)
        if results > 1 or facts.reshapes_inputs:
            raise UnsupportedError("it has tensor subclasses, and several results with gradients")
        return stock
    plans.check(first, inputs, facts)
    plan = plans.of_gradients(module, first, second, facts)
    if not isinstance(whole, Dispatcher):
        raise UnsupportedError("its backward pass cannot be compiled")

    def for_graph(graph: Graph) -> Dispatcher:
        given = (whole.label, graph, whole.constants, whole.settings, Uncompiled(graph.body))
        return whole if graph is whole.graph else Dispatcher(*given)

    gradients = Gradients(plan, lambda: whole.graph, for_graph)
    name = whole.name.removesuffix(" (backward)")
    return lambda *args: stock(*args) if modes.in_transform() else gradients.call(name, run, args)


def _is_plain(value: object) -> bool:
    return not hasattr(value, "untyped_storage") or overlap.is_plain(value)
