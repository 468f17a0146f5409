"""A graph as lines that a person can read. They show all that the encoding holds."""

from collections import Counter
from collections.abc import Iterator, Sequence

from stoker._graph import expr
from stoker._graph.model import (
    Arg,
    Block,
    Complex,
    Enum,
    Graph,
    Int,
    Op,
    Ref,
    Result,
    Scalar,
    Tensor,
)

_MAX_ARGUMENTS = 4


def symbol_names(count: int) -> list[str]:
    return [f"s{number}" for number in range(count)]


def lines(graph: Graph) -> list[str]:
    names = symbol_names(len(graph.symbols))
    ranges = [
        f"{n} {'of any sign' if low is None else f'>= {low}'}"
        for n, low in zip(names, graph.symbols)
    ]
    return [
        f"default dtype {graph.default_dtype}",
        *(f"switch {name} {value}" for name, value in sorted(graph.switches.items())),
        *(f"symbol {text}" for text in ranges),
        *(f"%{place}: {_result(spec, names)}" for place, spec in enumerate(graph.inputs)),
        *_block(graph.body, names),
        *(f"output {at}: {_result(spec, names)}" for at, spec in enumerate(graph.outputs) if spec),
    ]


def arguments(graph: Graph) -> str:
    """The tensors that it takes beside its weights, such as "int64[s0, 1] x2, bool[s0]"."""
    names = symbol_names(len(graph.symbols))
    tensors = (
        spec for spec in graph.inputs if isinstance(spec, Tensor) and spec.role == "argument"
    )
    counts = Counter(_result(spec, names).partition(" strides")[0] for spec in tensors)
    shown = [text + f" x{count}" * (count > 1) for text, count in counts.items()]
    more = len(shown) - _MAX_ARGUMENTS
    return ", ".join(shown[:_MAX_ARGUMENTS]) + f" and {more} more" * (more > 0)


def _block(block: Block, names: Sequence[str]) -> Iterator[str]:
    for place, node in enumerate(block.nodes, block.inputs):
        inner: list[Block] = []
        given = [_arg(arg, inner) for arg in node.args]
        given += [f"{name}={_arg(arg, inner)}" for name, arg in node.kwargs.items()]
        returns = "" if node.returns is None else f" -> {_result(node.returns, names)}"
        yield f"%{place} = {node.op}({', '.join(given)}){returns}"
        for number, each in enumerate(inner):
            yield f"  block{number}, of {each.inputs} inputs:"
            yield from (f"    {line}" for line in _block(each, names))
    yield f"return {_arg(block.outputs, [])}"


def _arg(arg: Arg, blocks: list[Block]) -> str:
    if isinstance(arg, tuple):
        return f"[{', '.join(_arg(item, blocks) for item in arg)}]"
    if isinstance(arg, Block):
        blocks.append(arg)
        return f"block{len(blocks) - 1}"
    if isinstance(arg, Enum | Op):
        return arg.name
    if isinstance(arg, Ref):
        return f"%{arg.i}"
    return repr(complex(arg.real, arg.imag) if isinstance(arg, Complex) else arg)


def _result(spec: Result, names: Sequence[str]) -> str:
    if isinstance(spec, tuple):
        return f"({', '.join(_result(item, names) for item in spec)})"
    if isinstance(spec, Int):
        return f"int {expr.spell(spec.value, names)}"
    if spec is None or isinstance(spec, Scalar):
        return "none" if spec is None else spec.kind

    def sizes(part: Sequence[expr.Expr | None]) -> str:
        return f"[{', '.join('?' if size is None else expr.spell(size, names) for size in part)}]"

    words = [f"{spec.dtype}{sizes(spec.sizes)} strides {sizes(spec.strides)}"]
    words += [] if spec.offset is None else [f"offset {expr.spell(spec.offset, names)}"]
    words += ["grows"] * spec.grows
    return " ".join(
        [*words, *(w for w in (spec.device, spec.role) if w not in ("cpu", "argument"))]
    )
