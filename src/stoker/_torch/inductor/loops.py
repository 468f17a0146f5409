"""Corrections to how Inductor indexes, splits and vectorises the loops that it generates."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx
from torch._inductor import config, decomposition, graph, index_propagation, ir, loop_body, lowering
from torch._inductor.codegen import cpp, cpp_utils
from torch._inductor.index_propagation import SymPyOps
from torch._inductor.lowering import to_dtype
from torch._inductor.virtualized import V, ops
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.symbol import SymT, free_symbol_is_type
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges

from stoker._errors import UnsupportedError
from stoker._torch import versions
from stoker._torch.patches import Patch, patching, replaced

Method = Callable[..., Any]
_VECTORISING = (cpp.TilingSelect, "_select_tiling_indices")
# An index with a larger factor may overflow, and sympy would simplify it as though it could not.
_LARGEST_FACTOR = 2**31


@patching(cpp_utils.CppPrinter, "_print_ModularIndexing", "_print_Mod")
def floored_modulus(print_stock: Method) -> Method:
    """Simplification takes an index's modulus to be Python's, and C's is negative below zero."""

    def print_modulus(printer: Any, expr: Any) -> Any:
        base, *divisor, modulus = expr.args
        if base.is_nonnegative:
            return print_stock(printer, expr)
        terms = (FloorDiv(base, *divisor) if divisor else base, modulus)
        return "c10::div_mod<int64_t>({}, {})".format(*map(printer.doprint, terms))

    return print_modulus


@patching(cpp_utils.CppPrinter, "_print_PowByNatural", "_print_Pow")
def whole_powers(print_stock: Method) -> Method:
    """A power of two is shifted in 32 bits, and another base has no spelling."""

    def print_power(printer: Any, expr: Any) -> Any:
        if expr.is_Pow and (expr.exp.is_number or not expr.is_integer):
            return print_stock(printer, expr)
        base, exponent = map(printer.doprint, expr.args)
        if expr.args[0] == 2:
            return f"(({exponent}) < 63 ? int64_t(1) << ({exponent}) : INT64_MAX)"
        return f"int64_t(std::llround(std::pow((long double)({base}), {exponent})))"

    return print_power


@patching(cpp_utils.CppPrinter, "_print_RoundDecimal")
def rounding_once(_: Method) -> Method:
    """Scaling by a power of ten must not round, or a number just above a half becomes a half."""

    def print_rounded(printer: Any, expr: Any) -> str:
        number, digits = printer.doprint(expr.args[0]), int(expr.args[1])
        there, back = "*/" if digits >= 0 else "/*"
        unit = f"1e{abs(digits)}L"
        return f"double(std::nearbyint(({number}) {there} {unit}) {back} {unit})"

    return print_rounded


@patching(cpp.CppScheduling, "try_loop_split")
def splitting_evenly(split: Method) -> Method:
    """A loop that is split by a divisor of its index loses what is left over."""

    def try_split(scheduling: Any, nodes: list[Any]) -> Any:
        return split(scheduling, nodes) if all(map(_divides_evenly, nodes)) else nodes

    return try_split


def _divides_evenly(node: Any) -> bool:
    if not any(expr.has(FloorDiv) for expr in node._body.indexing_exprs.values()):
        return True
    body = node.node.get_default_sizes_body()[1]
    return all(
        V.graph.sizevars.statically_known_multiple_of(body.var_ranges[index], divisor)
        for expr in body.indexing_exprs.values()
        for index, divisor in (division.args for division in expr.find(FloorDiv))
        if index in body.var_ranges
    )


@patching(*_VECTORISING)
def reducing_in_one_dimension(select: Method) -> Method:
    """A reduction over square tiles mishandles the rows and columns that fill no tile."""

    def select_indices(selector: Any, functions: Any, sizes: Any, factor: int) -> Any:
        indices = select(selector, functions, sizes, factor)
        return indices[-1:] if any(reduced for _, reduced in sizes) else indices

    return select_indices


@patching(cpp.CppTile2DKernel, "need_vec_transpose", when=not versions.since(13))
def transposing_no_indexed_tiles(needs: Method) -> Method:
    """A tile is transposed before its loop, where an index from a tensor is not yet known."""
    return lambda kernel, at: not free_symbol_is_type(at, SymT.TMP) and needs(kernel, at)


def _unvectorised_if(is_at_fault: Callable[[fx.Node], bool]) -> Patch:
    """Keeps a loop scalar if any step of its body is at fault."""

    def wrap(select: Method) -> Method:
        def select_indices(selector: Any, functions: Any, *rest: Any) -> Any:
            bodies = cpp._get_loop_body(functions)
            blocks = [b for body in bodies for b in (body.root_block, *body.subblocks.values())]
            if any(is_at_fault(step) for block in blocks for step in block.graph.nodes):
                return []
            return select(selector, functions, *rest)

        return select_indices

    return patching(*_VECTORISING)(wrap)


