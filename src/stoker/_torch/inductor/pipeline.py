"""Driving Inductor from a function on fake tensors to the C++ that it would compile."""

import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
import torch._inductor.lowering
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import config as functorch_config
from torch._functorch.aot_autograd import aot_module_simplified
from torch._inductor import compile_fx, config, cpu_vec_isa, graph, ir, sizevars
from torch._inductor.codegen import cpp, cpp_wrapper_cpu
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.exc import InductorError as LoweringError
from torch._inductor.virtualized import V
from torch._subclasses import fake_impls
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental import symbolic_shapes as shapes
from torch.utils._sympy.functions import Max, Min

from stoker._errors import UnsupportedError
from stoker._torch import lost_checks, versions
from stoker._torch.inductor import threads
from stoker._torch.patches import Patch, applied, patching, replaced

__all__ = ["LoweringError"]

_CONFIG = {
    "cpp_wrapper": True,
    "fx_graph_cache": False,
    "compile_threads": 1,
    # Random operators that a decomposition makes must use torch's generator too.
    "fallback_random": True,
    # Sites inside branches carry no token, so they keep their order only if nothing is moved.
    "reorder_for_locality": False,
    "reorder_for_peak_memory": False,
    # Padding would give eager kernels and saved tensors strides that were not traced.
    "comprehensive_padding": False,
    # The runtime checks the inputs, and `fallbacks` what eager kernels give.
    "size_asserts": False,
    "alignment_asserts": False,
    # A fixed count sizes reduction buffers, which a client with more threads overruns.
    "cpp.dynamic_threads": True,
    # With dynamic threads this only steers how many loop levels are shared out.
    "cpp.threads": 16,
}
_ISAS: dict[str, Callable[[], cpu_vec_isa.VecISA]] = {
    "x86-64-v3": cpu_vec_isa.VecAVX2,
    "x86-64-v4": cpu_vec_isa.VecAVX512,
    "armv8-a": cpu_vec_isa.VecNEON,
}


@dataclass(frozen=True)
class Job:
    function: torch.nn.Module
    # Fake tensors and symbols, and the fake mode that they belong to.
    args: Sequence[Any]
    mode: Any
    # The CPU level that loops are vectorised for.
    platform: str
    # Inductor's options, and changes to its code.
    options: Mapping[str, Any]
    patches: Sequence[Patch]


class Done(BaseException):
    """Leaves torch's compile pipeline, with a result, once the part that is needed has run."""


