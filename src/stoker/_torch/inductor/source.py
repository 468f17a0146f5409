"""Inductor's C++ as one file for stoker's runtime, through small named passes over its text."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sympy
from torch._inductor import codecache
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

from stoker._torch import versions
from stoker._torch.inductor import loops, pipeline
from stoker._torch.patches import found, patching, rewritten

# The C++ that includes torch's private headers, and what those need to be defined.
NATIVE = Path(__file__).with_name("native")
DEFINES = (
    "-DTORCH_INDUCTOR_CPP_WRAPPER -DSTANDALONE_TORCH_HEADER -DC10_USING_CUSTOM_GENERATED_MACROS"
)
PRELUDE = '#include "prelude.h"'
ENTRY = "void stoker::run_graph(AtenTensorHandle* inputs, AtenTensorHandle* outputs) {"
_KERNEL = re.compile(r'^extern "C"\s+void\s+(\w+)\(', re.MULTILINE)
_MAY_THROW = re.compile(r"TORCH_CHECK|\bthrow\b|_integral\(|\bmod\(|remainder")
_SHARED_WORK = re.compile(r"\s*#pragma omp (for|single)\b(?:.*collapse\((\d+)\))?")
# The costly half of GELU, in either form. See prelude.h.
_INLINED = [
    loops.vectors_spelling(name, f"stoker::inline_{name}({{}})") for name in ("erf", "tanh")
]


class Part(NamedTuple):
    code: str
    # Those of each output as the code gives it. A number has none.
    strides: list[Sequence[Any]]


def generate(job: pipeline.Job) -> str:
    return "\n".join(
        (
            PRELUDE,
            _lowered(job, "stoker::Model").code,
            ENTRY,
            "  Model().run_impl(inputs, outputs, nullptr, nullptr);",
            "}\n",
        )
    )


def part(job: pipeline.Job, name: str) -> Part:
    """A piece of a graph, as the function `name::run`."""
    code, strides = _lowered(job, "Model")
    lines = (
        f"namespace {name} {{",
        "struct Model : stoker::Model {",
        "  void run_impl(AtenTensorHandle*, AtenTensorHandle*, void*, AOTIProxyExecutorHandle);",
        "};",
        code,
        "void run(AtenTensorHandle* inputs, AtenTensorHandle* outputs) {",
        "  Model().run_impl(inputs, outputs, nullptr, nullptr);",
        "}\n}",
    )
    return Part("\n".join(lines), strides)


def joined(
    parts: Sequence[str],
    inputs: int,
    steps: Sequence[tuple[str, list[int], list[int]]],
    results: Sequence[int],
) -> str:
    """Each step names a part, and the slots that it reads and fills. The inputs fill the first."""

    def listed(slots: Iterable[int]) -> str:
        return f"{{{', '.join(map(str, slots))}}}"

    last = {slot: at for at, (_, read, filled) in enumerate(steps) for slot in (*read, *filled)}
    last |= dict.fromkeys(results, len(steps))
    rows = (
        f"    {{{name}::run, {listed(read)}, {listed(filled)},"
        f" {listed(slot for slot in (*read, *filled) if last[slot] == at)}}},"
        for at, (name, read, filled) in enumerate(steps)
    )
    call = f"  stoker::run_steps(inputs, {inputs}, outputs, {listed(results)}, {{"
    return "\n".join((PRELUDE, *parts, ENTRY, call, *rows, "  });", "}\n"))


def _lowered(job: pipeline.Job, model: str) -> Part:
    patches = (*STOPPING, *_INLINED)
    wrapper, kernels, strides = pipeline.run(job, {}, patches)
    return Part(assembled(wrapper, kernels, model), strides)


@patching(codecache.AotCodeCompiler, "compile")
def _stopping(_: Any) -> Any:
    def stop(graph: Any, wrapper: str, kernels: str, proxied: Any, **__: Any) -> None:
        pipeline.check_self_contained(graph, proxied)
        outputs = graph.graph_outputs
        strides = [out.has_tensor_output() and out.maybe_get_stride() for out in outputs]
        simple = [[*map(graph.sizevars.simplify, map(sympy.sympify, s or ()))] for s in strides]
        raise pipeline.Done((wrapper, kernels, simple))

    return stop


@patching(CppWrapperCpu, "codegen_model_constructor", "generate_input_output_runtime_checks")
def _without_model_class(_: Any) -> Any:
    """Neither takes an int among the inputs, and only `run_impl` is kept of the class."""
    return lambda _: None


# With these, a run gives the wrapper, the loops for a CPU, and the strides of the outputs.
STOPPING = (_stopping, _without_model_class)


def assembled(wrapper: str, kernels: str, model: str) -> str:
    bodies, same = unique_kernels(drop_shared_division_flag(_bare(kernels)))
    wrapper = re.sub(r"\bcpp_\w+(?=\()", lambda name: same.get(name[0], name[0]), _bare(wrapper))
    return "\n".join((*map(carry_errors_out_of_openmp, bodies), _as_model(wrapper, model)))


def _bare(code: str) -> str:
    return re.sub(r"^\s*(#include <torch/csrc/inductor/.*|//.*)\n", "", code, flags=re.MULTILINE)


def drop_shared_division_flag(kernels: str) -> str:
    """Inductor points one global at each kernel's stack, which is a race between threads. Without
    the flag a division by zero throws, like any other check."""
    if not versions.since(13) or not _KERNEL.search(kernels):
        return kernels
    return rewritten(kernels, r"^.*inductor_cpu_integer_div_error.*\n", "")


def unique_kernels(kernels: str) -> tuple[list[str], dict[str, str]]:
    """Each distinct kernel once, so that repeated layers are compiled once, and each one's name."""
    head, *parts = _KERNEL.split(kernels)
    if "cpp_fused" in head:
        found(head, _KERNEL.pattern)
    first: dict[str, str] = {}
    same = {
        name: first.setdefault(body.strip(), name) for name, body in zip(parts[::2], parts[1::2])
    }
    definitions = [f"AOTI_NOINLINE static void {name}({body}" for body, name in first.items()]
    return [head, *definitions], same


