"""The worker's half: a graph and one set of sizes in, a serialised executable out."""

from stoker._errors import BuildError
from stoker._graph import codec
from stoker._graph.expr import Apply, Sym
from stoker._graph.model import Graph
from stoker._protocol import platform
from stoker._protocol.messages import BuildRequest
from stoker._targets import Built, symbolic
from stoker._targets.mlir.lower import lower
from stoker._targets.xla import load, stablehlo

_ISAS = {"x86-64-v2": "SSE4_2", "x86-64-v3": "AVX2", "x86-64-v4": "AVX512", "armv8-a": "NEON"}


def build(graph: Graph, request: BuildRequest) -> Built:
    if request.platform not in platform.host_platforms() or request.platform not in _ISAS:
        raise BuildError(f"XLA on this worker cannot build for {request.platform}")
    function, plan = lower(symbolic.Examples(graph, request.hints, concrete=True), convolves=True)
    source = stablehlo.text(function)
    client, devices = load.client(0)
    options = load.xla_client.CompileOptions()
    options.env_option_overrides = [
        ("xla_cpu_max_isa", _ISAS[request.platform]),
        # Eager rounds to float16 or bfloat16 after every operator, and keeps NaN in max and min.
        ("xla_allow_excess_precision", False),
        ("xla_cpu_enable_fast_min_max", False),
    ]
    executable = client.compile_and_load(source, devices, options)
    return Built(
        blobs={"executable": client.serialize_executable(executable), "plan": codec.pack(plan())},
        notes={
            "stablehlo": source.encode(),
            "hlo": executable.hlo_modules()[0].to_string().encode(),
        },
        guards=tuple(Apply("eq", (Sym(at), hint)) for at, hint in enumerate(request.hints)),
        needs=(),
    )
