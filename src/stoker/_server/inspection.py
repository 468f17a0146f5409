"""All that the server does with a client's graph. As a program, this is the child of `apart`."""

import gc
import resource
import sys
from collections.abc import Callable

from msgspec.structs import replace

from stoker._errors import FormatError, SettingError, TooLargeError
from stoker._graph import codec, expr, model, text
from stoker._graph.model import Graph, Tensor
from stoker._protocol import gpus, key, messages, options
from stoker._protocol.messages import BuildRequest

# Of a request, apart from its graph.
MAX_REST = 16 << 10
MAX_SECONDS, MAX_MEMORY = 20, 512 << 20
NO_MEMORY = f"the request takes more than {MAX_MEMORY >> 20} MiB to read"
MOST_CHARACTERS = 300_000
# The child's exit statuses, with the cause as its output.
REFUSALS = {65: FormatError, 66: TooLargeError}


def check(body: bytes) -> BuildRequest:
    """A valid request, without its graph."""
    request = messages.decode_request(body)
    rest, parts = replace(request, graph=b""), request.parts
    if len(codec.pack(rest)) > MAX_REST:
        raise TooLargeError(f"the request has more than {MAX_REST} bytes beside its graph")
    graph = codec.decode(request.graph, codec.MAX_ITEMS)
    if parts.target not in options.TARGETS:
        raise FormatError(f"unknown target {parts.target[:80]!r}")
    try:
        build_options = options.normalise(parts.options)
    except SettingError as error:
        raise FormatError(str(error)) from None
    _check_hints(graph, request.hints)
    # The key is worked out from these parts. A worker takes a job only if the rest are its own.
    same_options = codec.pack(parts.options) == codec.pack(build_options)
    if parts.graph != key.digest(request.graph) or not same_options:
        raise FormatError("the key does not belong to this graph and these options")
    if (on_gpu := model.device_of(graph) == "cuda") == (parts.gpu in ("", gpus.REHEARSAL)):
        raise FormatError("a CUDA graph, and no other, describes a GPU")
    # Another release is told so, whatever it sends.
    if on_gpu and parts.codegen == key.CODEGEN:
        gpus.Gpu.parse(parts.gpu)
    return rest


def _check_hints(graph: Graph, hints: tuple[int, ...]) -> None:
    if len(hints) != len(graph.symbols):
        raise FormatError(f"the graph has {len(graph.symbols)} symbols but {len(hints)} hints")
    for lower, hint in zip(graph.symbols, hints):
        if not (-(2**63) if lower is None else lower) <= hint < 2**63:
            raise FormatError(f"the hint {hint} is outside its symbol's range")
    tensors = [spec for spec in graph.inputs if isinstance(spec, Tensor)]
    # Not a set, since sizes can be made to have one hash.
    sizes = [size for spec in tensors for size in (*spec.sizes, *spec.strides, spec.offset or 0)]
    in_range = [expr.Apply("ge", (size, 0)) for size in sizes if size is not None]
    if not expr.hold(in_range, hints):
        raise FormatError("an input's size or stride is negative or undefined at the hints")


def shortened(body: str) -> str:
    more = len(body) - MOST_CHARACTERS
    rest = f"\n... and {more:,} more characters, which `stoker show` prints"
    return body[:MOST_CHARACTERS] + rest * (more > 0)


def _spelled(graph: bytes) -> bytes:
    return shortened("\n".join(text.lines(codec.decode(graph)))).encode()


TASKS: dict[str, Callable[[bytes], bytes]] = {
    "check": lambda body: codec.pack(check(body)),
    "spell a graph": _spelled,
    "spell a request": lambda body: _spelled(messages.decode_request(body).graph),
}


def _main(task: str) -> int:
    gc.disable()
    limits = {resource.RLIMIT_CPU: MAX_SECONDS, resource.RLIMIT_AS: MAX_MEMORY}
    for kind, most in {**limits, resource.RLIMIT_CORE: 0}.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(
            kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard)
        )
    try:
        answer, status = TASKS[task](sys.stdin.buffer.read()), 0
    except MemoryError:
        answer, status = NO_MEMORY.encode(), 66
    except FormatError as error:
        answer, status = str(error).encode(), 66 if isinstance(error, TooLargeError) else 65
    sys.stdout.buffer.write(answer)
    return status


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1]))
