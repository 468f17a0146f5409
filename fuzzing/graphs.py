"""Many ATen graphs as one, which a real server builds."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

import stoker
from stoker import _settings
from stoker._capture.backend import dispatcher
from stoker._report.ledger import Label


def joined(modules: Sequence[fx.GraphModule]) -> fx.GraphModule:
    """One graph that takes the inputs of each in turn, and gives the outputs of each in turn."""
    graph, root, outputs = fx.Graph(), {}, []
    given = [
        {node: graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")}
        for module in modules
    ]
    for copied in given:
        for node in copied.values():
            node.target = node.name
    for module, values in zip(modules, given):
        outputs += graph.graph_copy(module.graph, values)
        for node in module.graph.find_nodes(op="get_attr"):
            values[node].target = f"held{len(root)}"
            root[values[node].target] = getattr(module, node.target)
    graph.output(outputs)
    # AOTAutograd puts a graph's writes at its end, and the compiler may rely on that.
    for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        if not write.users:
            graph.output_node().prepend(write)
    return fx.GraphModule(root, graph)


class NotNative(Exception):
    """A call ran uncompiled. The message says why."""


class Native:
    """Calls the native code of several graphs together, with a list of inputs for each."""

    def __init__(
        self, modules: Sequence[fx.GraphModule], weights: Sequence[int] = (), **options: Any
    ) -> None:
        self.counts = [len(module.graph.output_node().args[0]) for module in modules]
        self.module, self.weights, self.options = joined(modules), weights, options
        self.name = f"group{id(self)}"
        self.run = self._dispatcher("sync")
        self._run_offline: Callable[..., Any] | None = None

    def _dispatcher(self, policy: str) -> Callable[..., Any]:
        settings = _settings.read({"policy": policy, **self.options})
        return dispatcher(Label(f"{self.name} {policy}"), self.module, self.weights, settings)

    def __call__(self, inputs: Sequence[Sequence[Any]], build: bool = True) -> list[list[Any]]:
        """Without `build`, sizes that need another variant raise NotNative."""
        if not build and self._run_offline is None:
            self._run_offline = self._dispatcher("offline")
        run = self.run if build else self._run_offline
        before = stoker.stats().native_calls
        results = list(run([arg for args in inputs for arg in args]))
        if stoker.stats().native_calls == before:
            raise NotNative(self.reason() or "the call ran uncompiled")
        return [[results.pop(0) for _ in range(count)] for count in self.counts]

    def warm_up(self, inputs: Sequence[Sequence[Any]]) -> None:
        """Make the calls on which new code is checked, which may run uncompiled."""
        for _ in range(2):
            self.run([copy.deepcopy(arg) for args in inputs for arg in args])
            stoker.wait()

    def reason(self) -> str | None:
        """Why the graph runs uncompiled, if it does."""
        own = (g for g in stoker.stats().graphs if g.name == f"{self.name} sync")
        return next((graph.reason for graph in own), None)
