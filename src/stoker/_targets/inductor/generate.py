"""Driving Inductor from a retraced graph to C++ source. Its private API is used here."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import sympy
import torch
import torch._inductor.lowering
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import config as functorch_config
from torch._functorch.aot_autograd import aot_module_simplified
from torch._inductor import codecache, compile_fx, config, cpu_vec_isa, ir, sizevars
from torch._inductor.codegen import cpp, cpp_wrapper_cpu
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch._subclasses import fake_impls
from torch.fx.experimental import _config as shapes_config

from stoker._errors import UnsupportedError
from stoker._targets.inductor import calls
from stoker._targets.inductor.faults.apply import corrected_inductor
from stoker._targets.inductor.retrace import Function

CONFIG = {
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

# Finding a loop's strides needs only products multiplied out. The general `simplify` that Inductor
# uses for it can take a third of its time.
_QUICK_SYMPY = types.SimpleNamespace(**vars(sympy) | {"simplify": sympy.expand})


class _Done(BaseException):
    """Leaves torch's compile pipeline, with a result, once the part that is needed has run."""


def compile_function(function: Function, settings: dict[str, Any]) -> Any:
    """Decompose and lower the function, and give what Inductor makes of it."""
    examples = function.examples

    def lower(gm: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        with V.set_real_inputs(example_inputs), V.set_aot_compilation(True):
            compiled = compile_fx.compile_fx_forward(
                gm,
                example_inputs,
                num_orig_model_outputs=len(function.fresh),
                num_example_inputs=len(example_inputs),
                compiler_config_extra=compile_fx.create_compiler_config_extra(gm),
                inner_compile=functools.partial(compile_fx.compile_fx_inner, cpp_wrapper=True),
                is_inference=True,
            )
        raise _Done(compiled)

    with (
        config.patch({**CONFIG, **settings}),
        corrected_inductor(),
        functorch_config.patch(enable_autograd_cache=False),
        examples.oblivious(),
        torch._guards.compile_context(torch._guards.CompileContext(None)),
        torch._guards.tracing(torch._guards.TracingContext(examples.mode)),
        torch._dynamo.utils.get_metrics_context(),
        enable_python_dispatcher(),
        V.set_fake_mode(examples.mode),
        torch.no_grad(),
    ):
        try:
            aot_module_simplified(
                function,  # type: ignore[arg-type]
                examples.args,
                fw_compiler=lower,
                decompositions=select_decomp_table(),
                keep_inference_input_mutations=True,
            )
        except _Done as done:
            return done.args[0]
    raise UnsupportedError("the graph never reached the compiler")


def sources(function: Function, platform: str, settings: dict[str, Any]) -> tuple[str, str]:
    """The C++ of the wrapper and of the kernels."""

    def stop(graph: Any, wrapper: str, kernels: str, *args: Any, **kwargs: Any) -> None:
        if graph.constants:
            raise UnsupportedError("a decomposition made a constant tensor")
        raise _Done((wrapper, kernels))

    with patch.object(codecache.AotCodeCompiler, "compile", stop), _own_runtime(platform):
        result: tuple[str, str] = compile_function(function, settings)
    return result


def stock_library(function: Function, platform: str, settings: dict[str, Any]) -> bytes:
    """A shared library that AOTInductor has compiled and linked by itself."""
    compile_all = codecache.AotCodeCompiler.compile

    def self_contained(graph: Any, wrapper: str, kernels: str, proxied: Any, **kwargs: Any) -> Any:
        if proxied:
            raise UnsupportedError("on a GPU, every operator needs a C entry point in torch")
        return compile_all(graph, wrapper, kernels, proxied, **kwargs)

    settings = settings | {
        "cpp.march": platform,
        "aot_inductor.embed_kernel_binary": True,
        "aot_inductor.enable_line_tables": False,
    }
    wrapper = cpp_wrapper_cpu.CppWrapperCpu
    with (
        patch.object(codecache.AotCodeCompiler, "compile", self_contained),
        patch.object(wrapper, "generate_input_output_runtime_checks", _no_input_checks),
        patch.object(wrapper, "codegen_model_constructor", _constructor),
    ):
        return Path(compile_function(function, settings).filename).read_bytes()


@contextlib.contextmanager
def _own_runtime(platform: str) -> Iterator[None]:
    # Asking torch for the ISA would run the compiler, and answer for this host.
    isas = [_ISAS[platform]()] if platform in _ISAS else []
    wrapper = cpp_wrapper_cpu.CppWrapperCpu
    with contextlib.ExitStack() as stack:
        changes: tuple[tuple[object, str, object], ...] = (
            (cpu_vec_isa, "valid_vec_isa_list", lambda: isas),
            (cpu_vec_isa.VecISA, "__bool__", lambda _: True),
            (cpu_vec_isa.VecAVX512, "__bool__", lambda _: True),
            (wrapper, "_write_aoti_interface_header", _nothing),
            (wrapper, "_codegen_aoti_model_class", _nothing),
            (wrapper, "generate_input_output_runtime_checks", _nothing),
            (ir.FallbackKernel, "codegen", calls.write_call),
            (fake_impls, "_compute_stride", _view_strides),
            (sizevars, "sympy", _QUICK_SYMPY),
            (cpp.CppKernel, "decide_parallel_depth", _parallel_depth),
        )
        for owner, name, replacement in changes:
            stack.enter_context(patch.object(owner, name, replacement))
        yield


def _no_input_checks(wrapper: Any) -> None:
    """AOTInductor's optional checks cannot be generated for int inputs. stock.py has its own."""
    wrapper.prefix.splice(
        """
        static bool _check_aoti_runtime_check_inputs_env() { return true; }
        static void __check_inputs_outputs(AtenTensorHandle*, AtenTensorHandle*) {}
        """
    )


def _constructor(wrapper: Any) -> None:
    """It lists the inputs' names, and refuses an int among them, which the rest can take."""
    inputs = V.graph.graph_inputs
    ints = {name: None for name, value in inputs.items() if isinstance(value, sympy.Expr)}
    with patch.dict(inputs, ints):
        _stock_constructor(wrapper)


def _nothing(_: object) -> None:
    pass


_stock_constructor: Any = cpp_wrapper_cpu.CppWrapperCpu.codegen_model_constructor
_stock_view_strides: Any = fake_impls._compute_stride
_stock_parallel_depth: Any = cpp.CppKernel.decide_parallel_depth


def _view_strides(*layout: Any, size_oblivious: bool = False) -> Any:
    """Inductor forgets here that a size may be 1, and would guard that it is not."""
    return _stock_view_strides(*layout, size_oblivious or shapes_config.backed_size_oblivious)


def _parallel_depth(kernel: Any, most: Any, threads: int) -> Any:
    """Dynamic threads would share out even a loop of eight elements."""
    may_grow = any(sympy.sympify(size).free_symbols for size in kernel.call_ranges)
    with config.patch({"cpp.dynamic_threads": may_grow}):
        return _stock_parallel_depth(kernel, most, threads)