def carry_errors_out_of_openmp(kernel: str) -> str:
    """Catch inside each iteration that threads share, and throw once the region has ended."""
    if "#pragma omp parallel" not in kernel or not _MAY_THROW.search(kernel):
        return kernel
    lines = kernel.split("\n")
    for number, line in enumerate(list(lines)):
        if line.lstrip().startswith("#pragma omp parallel"):
            start, end = _block(lines, number, 1)
            lines[number] = f"{{ stoker::FirstError error;\n{line}"
            lines[end] += " error.raise(); }"
        elif match := _SHARED_WORK.match(line):
            start, end = _block(lines, number, int(match[2] or 1))
            lines[start] += " if (!error.seen()) try {"
            lines[end] = lines[end].replace("}", "} catch (...) { error.keep(); } }", 1)
    return "\n".join(lines)


def _block(lines: list[str], after: int, depth: int) -> tuple[int, int]:
    """The lines that open and close the block `depth` levels in. Each brace has its own line."""
    start = after
    for _ in range(depth):
        start = next(n for n in range(start + 1, len(lines)) if lines[n].strip() == "{")
    close = lines[start].replace("{", "}")
    return start, next(n for n in range(start, len(lines)) if lines[n].startswith(close))


def _as_model(wrapper: str, model: str) -> str:
    whole = r"^void AOTInductorModel::run_impl(\(.*^\}) // AOTInductorModel::run_impl"
    body = found(wrapper, whole, re.MULTILINE | re.DOTALL)[1]
    for unwanted in ("__check_inputs_outputs", "this->kernels_"):
        body = rewritten(body, f"^.*{unwanted}.*\n", "")
    body = body.replace("aoti_torch_empty_strided(", "stoker::empty_strided(")
    cached = re.findall(r"^CACHE_TORCH_.*$", wrapper, re.MULTILINE)
    # It only makes calls, and optimising so long a function would take most of the build.
    return "\n".join((*cached, f'__attribute__((optimize("O0"))) void {model}::run_impl{body}'))
