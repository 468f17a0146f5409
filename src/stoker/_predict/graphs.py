"""Tracing a stored graph at given sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stoker._errors import UnsupportedError, describe
from stoker._fx import interpret
from stoker._graph import ops
from stoker._graph.expr import evaluate, evaluate_all
from stoker._graph.model import Arg, Enum, Graph, Int, Node, Op, Result, Scalar, Tensor
from stoker._predict.recorder import Recorder
from stoker._predict.steps import Trace

_SCALARS = {"float": 1.0, "bool": True, "int": 1, "none": None}


class _Packs(BaseException):
    """The graph packs sequences that have this many steps."""


def trace(graph: Graph, symbols: Sequence[int]) -> Trace:
    try:
        try:
            return _Replay(graph, symbols, None).run()
        except _Packs as packs:
            return _Replay(graph, symbols, packs.args[0]).run()
    except Exception as error:
        raise UnsupportedError(f"the graph cannot be followed: {describe(error)}") from error


class _Replay(interpret.Lowering):
    def __init__(self, graph: Graph, symbols: Sequence[int], length: int | None) -> None:
        self.graph, self.symbols, self.length = graph, symbols, length
        self.packs = any(node.op == "stoker.pack.default" for node in graph.body.nodes)
        self.recorder = Recorder()
        self.notes = self.recorder.trace.notes

    def run(self) -> Trace:
        inputs = [self._value(spec) for spec in self.graph.inputs]
        for spec, value in zip(self.graph.inputs, inputs) if self.packs else ():
            if isinstance(spec, Tensor) and spec.dtype.startswith("int") and value.dim() == 1:
                lengths = torch.full(value.shape, self.length or 1, dtype=value.dtype)
                self.recorder.known.learn(value, lengths)
        with self.recorder.recording(), torch.no_grad():
            results = interpret.Program(self.graph.body, self)(inputs)
            found = self.recorder.finish()
        del results
        return found

    def literal(self, arg: Arg) -> Any:
        if isinstance(arg, Op):
            return arg.name
        return super().literal(Enum("cpu") if arg == Enum("cuda") else arg)

    def function(self, node: Node) -> Callable[..., Any]:
        if ops.is_opaque(node.op):
            return lambda *args, **kwargs: self._opaque(node, args, kwargs)
        if node.op == "higher_order.cond":
            self.notes["Of each torch.cond, the true branch is taken."] = None
            return lambda _, yes, no, operands: yes(*operands)
        if node.op in ops.CONTROL_FLOW:
            self.notes["Each while_loop is counted as one turn."] = None
            return lambda _, body, carried, more: body(*carried, *more)
        if node.op == "stoker.pack.default" and self.length is None:
            return self._ask_for_length
        if node.op == "stoker.pack.default":
            self.notes["Packed sequences are taken at their full length."] = None
        if "_assert" in node.op or "constrain_range" in node.op:
            return lambda *_, **__: None
        return super().function(node)

    def _ask_for_length(self, x: torch.Tensor, *_: Any) -> None:
        raise _Packs(x.shape[0])

    def _opaque(self, node: Node, args: Any, kwargs: Any) -> Any:
        """Another process may have defined it, so only what it returned is known."""
        results = self._value(node.returns)
        name = next((arg.name for arg in node.args if isinstance(arg, Op)), node.op)
        self.recorder.opaque(name.rpartition(".")[0], (args, kwargs), results)
        return results

    def _value(self, spec: Result) -> Any:
        if isinstance(spec, tuple):
            return tuple(map(self._value, spec))
        if isinstance(spec, Int):
            return evaluate(spec.value, self.symbols)
        if spec is None or isinstance(spec, Scalar):
            return spec and _SCALARS[spec.kind]
        if None in (*spec.sizes, *spec.strides):
            raise UnsupportedError("the size of a custom operator's result depends on data")
        sizes, strides = (evaluate_all(part, self.symbols) for part in (spec.sizes, spec.strides))
        dtype = getattr(torch, spec.dtype)
        return self.recorder.given(sizes, strides, dtype, weight=spec.role != "argument")
