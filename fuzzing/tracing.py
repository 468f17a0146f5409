"""A program as the ATen graph that the backend would send. Dynamo is skipped, for speed."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._functorch.aot_autograd import aot_function
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fuzzing.program import Program

_numbers = itertools.count()


class _Done(BaseException):
    """Leaves AOTAutograd with its graph."""


@dataclass
class Traced:
    """The graph takes the value of each symbol, and then the program's inputs."""

    program: Program
    module: fx.GraphModule
    # Whether what the trace assumed holds at the symbols' second values too.
    resizable: bool

    def arguments(self, sizes: Mapping[int, int] = {}, special: Sequence[str] = ()) -> list[Any]:
        symbols = [sizes.get(size, size) for size, _ in self.program.symbolic]
        return [*symbols, *self.program.arguments(sizes, special)]


def trace(program: Program, env: ShapeEnv) -> Traced:
    symbols, known = {size: _symbol(env, size) for size, _ in program.symbolic}, len(env.guards)
    mode = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
    with mode:
        args = [
            each.laid_out(symbols, lambda shape, dtype=each.dtype: torch.empty(shape, dtype=dtype))
            for each in program.inputs
        ]

    module = aten_graph(lambda *args: program(*args[len(symbols) :]), [*symbols.values(), *args])
    second = {symbols[size].node._expr: sympy.Integer(other) for size, other in program.symbolic}
    facts = [guard.expr for guard in env.guards[known:]]
    facts += [sympy.Eq(env.replace(symbol), value) for symbol, value in second.items()]
    return Traced(program, module, all(fact.xreplace(second) == sympy.true for fact in facts))


def aten_graph(function: Callable[..., Any], fakes: Sequence[Any]) -> fx.GraphModule:
    def stop(module: fx.GraphModule, _: Any) -> None:
        raise _Done(module)

    try:
        with torch.no_grad():
            aot_function(function, stop, keep_inference_input_mutations=True)(*fakes)
    except _Done as done:
        return done.args[0]
    raise RuntimeError("AOTAutograd made no graph")


def new_source() -> ConstantSource:
    """Symbols are named after their sources, and those of joined graphs must differ."""
    return ConstantSource(f"size{next(_numbers)}")


def _symbol(env: ShapeEnv, size: int) -> Any:
    source = new_source()
    symbol = env.create_symbol(size, source, DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=size, source=source)
