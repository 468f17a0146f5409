"""The C++ for calls that leave generated code: to stoker's kernels, and to the client."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
import torch._inductor.lowering
from torch._inductor import ir
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.virtualized import V
from torchgen.aoti.fallback_ops import inductor_fallback_ops

from stoker._errors import UnsupportedError
from stoker._fx import interpret, names
from stoker._graph import ops
from stoker._targets.inductor import kernels, sites
from stoker._targets.inductor.manifest import Site

_stock_fallback = ir.FallbackKernel.codegen


def write_call(kernel: Any, wrapper: Any) -> None:
    """An operator with no C entry point goes to the client, in place of torch's proxy."""
    op = kernel.op_overload
    args, kwargs = kernel.unflatten_args(kernel.inputs, kernel.constant_args)
    leaves = interpret.flatten([args, list(kwargs.values())])
    if str(op) in inductor_fallback_ops and not any(isinstance(leaf, complex) for leaf in leaves):
        _stock_fallback(kernel, wrapper)
        return
    outputs = interpret.flatten(list(kernel.outputs))
    if op.namespace == kernels.NAMESPACE:
        arguments = ", ".join(map(_argument, leaves))
        with _results(wrapper, [output.get_name() for output in outputs]) as results:
            wrapper.writeline(f"stoker::{op._opname}({arguments}, {results});")
        return
    picks = tuple(i for i, out in enumerate(outputs) if isinstance(out, ir.MultiOutput))
    if op is sites.CALL:
        number, values = args[0], [_value(value) for value in (*args[1], *args[2])]
    else:
        number, values = len(sites.table), []

        def place_of(value: Any) -> int | None:
            if not isinstance(value, ir.IRNode | sympy.Basic | torch.SymInt):
                return None
            values.append(_value(value))
            return len(values) - 1

        name = names.op_name(op)
        if not ops.is_allowed(name):
            raise UnsupportedError(f"Inductor needs {name}, which clients do not have")
        node = names.templated(name, args, kwargs, place_of)
        sites.table.append((Site(node, picks, token=False), list))
    buffers = [outputs[pick].get_name() for pick in picks]
    own = not any(result.alias_info for result in op._schema.returns)
    with _results(wrapper, buffers) as results:
        wrapper.writeline(
            f"stoker::call_site({number}, {int(own)}, {{{', '.join(values)}}}, {{{results}}});"
        )
    kernel.codegen_unbacked_symbol_defs(wrapper)


@contextlib.contextmanager
def _results(wrapper: Any, buffers: Sequence[str]) -> Iterator[str]:
    for buffer in buffers:
        wrapper.writeline(f"AtenTensorHandle {buffer}_handle;")
    yield ", ".join(f"&{buffer}_handle" for buffer in buffers)
    for buffer in buffers:
        wrapper.writeline(f"RAIIAtenTensorHandle {buffer}({buffer}_handle);")


def _argument(value: Any) -> str:
    if isinstance(value, ir.IRNode):
        return str(value.codegen_reference())
    if isinstance(value, float):
        return f"std::bit_cast<double>({int.from_bytes(struct.pack('>d', value))}ull)"
    return "nullptr" if value is None else str(int(value))


def _value(value: Any) -> str:
    if isinstance(value, ir.ShapeAsConstantBuffer):
        value = value.expr
    if isinstance(value, ir.IRNode):
        return f"stoker::tensor({value.codegen_reference()})"
    expr = value.node.expr if hasattr(value, "node") else sympy.sympify(value)
    kind = "integer" if expr.is_integer else "real" if isinstance(expr, sympy.Expr) else "truth"
    return (
        f"stoker::{kind}({cexpr(V.graph.sizevars.simplify(expr) if kind == 'integer' else expr)})"
    )