def run(job: Job, options: Mapping[str, Any], patches: Iterable[Patch]) -> Any:
    """Decompose and lower the function, and give what Inductor makes of it."""

    def lower(gm: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        extra = compile_fx.create_compiler_config_extra(gm if versions.since(12) else config)  # type: ignore[arg-type]
        with V.set_real_inputs(example_inputs), V.set_aot_compilation(True):
            compiled = compile_fx.compile_fx_forward(
                gm,
                example_inputs,
                num_orig_model_outputs=len(gm.graph.output_node().args[0]),  # type: ignore[arg-type]
                num_example_inputs=len(example_inputs),
                compiler_config_extra=extra,
                inner_compile=functools.partial(compile_fx.compile_fx_inner, cpp_wrapper=True),
                is_inference=True,
            )
        raise Done(compiled)

    ours = (
        _expanding,
        _with_sizes_of_one,
        _ordering_weakly,
        _with_uneven_branches,
        _clamping_slices,
        _checking_with_own_variables,
        _declaring_sizes_anew,
        *threads.PATCHES,
    )
    with (
        config.patch({**_CONFIG, **job.options, **options}),
        applied((*_for_platform(job.platform), *ours, *job.patches, *patches)),
        functorch_config.patch(enable_autograd_cache=False),
        torch._guards.compile_context(torch._guards.CompileContext(None)),
        torch._guards.tracing(torch._guards.TracingContext(job.mode)),
        torch._dynamo.utils.get_metrics_context(),
        enable_python_dispatcher(),
        lost_checks.kept(),
        V.set_fake_mode(job.mode),
        torch.no_grad(),
    ):
        try:
            aot_module_simplified(
                job.function,  # type: ignore[arg-type]
                job.args,
                fw_compiler=lower,
                decompositions=select_decomp_table(),
                keep_inference_input_mutations=True,
            )
        except Done as done:
            return done.args[0]
    raise UnsupportedError("the graph never reached the compiler")


def check_self_contained(lowered: Any, proxied: object) -> None:
    if lowered.constants:
        raise UnsupportedError("a decomposition made a constant tensor")
    if proxied:
        raise UnsupportedError("Inductor has left an operator to torch's proxy executor")


def _for_platform(platform: str) -> list[Patch]:
    """Asking torch for the ISA would run the compiler, and answer for this host."""
    isas = [_ISAS[platform]()] if platform in _ISAS else []
    kinds = (cpu_vec_isa.VecISA, cpu_vec_isa.VecAVX512)
    return [
        Patch(cpu_vec_isa, ("valid_vec_isa_list",), lambda _: lambda: isas),
        *(Patch(kind, ("__bool__",), lambda _: lambda _: True) for kind in kinds),
    ]


@patching(sizevars, "sympy")
def _expanding(_: Any) -> Any:
    """Finding a loop's strides needs only products multiplied out. The general `simplify` that
    Inductor uses for it can take a third of its time."""
    return types.SimpleNamespace(**vars(sympy) | {"simplify": sympy.expand})


@patching(fake_impls, "_compute_stride")
def _with_sizes_of_one(view_strides: Any) -> Any:
    """Inductor forgets here that a size may be 1, and would guard that it is not."""
    return lambda *layout, size_oblivious=False: view_strides(
        *layout, size_oblivious or shapes_config.backed_size_oblivious
    )


@patching(ir, "argsort_sym")
def _ordering_weakly(order_of: Any) -> Any:
    """Two strides are equal where a size is 1, and then either order is right. Inductor would guard
    that they differ."""

    def stride_order(env: Any, strides: Sequence[Any]) -> Any:
        if not shapes_config.backed_size_oblivious:
            return order_of(env, strides)
        exprs = [sympy.sympify(getattr(getattr(n, "node", n), "expr", n)) for n in strides]
        large = [expr.xreplace(dict.fromkeys(expr.free_symbols, 64)) for expr in exprs]
        order = sorted(range(len(exprs)), key=lambda dim: (large[dim], -dim))
        rising = (exprs[a] <= exprs[b] for a, b in itertools.pairwise(order))
        holds = all(env._maybe_evaluate_static(fact) is sympy.true for fact in rising)
        return order if holds else order_of(env, strides)

    return stride_order


@patching(graph.GraphLowering, "call_function", when=not versions.since(12))
def _clamping_slices(lower: Any) -> Any:
    """Where sizes may be 1, Inductor gives up on a slice whose ends may lie outside the tensor."""

    def call_function(lowering: Any, target: Any, args: Any, kwargs: Any) -> Any:
        is_slice = target is torch.ops.aten.slice.Tensor and shapes_config.backed_size_oblivious
        if is_slice and len(args) > 3 and all(type(end) is int for end in args[2:4]):
            size = args[0].get_size()[args[1]]
            start, end = (
                size if at == sys.maxsize else Max(at + size, 0) if at < 0 else Min(at, size)
                for at in args[2:4]
            )
            if lowering.sizevars.statically_known_leq(start, end) or end == size:
                args, kwargs = (*args[:2], start, end, *args[4:]), {"clamp": False}
        return lower(lowering, target, args, kwargs)

    return call_function


@patching(cpp.CppKernel, "check_bounds", when=not versions.since(13))
def _checking_with_own_variables(check: Any) -> Any:
    """A check goes among the loads, but would reuse a variable that is declared after them."""

    def check_bounds(kernel: Any, *args: Any, **kwargs: Any) -> None:
        with replaced(kernel.cse, "_cache", {}):
            check(kernel, *args, **kwargs)

    return check_bounds


@patching(cpp_wrapper_cpu.CppWrapperCpu, "codegen_int_array_var", when=not versions.since(13))
def _declaring_sizes_anew(declare: Any) -> Any:
    """Inductor remembers an array by the address of a temporary, which another scope's may get."""

    def codegen_int_array_var(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        wrapper.codegen_int_array_var_cache.clear()
        return declare(wrapper, *args, **kwargs)

    return codegen_int_array_var


@patching(ir.ExternKernel, "require_exact_strides", when=not versions.since(16))
def _with_uneven_branches(require: Any) -> Any:
    """Where the branches of a `cond` give different sizes, Inductor asks each for strides that
    are known only once it has run. `fallbacks.conforming` gives the result those afterwards."""

    def exact_strides(x: Any, exact_strides: Sequence[Any], allow_padding: bool = False) -> Any:
        outer = getattr(V.graph, "parent", None)
        if outer and outer.current_node.target is torch.ops.higher_order.cond:
            bound = outer.current_node.meta.get("unbacked_bindings")
            later = shapes.resolve_unbacked_bindings(outer.sizevars.shape_env, bound) or {}
            if any(symbol in later for symbol in shapes.free_unbacked_symbols(exact_strides)):
                exact_strides = ir.FlexibleLayout.contiguous_strides(x.get_size())
        return require(x, exact_strides, allow_padding)

    return staticmethod(exact_strides)