@_unvectorised_if
def reducing_bytes_one_by_one(step: fx.Node) -> bool:
    # A reduction's arguments are the handler, the result's dtype, the operand's, and its kind.
    if step.target != "reduction":
        return False
    is_of_bools = step.args[2] == torch.bool and step.args[3] != "any"
    return is_of_bools or step.args[2] in (torch.int8, torch.uint8)


@_unvectorised_if
def accumulating_one_by_one(step: fx.Node) -> bool:
    return step.target == "store" and "atomic_add" in (*step.args, *step.kwargs.values())


@patching(cpp.CppKernel, "load")
def loading_a_bool_as_a_byte(load: Method) -> Method:
    """C++ takes a bool's byte to be 0 or 1, and negates it by flipping the last bit."""

    def load_byte(kernel: Any, name: str, index: Any) -> Any:
        if V.graph.get_dtype(name) != torch.bool:
            return load(kernel, name, index)
        truths = f"(bool)((const uint8_t*){kernel.args.input(name)})"
        with replaced(kernel.args, "input", lambda _: truths):
            return load(kernel, name, index)

    return load_byte


@patching(cpp.CppVecKernel, "_get_vec_load_line")
def loading_bools_as_bytes(spell: Method) -> Method:
    def load_line(kernel: Any, start: str, index: Any, dtype: Any, *rest: Any, **more: Any) -> Any:
        start = f"(const uint8_t*)({start})" if dtype == torch.bool else start
        return spell(kernel, start, index, dtype, *rest, **more)

    return load_line


@patching(lowering, "to_dtype_bitcast")
def viewing_bools_in_memory(cast: Method) -> Method:
    """A bool in a register has lost its byte, and a byte in a register is no valid bool."""

    def to_dtype_bitcast(x: Any, dtype: torch.dtype, **options: Any) -> Any:
        if (x.get_dtype() == torch.bool) == (dtype == torch.bool):
            return cast(x, dtype, **options)
        if dtype != torch.bool and _may_lose_bytes(V.graph.current_node.args[0]):
            raise UnsupportedError("it views the bytes of bools that are made from a given mask")
        return lowering.fallback_handler(torch.ops.aten.view.dtype, False)(x, dtype)

    return to_dtype_bitcast


def _may_lose_bytes(bools: Any) -> bool:
    """Some of eager's kernels pass on a true byte other than 1, and generated code never does."""

    def sources(node: fx.Node) -> list[fx.Node]:
        given = node.all_input_nodes
        return [n for n in given if getattr(n.meta.get("val"), "dtype", None) == torch.bool]

    while getattr(bools.target, "is_view", False) and sources(bools):
        [bools] = sources(bools)
    earlier = sources(bools)
    for node in earlier:
        earlier += [each for each in sources(node) if each not in earlier]
    return any(n.op == "placeholder" or n.target is torch.ops.aten.view.dtype for n in earlier)


@patching(cpp.CppVecOverrides, "eq", "lt", "le", "gt", "ge")
def comparing_masks_as_numbers(compare: Method) -> Any:
    """Vectors of bools have no order, and those made from different types do not compare."""

    @functools.wraps(compare)
    def spell(*operands: Any) -> Any:
        if all(x.dtype == torch.bool for x in operands):
            operands = tuple(ops.to_dtype(x, torch.float32).value for x in operands)
        return compare(*operands)

    return staticmethod(spell)


@patching(cpp.CppVecOverrides, "masked")
def with_one_mask_type(masked: Method) -> Any:
    """A vector of bools has the type that it was compared in, and padding is always of floats."""

    def spell(mask: Any, body: Method, other: Any) -> Any:
        def of_floats() -> Any:
            result, kernel = body(), V.kernel
            if result.dtype != torch.bool or not result.is_vec:
                return result
            code = kernel._get_mask_cast(result, torch.float32)
            cast = kernel.cse.generate(kernel.compute, code)
            # It may be an earlier variable with the same code, which was given no dtype.
            cast.dtype = torch.bool
            cast.update_on_args("to_dtype", (result,), {})
            return cast

        return masked(mask, of_floats, other)

    return staticmethod(spell)


