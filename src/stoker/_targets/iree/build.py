"""The worker's half: a graph in, a .vmfb out."""

from collections.abc import Sequence

from iree import compiler

from stoker._errors import BuildError
from stoker._graph import codec
from stoker._graph.model import Graph
from stoker._protocol.messages import BuildRequest
from stoker._targets import Built, symbolic
from stoker._targets.iree import linalg
from stoker._targets.mlir.lower import lower

_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-input-demote-f64-to-f32=false",
    # Data tiling would pack the weights at every call, and O2's fusions break on masked loops.
    "--iree-opt-aggressively-propagate-transposes",
    # A result that was worked out once would be the same memory at every call.
    "--iree-opt-const-expr-hoisting=false",
    "--iree-opt-const-eval=false",
    "--iree-llvmcpu-debug-symbols=false",
)


def build(graph: Graph, request: BuildRequest) -> Built:
    def generate(hints: Sequence[int]) -> tuple[symbolic.Examples, tuple[str, bytes, bool]]:
        examples = symbolic.Examples(graph, hints)
        function, plan = lower(examples, convolves=False)
        printer = linalg.Printer(function)
        return examples, (printer.text(), codec.pack(plan(printer.sizes)), printer.needs_libm)

    examples, (source, plan, needs_libm) = symbolic.for_any_size(graph, request.hints, generate)
    cpu = request.platform if request.platform.startswith("x86") else "generic"
    # IREE's own loader has no libm, which functions of float64 need.
    flags = (
        f"--iree-llvmcpu-target-cpu={cpu}",
        f"--iree-llvmcpu-link-embedded={int(not needs_libm)}",
    )
    try:
        module = compiler.compile_str(source, input_type="none", extra_args=[*_FLAGS, *flags])
    except compiler.CompilerToolError as error:
        print(error)
        causes = [
            line.partition("error: ")[2] for line in str(error).splitlines() if "error: " in line
        ]
        raise BuildError(
            f"IREE's compiler failed: {causes[0] if causes else 'it crashed'}"
        ) from None
    return Built(
        blobs={"module.vmfb": module, "plan": plan},
        notes={"mlir": source.encode()},
        guards=examples.guards(),
        needs=(),
    )
