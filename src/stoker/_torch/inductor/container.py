"""A graph for a GPU, as a library that AOTInductor compiles and links by itself.

It holds the kernels' images and the code that launches them. stoker's runtime calls the model in it
directly, since AOTInductor's own runner checks no input, holds the GIL and waits between calls.
"""

from pathlib import Path
from typing import Any

import sympy
from torch._inductor import codecache, compile_fx
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.virtualized import V

from stoker._torch.inductor import pipeline, source
from stoker._torch.patches import patching, replaced, rewritten


def library(job: pipeline.Job, on_gpu: bool) -> bytes:
    with V.set_aot_compilation(True):
        # These have Triton's kernels tuned and compiled at build time. Asking looks for a GPU.
        options = compile_fx.get_cpp_wrapper_config() if on_gpu else {}
    options |= {
        "cpp.march": job.platform,
        "aot_inductor.embed_kernel_binary": True,
        "aot_inductor.enable_line_tables": False,
        # Each job has a cache of its own, so such a header would be used once.
        "aot_inductor.precompile_headers": False,
    }
    patches = (_with_our_entry, _without_input_checks, _taking_ints, _on_the_callers_gpu)
    return Path(pipeline.run(job, options, patches).filename).read_bytes()


@patching(codecache.AotCodeCompiler, "compile")
def _with_our_entry(compile_all: Any) -> Any:
    def compile_ours(graph: Any, wrapper: str, kernels: str, proxied: Any, **more: Any) -> Any:
        pipeline.check_self_contained(graph, proxied)
        abi = (source.NATIVE / "abi.h").read_text().replace("#pragma once\n", "")
        entry = (source.NATIVE / "container.cpp").read_text()
        kernels = source.carry_errors_out_of_openmp(source.drop_shared_division_flag(kernels))
        return compile_all(graph, abi + wrapper + entry, abi + kernels, proxied, **more)

    return compile_ours


@patching(CppWrapperCpu, "generate_input_output_runtime_checks")
def _without_input_checks(_: Any) -> Any:
    """They cannot be generated for int inputs, and the runtime has its own."""
    return lambda wrapper: wrapper.prefix.splice(
        "static void __check_inputs_outputs(AtenTensorHandle*, AtenTensorHandle*) {}"
    )


@patching(CppWrapperCpu, "codegen_model_constructor")
def _taking_ints(constructor: Any) -> Any:
    """It lists the inputs' names, and refuses an int among them, which the rest can take."""

    def construct(wrapper: Any) -> None:
        given = V.graph.graph_inputs.items()
        inputs = {name: None if isinstance(v, sympy.Expr) else v for name, v in given}
        with replaced(V.graph, "graph_inputs", inputs):
            constructor(wrapper)

    return construct


@patching(CppWrapperCpu, "codegen_device")
def _on_the_callers_gpu(spell: Any) -> Any:
    """The stock code passes eager kernels the index of the GPU that built it."""

    def spell_device(wrapper: Any, device: Any) -> Any:
        code = spell(wrapper, device)
        return rewritten(code, r", \d+$", ", this->device_idx_") if device.type == "cuda" else code

    return spell_device
