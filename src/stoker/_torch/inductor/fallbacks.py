"""Operators for which Inductor generates no loop, but a call."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
import torch._inductor.lowering
from torch._inductor import ir
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.virtualized import V
from torchgen.aoti.fallback_ops import inductor_fallback_ops

from stoker._torch.patches import Patch, patching
from stoker._torch.tensors import pytree


class Fallback:
    """One call, whose C++ is being written."""

    def __init__(self, kernel: Any, wrapper: Any) -> None:
        self._kernel, self._wrapper = kernel, wrapper
        self.op = kernel.op_overload
        self.args, self.kwargs = kernel.unflatten_args(kernel.inputs, kernel.constant_args)
        # From torch 2.16 on, a call with one tensor for its result is that buffer itself.
        self._is_own_result = isinstance(kernel.layout, ir.Layout)
        leaves = [kernel] if self._is_own_result else pytree.tree_leaves(list(kernel.outputs))
        # The buffer that takes each tensor among the leaves of the result, by its place.
        self.buffers: dict[int, str] = {
            place: leaf.get_name()
            for place, leaf in enumerate(leaves)
            if leaf is kernel or isinstance(leaf, ir.MultiOutput)
        }

    @contextlib.contextmanager
    def results(self) -> Iterator[list[str]]:
        """Around the call's line. Gives the addresses that the results' handles are written to."""
        for buffer in self.buffers.values():
            self.write(f"AtenTensorHandle {buffer}_handle;")
        yield [f"&{buffer}_handle" for buffer in self.buffers.values()]
        for buffer in self.buffers.values():
            self.write(f"RAIIAtenTensorHandle {buffer}({buffer}_handle);")
        self._kernel.codegen_unbacked_symbol_defs(self._wrapper)
        if self._is_own_result:
            self._kernel.codegen_size_asserts(self._wrapper)

    def write(self, line: str) -> None:
        self._wrapper.writeline(line)

    def has_c_entry(self) -> bool:
        """Whether torch has a C function for it that can take these arguments. Such a function
        takes every scalar as a double."""
        if str(self.op) not in inductor_fallback_ops:
            return False
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, ir.IRNode) and is_tensor(leaf)]
        exact = any(not tensor.get_dtype().is_floating_point for tensor in tensors)
        schema = self.op._schema.arguments
        given = dict(zip((each.name for each in schema), self.args)) | self.kwargs
        return not any(
            isinstance(value, complex | bool) or (exact and isinstance(value, int))
            for each in schema
            if "number" in str(each.real_type)
            for value in [given.get(each.name, each.default_value)]
        )


def written_by(write: Callable[[Fallback], None]) -> Patch:
    """`write` takes the calls that have no C entry, in place of torch's proxy executor."""

    def wrap(stock: Any) -> Any:
        def codegen(kernel: Any, wrapper: Any) -> None:
            call = Fallback(kernel, wrapper)
            stock(kernel, wrapper) if call.has_c_entry() else write(call)

        return codegen

    return Patch(ir.FallbackKernel, ("codegen",), wrap)


@patching(ir.ExternKernel, "codegen_size_asserts")
def conforming(_: Any) -> Any:
    """Inductor trusts an eager kernel to give the strides that were traced. Make it so."""

    def conform(buffer: Any, wrapper: Any) -> None:
        if 0 not in buffer.get_size():
            sizes, strides = (
                ", ".join(f"static_cast<int64_t>({wrapper.codegen_sizevar(n)})" for n in numbers)
                for numbers in (buffer.get_size(), buffer.get_stride())
            )
            wrapper.writeline(f"stoker::conform({buffer.get_name()}, {{{sizes}}}, {{{strides}}});")

    return conform


def is_variable(argument: Any) -> bool:
    """Whether its value is known only at run time."""
    return isinstance(argument, ir.IRNode | sympy.Basic | torch.SymInt)


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, ir.IRNode) and argument.has_tensor_output()


def is_input(tensor: Any) -> bool:
    """Whether it is an input as the caller gave it, and no view or copy of one."""
    return handle(tensor) in V.graph.graph_inputs


def handle(tensor: Any) -> str:
    return str(tensor.codegen_reference())


def number(argument: Any) -> tuple[str, str]:
    """Whether it is an "integer", a "real" or a "truth", and its C++."""
    value = argument.expr if isinstance(argument, ir.ShapeAsConstantBuffer) else argument
    expr = value.node.expr if hasattr(value, "node") else sympy.sympify(value)
    if expr.is_integer:
        return "integer", cexpr(V.graph.sizevars.simplify(expr))
    return "real" if isinstance(expr, sympy.Expr) else "truth", cexpr(expr)
