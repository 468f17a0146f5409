"""An FX graph from AOTAutograd as a Graph."""

import operator
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal

import msgspec
import torch
from torch import fx

from stoker import _places
from stoker._errors import FormatError, UnsupportedError
from stoker._fx import names
from stoker._fx.interpret import flatten
from stoker._fx.sizes import from_sympy
from stoker._graph import codec, ops
from stoker._graph.expr import Expr, Sym
from stoker._graph.model import (
    Arg,
    Block,
    Graph,
    Input,
    Int,
    Lower,
    Node,
    Ref,
    Result,
    Scalar,
    Tensor,
    device_of,
)
from stoker._torch import operators, switches, symbols

# Their messages hold the user's names and text. A failed check runs the graph uncompiled, which
# raises the real message.
_MESSAGE_AT = {"aten._assert_scalar.default": 1, "aten._assert_async.msg": 1}
_ASYNCHRONOUS = ("_c10d_functional.", "c10d_functional.", "c10d.", "_dtensor.")


def encode(
    module: fx.GraphModule, weights: Collection[int] = ()
) -> tuple[Graph, list[torch.Tensor]]:
    """The graph, and the constants that a call appends to its arguments."""
    encoder = Encoder(module)
    return encoder.graph(weights), encoder.constants


def addresses_storage(module: fx.GraphModule) -> bool:
    """Whether the graph's results depend on where in their storage its inputs start."""
    return any(
        "as_strided" in str(node.target) or "storage_offset" in str(node.target)
        for part in module.modules()
        if isinstance(part, fx.GraphModule)
        for node in part.graph.nodes
        if node.op == "call_function"
    )


class Encoder:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.offsets = addresses_storage(module)
        self.numbers: dict[Any, int] = {}
        self.lowers: list[Lower] = []
        self.constants: list[torch.Tensor] = []

    def graph(self, weights: Collection[int]) -> Graph:
        placeholders = self.module.graph.find_nodes(op="placeholder")
        examples = [None if _is_token(node) else node.meta.get("val") for node in placeholders]
        self.number_symbols(examples)
        inputs = [
            self.input(example, "weight" if place in weights else "argument")
            for place, example in enumerate(examples)
        ]
        for node in self.module.graph.find_nodes(op="get_attr"):
            value = operator.attrgetter(node.target)(self.module)
            if isinstance(value, torch.Tensor):
                placeholders.append(node)
                self.constants.append(value)
                inputs.append(self.input(value, "constant"))
        body = self.block(self.module, placeholders)
        results = [
            out.meta.get("val") if isinstance(out, fx.Node) else None
            for out in _outputs(self.module)
        ]
        outputs = [self.layout(out) if isinstance(out, torch.Tensor) else None for out in results]
        _check_one_gpu(self.module, placeholders, self.constants)
        graph = Graph(
            codec.VERSION,
            names.enum_name(torch.get_default_dtype()),
            tuple(self.lowers),
            tuple(inputs),
            body,
            tuple(outputs),
        )
        graph = msgspec.structs.replace(graph, switches=switches.read(device_of(graph)))
        try:
            codec.validate(graph)
        except FormatError as error:
            raise UnsupportedError(str(error)) from None
        return graph

    def number_symbols(self, examples: Sequence[Any]) -> None:
        sizes = [
            size
            for example in examples
            for size in self.sizes_of(example)
            if isinstance(size, torch.SymInt) and symbols.expression(size).free_symbols
        ]
        # An expression whose symbols no input gives alone, such as s0 // 2, becomes a symbol.
        for size in sorted(sizes, key=lambda size: not symbols.expression(size).is_Symbol):
            expr = symbols.expression(size)
            if expr not in self.numbers and not expr.free_symbols <= self.numbers.keys():
                self.numbers[expr] = len(self.numbers)
                # Exact bounds come from guards on the example sizes, and would split the key.
                lower = symbols.least(size)
                self.lowers.append(2 if lower >= 2 else 0 if lower >= 0 else None)

    def sizes_of(self, example: Any) -> Sequence[Any]:
        if not isinstance(example, torch.Tensor):
            return [example]
        _check_dense(example)
        offset = [example.storage_offset()] if self.offsets else []
        return [*example.shape, *example.stride(), *offset]

    def size(self, size: int | torch.SymInt) -> Expr | None:
        if isinstance(size, int):
            return size
        expr = symbols.expression(size)
        if expr in self.numbers:
            return Sym(self.numbers[expr])
        return from_sympy(expr, self.numbers) if expr.free_symbols <= self.numbers.keys() else None

    def layout(
        self,
        tensor: torch.Tensor,
        role: Literal["argument", "weight", "constant"] = "argument",
        offset: Expr | None = None,
    ) -> Tensor:
        _check_dense(tensor)
        return Tensor(
            names.enum_name(tensor.dtype),
            tuple(map(self.size, tensor.shape)),
            tuple(map(self.size, tensor.stride())),
            names.enum_name(tensor.device),
            role,
            offset,
        )

    def input(self, example: Any, role: Literal["argument", "weight", "constant"]) -> Input:
        if isinstance(example, torch.Tensor):
            offset = self.size(example.storage_offset()) if self.offsets else None
            return self.layout(example, role, offset)
        if isinstance(example, bool | torch.SymBool):
            return Scalar("bool")
        if isinstance(example, float | torch.SymFloat):
            return Scalar("float")
        if isinstance(example, int | torch.SymInt) and (value := self.size(example)) is not None:
            return Int(value)
        if example is None:
            return Scalar("none")
        raise UnsupportedError(f"an input of type {type(example).__name__} is not supported")

    def result(self, value: Any) -> Result:
        if isinstance(value, list | tuple):
            return tuple(map(self.result, value))
        if isinstance(value, torch.Tensor):
            return self.layout(value)
        if isinstance(value, torch.SymInt | int) and not isinstance(value, bool):
            size = self.size(value)
            return Scalar("int") if size is None else Int(size)
        return None if value is None else self.input(value, "argument")

    def block(self, module: fx.GraphModule, inputs: list[fx.Node]) -> Block:
        places = {node: place for place, node in enumerate(inputs)}

        def arg(value: Any) -> Arg:
            if isinstance(value, list | tuple):
                return tuple(map(arg, value))
            if not isinstance(value, fx.Node):
                return names.to_literal(value)
            if value in places:
                return Ref(places[value])
            held = operator.attrgetter(str(value.target))(module)
            if not isinstance(held, fx.GraphModule):
                raise UnsupportedError(f"a {type(held).__name__} held by a graph is not supported")
            return self.block(held, held.graph.find_nodes(op="placeholder"))

        nodes: list[Node] = []
        for node in module.graph.nodes:
            if node.op in ("placeholder", "get_attr", "output"):
                continue
            op = _checked_name(node)
            args = list(node.args)
            if op in _MESSAGE_AT:
                args[_MESSAGE_AT[op] :] = ["check failed"]
            nodes.append(
                Node(
                    op,
                    tuple(map(arg, args)),
                    {name: arg(value) for name, value in node.kwargs.items()},
                    self.result(_example(node)) if ops.is_opaque(op) else None,
                )
            )
            places[node] = len(inputs) + len(nodes) - 1
        return Block(len(inputs), tuple(nodes), tuple(map(arg, _outputs(module))))


