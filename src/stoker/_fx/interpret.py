"""Running a Graph one operator at a time. No text of the graph becomes code."""

import contextlib
import contextvars
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from stoker._fx import names
from stoker._graph import ops
from stoker._graph.model import Arg, Block, Node, Op, Ref, arguments, leaves
from stoker._torch import modes

Values = Sequence[Any]
# Takes a custom operator's name, a function that makes the call, and the call's arguments.
Interceptor = Callable[[str, Callable[[], Any], Any], Any]
_interceptor = contextvars.ContextVar[Interceptor | None]("interceptor", default=None)


@contextlib.contextmanager
def intercepting(interceptor: Interceptor | None) -> Iterator[None]:
    """Route this thread's calls of custom operators, from graphs and from native code."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


@contextlib.contextmanager
def as_traced() -> Iterator[None]:
    """The modes that a graph runs in. It has its casts and its backward pass in it already."""
    with torch.no_grad(), modes.without_autocast():
        yield


def _call_custom(op: str, /, *args: Any, **kwargs: Any) -> Any:
    # A custom operator can be defined anew, and the old object then points at freed memory.
    call = functools.partial(names.resolve(op), *args, **kwargs)
    interceptor = _interceptor.get()
    return call() if interceptor is None else interceptor(op, call, (args, sorted(kwargs.items())))


class Lowering:
    """What stands for a graph's operators and subgraphs. A compiler overrides this."""

    def function(self, node: Node) -> Callable[..., Any]:
        function = names.resolve(node.op)
        return functools.partial(_call_custom, node.op) if ops.is_opaque(node.op) else function

    def literal(self, arg: Arg) -> Any:
        return names.from_literal(arg)

    def subgraph(self, block: Block) -> Callable[..., Any]:
        program = Program(block, self)
        return lambda *inputs: tuple(program(inputs))


AS_IS = Lowering()


def reader(arg: Arg, lowering: Lowering = AS_IS) -> Callable[[Values], Any]:
    """A function from a block's values to one argument."""
    if isinstance(arg, Ref):
        return operator.itemgetter(arg.i)
    if isinstance(arg, Op):
        return lambda _: lowering.literal(arg)
    constant: Any
    if isinstance(arg, tuple):
        items = [reader(item, lowering) for item in arg]
        if any(isinstance(leaf, Ref) for leaf in leaves(arg)):
            return lambda values: [item(values) for item in items]
        constant = [item(()) for item in items]
    else:
        constant = lowering.subgraph(arg) if isinstance(arg, Block) else lowering.literal(arg)
    return lambda _: constant


def step(node: Node, lowering: Lowering = AS_IS) -> Callable[[Values], Any]:
    """A function from a block's values to the node's result."""
    function = lowering.function(node)
    args = [reader(arg, lowering) for arg in node.args]
    kwargs = {name: reader(arg, lowering) for name, arg in node.kwargs.items()}
    if node.op in ops.CONTROL_FLOW:
        return lambda values: function(*[_tupled(arg(values)) for arg in args])
    if not kwargs:
        return lambda values: function(*[arg(values) for arg in args])
    return lambda values: function(
        *[arg(values) for arg in args], **{name: arg(values) for name, arg in kwargs.items()}
    )


def _tupled(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


class Program:
    """A block, ready to run. Each value is freed after its last use."""

    def __init__(self, block: Block, lowering: Lowering = AS_IS) -> None:
        self._outputs = reader(block.outputs)
        live = {arg.i for arg in leaves(block.outputs) if isinstance(arg, Ref)}
        self._steps = []
        for node in reversed(block.nodes):
            last_uses = {arg.i for arg in arguments(node) if isinstance(arg, Ref)} - live
            live |= last_uses
            self._steps.append((step(node, lowering), tuple(last_uses)))
        self._steps.reverse()

    def __call__(self, inputs: Values) -> list[Any]:
        values = list(inputs)
        for run, last_uses in self._steps:
            values.append(run(values))
            for place in last_uses:
                values[place] = None
        return list(self._outputs(values))


class Uncompiled:
    """A graph's body as what runs until native code comes. It is made ready when first needed."""

    def __init__(self, block: Block, lowering: Lowering = AS_IS) -> None:
        self._block, self._lowering = block, lowering

    @functools.cached_property
    def program(self) -> Program:
        return Program(self._block, self._lowering)

    def __call__(self, inputs: Values) -> list[Any]:
        with as_traced():
            return self.program(inputs)


def flatten(value: Any) -> list[Any]:
    """The leaves of an operator's result."""
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flatten(item)]
    return [value]
