"""A Graph as a pure function of primitives, and the plan by which a client calls it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stoker._errors import UnsupportedError, describe
from stoker._fx import interpret, names
from stoker._graph import model, ops
from stoker._graph.model import Block, Graph, Node, Ref, Scalar, Tensor
from stoker._targets import SCALARS, symbolic
from stoker._targets.mlir import basic, indexing, layers, recurrent  # noqa: F401
from stoker._targets.mlir.plan import Draw, Feed, Output, Plan
from stoker._targets.mlir.primitives import Function, Value
from stoker._targets.mlir.recorder import Recorder, depends_on_data, tensors_in
from stoker._targets.sums import SUMS
from stoker._torch import fakes, resizing
from stoker._torch.tensors import storage_number

# Random operators whose result does not depend on the values of a tensor.
_DRAWS = tuple(
    f"aten.{name}"
    for name in (
        *("rand.", "randn.", "randint.", "randperm.", "rand_like.", "randn_like.", "randint_like."),
        *("bernoulli.p", "uniform.", "normal_functional.", "exponential.", "native_dropout."),
    )
)


def lower(examples: symbolic.Examples, convolves: bool) -> tuple[Function, Callable[..., Plan]]:
    """The plan is made last, from the sizes that a printer has asked for."""
    if model.device_of(examples.graph) != "cpu":
        raise UnsupportedError("this target builds only for CPUs")
    lowering = _Lowering(Recorder(examples, convolves))
    with (
        examples.oblivious(),
        fakes.decomposing(examples.mode),
        resizing.kept_whole(),
        torch.no_grad(),
    ):
        return lowering.graph(examples.graph)


class _Lowering(interpret.Lowering):
    """Runs each node twice: as it is, for eager's strides and sharing, and then recorded."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.draws: list[tuple[Draw, Value]] = []
        self._places: dict[int, int] = {}
        self.writes: dict[int, Value] = {}
        # The first tensor seen with each storage. The others are views of it.
        self.owners: dict[int, torch.Tensor] = {}
        self.results: list[Value] = []
        self.inputs: list[Any] = []

    def graph(self, graph: Graph) -> tuple[Function, Callable[..., Plan]]:
        recorder, examples = self.recorder, self.recorder.examples
        feeds: dict[Feed, Value] = {}
        for place, spec in enumerate(graph.inputs):
            self.inputs.append(self._input(place, spec, examples.symbols, feeds))
        values = interpret.Program(graph.body, self)(self.inputs)
        outputs = [self._output(arg, value) for arg, value in zip(graph.body.outputs, values)]
        writes = [(place, self._result(value)) for place, value in self.writes.items()]
        if recorder.checks:
            self.results.append(
                functools.reduce(functools.partial(recorder.map, "and"), recorder.checks)
            )
        parameters = [*feeds.values(), *(v for _, v in self.draws), *recorder.numbers.values()]

        def plan(sizes: Sequence[Any] = ()) -> Plan:
            return Plan(
                sizes=tuple(sizes),
                feeds=tuple(feeds),
                draws=tuple(draw for draw, _ in self.draws),
                numbers=tuple(recorder.numbers),
                results=tuple(value.dtype for value in self.results),
                checked=bool(recorder.checks),
                outputs=tuple(outputs),
                writes=tuple(writes),
            )

        return Function(parameters, recorder.body, self.results, recorder.resolve), plan

    def _input(self, place: int, spec: model.Input, symbols: Any, feeds: dict[Feed, Value]) -> Any:
        recorder = self.recorder
        if isinstance(spec, model.Int):
            return symbolic.size_at(spec.value, symbols)
        if isinstance(spec, Scalar):
            if spec.kind == "none":
                return None
            feeds[Feed(place)] = value = recorder.parameter(SCALARS[spec.kind], ())
            with recorder:
                return recorder.tensor(value).item()
        tensor = symbolic.empty(spec, symbols)
        order = indexing.memory_order(tensor) or list(range(tensor.dim()))
        value = recorder.parameter(spec.dtype, [tensor.shape[dim] for dim in order])
        feeds[Feed(place, None if order == sorted(order) else tuple(order))] = value
        self.owners[storage_number(tensor)] = tensor
        return recorder.bind(
            tensor, recorder.transpose(value, [order.index(d) for d in sorted(order)])
        )

    def function(self, node: Node) -> Callable[..., Any]:
        if node.op in ops.PYTHON_OPS:
            return super().function(node)

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                result = self._call(node, args, kwargs)
            except Exception as error:
                raise UnsupportedError(f"this target lacks {node.op}: {describe(error)}") from error
            for tensor in tensors_in(result):
                self.owners.setdefault(storage_number(tensor), tensor)
            return result

        return call

    def literal(self, arg: model.Arg) -> Any:
        return arg if isinstance(arg, model.Op) else super().literal(arg)

    def subgraph(self, block: Block) -> Any:
        return block

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        recorder = self.recorder
        if node.op == "higher_order.cond":
            return self._cond(*args)
        if node.op not in ops.tensor_ops():
            raise UnsupportedError("only Inductor runs custom operators and while_loop")
        op = names.resolve(node.op)
        if node.op == "aten.copy_.default":
            [place] = [at for at, given in enumerate(self.inputs) if given is args[0]]
            with recorder:
                self.writes[place] = recorder.value(torch.ops.aten.copy(*args))
            return args[0]
        if names.is_random(node.op):
            return self._draw(node, args, kwargs, op(*args, **kwargs))
        with recorder:
            recorded = SUMS.get(node.op, op)(*args, **kwargs)
        if not tensors_in(recorded) or node.op == "stoker.sized.default":
            return recorded
        traced = op(*args, **kwargs)
        for tensor, made in zip(interpret.flatten(traced), interpret.flatten(recorded)):
            # Fake and real kernels may disagree on results that nothing reads.
            if made is not None and tensor is not None and made.dim() == tensor.dim():
                recorder.bind(tensor, recorder.value(made, tensor.dtype))
        return traced

    def _cond(self, condition: Any, yes: Block, no: Block, operands: Any) -> Any:
        """Both branches are computed, and only the chosen one's checks count."""
        recorder, draws = self.recorder, len(self.draws)
        chosen, branches = recorder.reshape(recorder.value(condition, "bool"), ()), []
        for block, excuse in ((yes, recorder.map("not", chosen)), (no, chosen)):
            known = len(recorder.checks)
            branches.append(interpret.Program(block, self)(operands))
            recorder.checks[known:] = [
                recorder.map("or", c, excuse) for c in recorder.checks[known:]
            ]
        if len(self.draws) > draws or any(a.shape != b.shape for a, b in zip(*branches)):
            raise UnsupportedError("its branches draw random numbers, or differ in size")
        return [
            recorder.bind(
                torch.empty_like(a), recorder.map("where", chosen, *map(recorder.value, (a, b)))
            )
            for a, b in zip(*branches)
        ]

    def _draw(self, node: Node, args: Any, kwargs: Any, traced: Any) -> Any:
        recorder, operands = self.recorder, list[Any]()
        if not node.op.startswith(_DRAWS) or len(tensors_in([args, list(kwargs.values())])) > 1:
            raise UnsupportedError("its random numbers depend on a tensor's values")

        def place_of(value: Any) -> int | None:
            if not isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat):
                return None
            basic.refuse_padded(*(value.shape if torch.is_tensor(value) else [value]))
            operands.append(value)
            return len(operands) - 1

        call, drawn = names.templated(node.op, args, kwargs, place_of), tensors_in(traced)[-1]
        specs = tuple(
            self._layout(v, 0) if torch.is_tensor(v) else (recorder.resolve(v),) for v in operands
        )
        self.draws.append((Draw(call, specs), recorder.parameter(drawn.dtype, drawn.shape)))
        recorder.bind(drawn, self.draws[-1][1])
        if node.op == "aten.native_dropout.default":
            x, chance, train = args
            with recorder:
                scale = 1 if train is False else 0 if chance == 1 else 1 / (1 - chance)
                recorder.bind(traced[0], recorder.value(x * drawn * scale))
        return traced

    def _layout(self, tensor: torch.Tensor, offset: Any) -> Tensor:
        sizes, strides = (
            tuple(map(self.recorder.resolve, n)) for n in (tensor.shape, tensor.stride())
        )
        return Tensor(
            names.enum_name(tensor.dtype), sizes, strides, offset=self.recorder.resolve(offset)
        )

    def _result(self, value: Value) -> int:
        self.results.append(value)
        return len(self.inputs) + len(self.results) - 1

    def _output(self, arg: model.Arg, value: Any) -> Output:
        recorder = self.recorder
        if not torch.is_tensor(value):
            if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
                return Output(literal=names.to_literal(value) if isinstance(arg, Ref) else arg)
            if depends_on_data(value):
                return Output(self._result(recorder.value(value)), item=True)
            return Output(value=recorder.resolve(value))
        owner = self.owners[storage_number(value)]
        base = next((at for at, given in enumerate(self.inputs) if given is owner), None)
        if base is not None and owner is value:
            return Output(base)
        layout = self._layout(value, value.storage_offset() - owner.storage_offset())
        padded = [(dim, size) for dim, size in enumerate(value.shape) if depends_on_data(size)]
        trims = tuple((dim, self._result(recorder.value(size))) for dim, size in padded)
        return Output(self._stored(owner) if base is None else base, layout, trims)

    def _stored(self, owner: torch.Tensor) -> int:
        """The place of a result that holds this tensor as it lies in memory."""
        if id(owner) not in self._places:
            order = indexing.memory_order(owner)
            if order is None:
                raise UnsupportedError("this target cannot return a tensor with gaps")
            value = self.recorder.transpose(self.recorder.value(owner), order)
            self._places[id(owner)] = self._result(value)
        return self._places[id(owner)]