def _example(node: fx.Node) -> Any:
    """What the node gave in the trace. The partitioner leaves that off the wrappers it adds."""
    if "val" in node.meta:
        return node.meta["val"]
    items: dict[Any, Any] = {
        user.args[1]: _example(user) for user in node.users if user.target is operator.getitem
    }
    return [items.get(place) for place in range(max(items) + 1)] if items else None


def _is_token(node: fx.Node) -> bool:
    """An input that only orders side effects. It is traced as a tensor, and given as None."""
    return "Token" in type(node.meta.get("desc")).__name__


def _outputs(module: fx.GraphModule) -> Sequence[Any]:
    result = module.graph.output_node().args[0]
    return result if isinstance(result, list | tuple) else [result]


def _checked_name(node: fx.Node) -> str:
    op = names.op_name(node.target)
    writes = ops.is_opaque(op) and operators.writes(node.target)
    if writes or op.startswith(_ASYNCHRONOUS) or not ops.is_allowed(op):
        frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
        where = _places.users((file, int(line)) for file, line in reversed(frames))
        raise UnsupportedError(f"the operator {op}{_places.at(where)} is not supported")
    return op


def _check_one_gpu(
    module: fx.GraphModule, inputs: Sequence[fx.Node], constants: Sequence[torch.Tensor]
) -> None:
    """A graph names no GPU by its index, and runs on the one that its inputs are on."""

    def gpus(nodes: Iterable[fx.Node]) -> set[torch.device]:
        values = flatten([*constants, *(node.meta.get("val") for node in nodes)])
        return {value.device for value in values if torch.is_tensor(value) and value.is_cuda}

    parts = (part for part in module.modules() if isinstance(part, fx.GraphModule))
    used = gpus(node for part in parts for node in part.graph.nodes)
    if len(used) > 1:
        raise UnsupportedError("the graph spans several GPUs")
    if used and not gpus(inputs):
        raise UnsupportedError("the graph uses a GPU, but has no input on it")


def _check_dense(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UnsupportedError("sparse and nested tensors are not supported")
