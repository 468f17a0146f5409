"""Whether a build request is valid."""

from stoker._errors import FormatError, SettingError
from stoker._graph import codec, expr, model
from stoker._graph.model import Graph, Tensor
from stoker._protocol import gpus, key, messages, options
from stoker._protocol.messages import BuildRequest


def admit(body: bytes) -> BuildRequest:
    request = messages.decode_request(body)
    graph, parts = codec.decode(request.graph), request.parts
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
    if (model.device_of(graph) == "cuda") == (parts.gpu in ("", gpus.REHEARSAL)) or len(
        parts.gpu
    ) > 16:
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
