"""Whether a build request is valid, and one that this server can serve."""

from stoker._errors import BuildError, FormatError, SettingError
from stoker._graph import codec, expr, key, model, options, platform, protocol
from stoker._graph.model import Graph, Tensor
from stoker._graph.protocol import BuildRequest


def admit(body: bytes) -> BuildRequest:
    """Raises FormatError for a bad request, and BuildError for one meant for another server."""
    request = protocol.decode_request(body)
    graph, parts = codec.decode(request.graph), request.parts
    if parts.target not in options.TARGETS:
        raise FormatError(f"unknown target {parts.target[:80]!r}")
    try:
        build_options = options.normalise(parts.options)
    except SettingError as error:
        raise FormatError(str(error)) from None
    _check_hints(graph, request.hints)
    # The key is worked out here, from the bytes. The client's parts only explain a mismatch.
    own = key.local_parts(request.graph, parts.target, build_options, parts.gpu)
    if parts.graph != own.graph or codec.pack(parts.options) != codec.pack(own.options):
        raise FormatError("the key does not belong to this graph and these options")
    for name in ("torch", "system", "codegen"):
        theirs, ours = getattr(parts, name), getattr(own, name)
        if theirs != ours:
            raise BuildError(f"the client's {name} is {str(theirs)[:80]}, the server's is {ours}")
    if not platform.same_architecture(request.platform):
        raise BuildError(f"a {own.system} server cannot build for {request.platform[:80]!r}")
    if (model.device_of(graph) == "cuda") != bool(parts.gpu) or len(parts.gpu) > 16:
        raise FormatError("a CUDA graph, and no other, names a GPU capability")
    return request


def _check_hints(graph: Graph, hints: tuple[int, ...]) -> None:
    if len(hints) != len(graph.symbols):
        raise FormatError(f"the graph has {len(graph.symbols)} symbols but {len(hints)} hints")
    for lower, hint in zip(graph.symbols, hints):
        if not (-(2**63) if lower is None else lower) <= hint < 2**63:
            raise FormatError(f"the hint {hint} is outside its symbol's range")
    tensors = [spec for spec in graph.inputs if isinstance(spec, Tensor)]
    sizes = {size for spec in tensors for size in (*spec.sizes, *spec.strides, spec.offset or 0)}
    in_range = [expr.Apply("ge", (size, 0)) for size in sizes if size is not None]
    if not expr.hold(in_range, hints):
        raise FormatError("an input's size or stride is negative or undefined at the hints")
