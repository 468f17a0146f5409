"""The one canonical encoding of a graph: MessagePack, which keeps a float's type and bits."""

import math
from typing import TypeVar

import msgspec

from stoker._errors import FormatError, TooLargeError
from stoker._graph import expr, ops
from stoker._graph.model import (
    Arg,
    Block,
    Enum,
    Graph,
    Int,
    Node,
    Op,
    Ref,
    Result,
    Tensor,
    symbol_sources,
)

VERSION = 1
MAX_BYTES = 32 << 20
MAX_NODES = 200_000
MAX_SYMBOLS = 1024
# Of arguments and outputs, and again of the terms of sizes. Only a new request is held to it.
MAX_ITEMS = 1_000_000
MAX_DEPTH = 16
MAX_DIMS = 64

T = TypeVar("T")
_encoder = msgspec.msgpack.Encoder(order="deterministic")


def pack(value: object) -> bytes:
    return _encoder.encode(value)


def unpack(data: bytes, kind: type[T], what: str) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except RecursionError:
        raise FormatError(f"the {what} is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FormatError(f"the {what} is malformed: {str(error)[:200]}") from None


class _Versioned(msgspec.Struct):
    version: int


def decode(data: bytes, most_items: float = math.inf) -> Graph:
    """Parse and check a graph. Raises FormatError, and nothing else, for any other bytes."""
    if len(data) > MAX_BYTES:
        raise TooLargeError(f"the graph is larger than {MAX_BYTES} bytes")
    if (version := unpack(data, _Versioned, "graph").version) != VERSION:
        raise FormatError(f"the graph has format version {version}; this stoker reads {VERSION}")
    graph = unpack(data, Graph, "graph")
    validate(graph, most_items)
    if pack(graph) != data:
        raise FormatError("the graph is not in canonical form")
    return graph


def validate(graph: Graph, most_items: float = math.inf) -> None:
    if len(graph.symbols) > MAX_SYMBOLS:
        raise TooLargeError(f"the graph has more than {MAX_SYMBOLS} symbols")
    if graph.default_dtype not in ops.FLOAT_DTYPES:
        raise FormatError(f"{graph.default_dtype[:80]!r} cannot be the default dtype")
    for name, value in graph.switches.items():
        if value not in ops.SWITCHES.get(name, ()):
            raise FormatError(f"the switch {name[:80]!r} cannot be {value[:80]!r}")
    if (graph.body.inputs, len(graph.body.outputs)) != (len(graph.inputs), len(graph.outputs)):
        raise FormatError("the graph's body does not match its inputs and outputs")
    checker = _Checker(len(graph.symbols), most_items)
    checker.block(graph.body, 0)
    checker.result((*graph.inputs, *graph.outputs), 0)
    for spec in graph.inputs:
        if isinstance(spec, Tensor) and None in (*spec.sizes, *spec.strides):
            raise FormatError("an input has an unknown size or stride")
    if len(symbol_sources(graph)) != len(graph.symbols):
        raise FormatError("a symbol cannot be read from any input")


class _Checker:
    def __init__(self, symbols: int, most: float) -> None:
        self.symbols, self.most = symbols, most
        self.values = self.arguments = self.terms = 0

    def count_terms(self, count: int) -> None:
        self.terms += count
        if self.terms > self.most:
            raise TooLargeError(f"the graph's sizes have more than {self.most} terms")

    def block(self, block: Block, depth: int) -> None:
        if block.inputs < 0:
            raise FormatError("a block has a negative number of inputs")
        self.values += block.inputs + len(block.nodes)
        if self.values > MAX_NODES:
            raise TooLargeError(f"the graph has more than {MAX_NODES} nodes")
        for defined, node in enumerate(block.nodes, block.inputs):
            self.node(node, defined, depth)
        self.arg(block.outputs, block.inputs + len(block.nodes), "output", depth)

    def node(self, node: Node, defined: int, depth: int) -> None:
        check_op(node.op)
        self.arg((*node.args, *node.kwargs.values()), defined, node.op, depth)
        for keyword in node.kwargs:
            if not ops.KEYWORD.fullmatch(keyword):
                raise FormatError(f"{keyword[:80]!r} is not a keyword")
        self.result(node.returns, depth)

    def arg(self, arg: Arg, defined: int, op: str, depth: int) -> None:
        if isinstance(arg, Ref):
            if not 0 <= arg.i < defined:
                raise FormatError(f"{op} uses value {arg.i} before it is defined")
        elif isinstance(arg, tuple):
            _check_depth(depth)
            self.arguments += len(arg)
            if self.arguments > self.most:
                raise TooLargeError(f"the graph has more than {self.most} arguments and outputs")
            for item in arg:
                self.arg(item, defined, op, depth + 1)
        elif isinstance(arg, Enum):
            if arg.name not in ops.ENUMS:
                raise FormatError(f"{arg.name[:80]!r} is not an allowed dtype, layout or device")
        elif isinstance(arg, str):
            if not ops.is_opaque(op) and not ops.MODE_TEXT.fullmatch(arg):
                raise FormatError(f"{op} may not take the text {arg[:80]!r}")
        elif isinstance(arg, Op):
            if op not in ops.WRAPPERS:
                raise FormatError(f"{op} may not take an operator")
            check_op(arg.name)
        elif isinstance(arg, Block):
            if op not in ops.CONTROL_FLOW:
                raise FormatError(f"{op} may not take a subgraph")
            self.block(arg, depth + 1)

    def result(self, spec: Result, depth: int) -> None:
        if isinstance(spec, tuple):
            _check_depth(depth)
            self.count_terms(len(spec))
            for item in spec:
                self.result(item, depth + 1)
        elif isinstance(spec, Int):
            expr.validate(spec.value, self.symbols, self.count_terms)
        elif isinstance(spec, Tensor):
            if spec.dtype not in ops.DTYPES or spec.device not in ops.DEVICES:
                raise FormatError(
                    f"a tensor of {spec.dtype[:80]!r} on {spec.device[:80]!r} is not allowed"
                )
            if not len(spec.sizes) == len(spec.strides) <= MAX_DIMS:
                raise FormatError(f"a tensor needs one stride a size, and at most {MAX_DIMS}")
            self.count_terms(2 * len(spec.sizes))
            for size in (*spec.sizes, *spec.strides, spec.offset):
                if size is not None and type(size) is not int:
                    expr.validate(size, self.symbols, self.count_terms)


def check_op(name: str) -> None:
    if not ops.is_allowed(name):
        raise FormatError(f"the operator {name[:200]!r} is not on the allow-list")


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise FormatError(f"the graph is nested more than {MAX_DEPTH} deep")