@patching(SymPyValueRangeAnalysis, "eq", "minimum", "maximum")
def unknown_for_bools(bound: Method) -> Any:
    """The analysis of ranges would ask sympy whether one truth value is above another."""

    def of_two(a: Any, b: Any) -> Any:
        are_bools = any(ValueRanges.wrap(each).is_bool for each in (a, b))
        return ValueRanges.unknown_bool() if are_bools else bound(a, b)

    return staticmethod(of_two)


@patching(symbolic_shapes, "_maybe_evaluate_static_worker")
def with_unknown_ranges(evaluate: Method) -> Method:
    """Simplifying `max(0, i)` asks about a loop's variable without saying what range it has."""

    def evaluate_static(expr: Any, symbols: Any, *rest: Any) -> Any:
        return None if any(each.vr is None for each in symbols) else evaluate(expr, symbols, *rest)

    return evaluate_static


@patching(loop_body.LoopBody, "get_read_expr")
def none_if_unread(index_of_read: Method) -> Method:
    """A buffer's users include the loops that only have to run after it, and never read it."""

    def get_read_expr(body: Any, name: str) -> Any:
        try:
            return index_of_read(body, name)
        except KeyError:
            return None

    return get_read_expr


@patching(cpp.CppOverrides, "abs", "sign", "truncdiv", "floordiv")
def in_own_type(spell: Method) -> Any:
    """C++ widens a narrow integer to compute with it, so the result does not wrap around."""

    @functools.wraps(spell)
    def narrowed(x: Any, *rest: Any) -> str:
        code = spell(x, *rest)
        return f"decltype({x})({code if isinstance(code, str) else code.getvalue().strip()})"

    return staticmethod(narrowed)


@patching(cpp.CppKernel, "cache_dtype_convert", when=not versions.since(13))
def rounding_both_ways(_: Method) -> Method:
    """A cast to 16 bits and back is taken for the value that it began with."""
    return lambda *_: None


@patching(graph.GraphLowering, "call_function")
def in_traced_dtype(lower: Method) -> Method:
    """Some lowerings promote integers, where eager's kernel keeps their type."""

    def call_function(lowering: Any, *call: Any) -> Any:
        result, traced = lower(lowering, *call), lowering.current_node.meta.get("val")
        if isinstance(result, ir.TensorBox) and isinstance(traced, torch.Tensor):
            return result if result.get_dtype() == traced.dtype else to_dtype(result, traced.dtype)
        return result

    return call_function


@patching(index_propagation.IndexPropagation, "propagate_sympy")
def only_in_int64(propagate: Method) -> Method:
    """Values that are folded into index expressions are neither rounded nor wrapped around."""

    def propagate_exact(handler: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = [arg.value for arg in args if hasattr(arg, "is_symbolic")]
        if operands and name != "identity" and not _is_exact(name, args, kwargs, operands):
            return handler.fallback(name, args, kwargs)
        return propagate(handler, name, args, kwargs)

    return propagate_exact


def _is_exact(name: str, args: Any, kwargs: dict[str, Any], operands: list[Any]) -> bool:
    if any(operand.dtype != torch.int64 for operand in operands):
        return False
    if name in ("floordiv", "mod", "remainder") and not sympy.sympify(operands[1].expr).is_positive:
        return False
    result = getattr(SymPyOps, name)(*operands, *args[len(operands) :], **kwargs)
    if result is NotImplemented or result.dtype != torch.int64:
        return False
    factors = sympy.sympify(result.expr).atoms(sympy.Integer)
    return all(abs(factor) < _LARGEST_FACTOR for factor in factors)


@patching(ir.Reduction, "create")
def adding_from_zero(create: Method) -> Any:
    """A short sum is unrolled from its first term, so that of negative zeros would be one too."""

    def created(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(create).bind(*args, **kwargs)
        term, dtype = call.arguments["inner_fn"], call.arguments["src_dtype"]
        count = V.graph.sizevars.simplify(sympy.prod(call.arguments["reduction_ranges"]))
        is_short = sympy.sympify(count).is_number and count < config.unroll_reductions_threshold
        if call.arguments["reduction_type"] == "sum" and dtype.is_floating_point and is_short:
            call.arguments["inner_fn"] = lambda *at: ops.add(term(*at), ops.constant(0.0, dtype))
        return create(*call.args, **call.kwargs)

    return staticmethod(created)


def vectors_spelling(name: str, form: str) -> Patch:
    """Has vector code compute a function by this C++, in which `{}` is the operand."""

    def spell(x: Any) -> str:
        return form.format(x)

    spell.__name__ = name
    return Patch(cpp.CppVecOverrides, (name,), lambda _: staticmethod(spell))


def decomposing(more: dict[Any, Any]) -> Patch:
    return Patch(decomposition, ("decompositions",), lambda stock: stock | more)
