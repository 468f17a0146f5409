"""Inductor's C++ as one file for stoker's runtime, through small named passes over its text."""

import re

from stoker._errors import UnsupportedError

_KERNEL = re.compile(r'^extern "C"\s+void\s+(\w+)\(', re.MULTILINE)
_MAY_THROW = re.compile(r"TORCH_CHECK|\bthrow\b|_integral\(|\bmod\(|remainder")
_SHARED_WORK = re.compile(r"\s*#pragma omp (for|single)\b(?:.*collapse\((\d+)\))?")
_LAYOUT_CHECK = re.compile(
    r"if \(_check_aoti_runtime_check_inputs_env\(\)\) "
    r"\{ assert_size_stride\((.*), (\"[^\"]*\")\); \}"
)


def assemble(wrapper: str, kernels: str) -> str:
    bodies, same = unique_kernels(inline_activations(drop_shared_division_flag(_bare(kernels))))
    wrapper = re.sub(r"\bcpp_\w+(?=\()", lambda name: same.get(name[0], name[0]), _bare(wrapper))
    return "\n".join(
        (
            '#include "prelude.h"',
            *map(carry_errors_out_of_openmp, bodies),
            _as_model(conform_layouts(wrapper)),
            "void stoker::run_graph(AtenTensorHandle* inputs, AtenTensorHandle* outputs) {",
            "  Model().run_impl(inputs, outputs, nullptr, nullptr);",
            "}\n",
        )
    )


def _bare(code: str) -> str:
    return re.sub(r"^\s*(#include <torch/csrc/inductor/.*|//.*)\n", "", code, flags=re.MULTILINE)


def drop_shared_division_flag(kernels: str) -> str:
    """Inductor points one global at each kernel's stack, which is a race between threads. Without
    the flag a division by zero throws, like any other check."""
    return re.sub(r"^.*inductor_cpu_integer_div_error.*\n", "", kernels, flags=re.MULTILINE)


def inline_activations(kernels: str) -> str:
    """The costly half of GELU, in either form."""
    return re.sub(r"\b(tmp\d+)\.(erf|tanh)\(\)", r"stoker::inline_\2(\1)", kernels)


def unique_kernels(kernels: str) -> tuple[list[str], dict[str, str]]:
    """Each distinct kernel once, so that repeated layers are compiled once, and each one's name."""
    head, *parts = _KERNEL.split(kernels)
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


def conform_layouts(wrapper: str) -> str:
    """Inductor trusts an eager kernel to give the strides that were traced. Make it so."""
    return _LAYOUT_CHECK.sub(
        lambda check: "" if check[2] == '"input"' else f"stoker::conform({check[1]});", wrapper
    )


def _as_model(wrapper: str) -> str:
    match = re.search(
        r"^void AOTInductorModel::run_impl(\(.*^\}) // AOTInductorModel::run_impl",
        wrapper,
        re.MULTILINE | re.DOTALL,
    )
    if match is None:
        raise UnsupportedError("Inductor's wrapper has a form that stoker does not know")
    body = re.sub(r"^.*(__check_inputs_outputs|this->kernels_).*\n", "", match[1], flags=re.M)
    cached = re.findall(r"^CACHE_TORCH_.*$", wrapper, re.MULTILINE)
    # It only makes calls, and optimising so long a function would take most of the build.
    return "\n".join(
        (*cached, f'__attribute__((optimize("O0"))) void stoker::Model::run_impl{body}')
    )
