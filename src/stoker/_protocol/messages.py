"""The messages between client and server, and the variant record that both store."""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import zstandard

from stoker._errors import FormatError, TooLargeError
from stoker._graph import codec, expr
from stoker._protocol import platform
from stoker._protocol.key import Parts, digest

MAX_BODY = 8 << 20
MAX_BLOB = 1 << 30
MAX_TRACE = 16 << 20
# For one name.
MAX_TRACES = 256
DIGEST = r"[0-9a-f]{64}"
Digest = Annotated[str, msgspec.Meta(pattern=rf"\A{DIGEST}\Z")]
T = TypeVar("T")


class Variant(msgspec.Struct, frozen=True):
    """One immutable build of a key."""

    parts: Parts
    # All that it requires of a processor. Every client skips a platform that it does not know, so
    # a new requirement gets a new name, such as a level and a feature.
    platform: str
    # C and C++ runtime versions, such as GLIBC_2.34.
    needs: tuple[str, ...]
    guards: tuple[expr.Expr, ...]
    # What the client loads, by name.
    blobs: dict[str, Digest]
    # What explains the build (the log, generated source), by name.
    notes: dict[str, Digest]
    seconds: float
    # The sizes that it was built at.
    hints: tuple[int, ...] = ()
    # Every later field goes in here, where whoever does not know it still keeps it, so that the
    # signature holds.
    more: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET
    # Over all of the above.
    signature: str | msgspec.UnsetType = msgspec.UNSET

    @property
    def is_untuned(self) -> bool:
        """Whether it was built for a GPU without one, so that no kernel was timed."""
        return self.more is not msgspec.UNSET and self.more.get("untuned") is True

    def read(self, blob: Callable[[str], bytes]) -> dict[str, bytes]:
        """Its blobs by name, from a function of their digests."""
        return {name: blob(digest) for name, digest in self.blobs.items()}


class BuildRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    parts: Parts
    graph: bytes
    # One example value for each of the graph's symbols.
    hints: tuple[int, ...]
    platform: str

    @property
    def job(self) -> str:
        return digest(codec.pack((self.parts.key, self.hints, self.platform)))


class BuildStatus(msgspec.Struct, frozen=True):
    id: Digest
    state: Literal["queued", "running", "done", "failed"]
    reason: str | None = None
    variant: Variant | None = None
    # Whether it was in the store already when it was asked for.
    stored: bool = False
    # Whether a failure was the machine's and not the graph's, so that asking again may help.
    transient: bool = False


class Lookup(msgspec.Struct, frozen=True):
    variants: tuple[Variant, ...]


class Traces(msgspec.Struct, frozen=True):
    # The newest first.
    traces: Annotated[list[Digest], msgspec.Meta(max_length=MAX_TRACES)]


class Health(msgspec.Struct, frozen=True):
    pid: int
    torch: str
    system: str
    compiler: bool
    queued: int
    running: int
    builds: int
    failures: int
    hits: int
    misses: int
    workers: int = 1
    # Whether the broker answers, if there is one.
    broker: bool | None = None
    # The build of torch of each worker. `torch` is one of them.
    torches: tuple[str, ...] = ()
    # Whether every worker runs its jobs in a sandbox.
    sandboxed: bool = False
    # The capabilities that the workers build for, and those whose GPUs they have.
    gpus: tuple[str, ...] = ()
    tunes: tuple[str, ...] = ()


class Refusal(msgspec.Struct, frozen=True):
    error: str


def to_json(value: object) -> bytes:
    return msgspec.json.encode(value, order="deterministic")


def from_json(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"not a valid {kind.__name__}: {str(error)[:200]}") from None


def compress(data: bytes, level: int = 9) -> bytes:
    return zstandard.ZstdCompressor(level=level).compress(data)


def decompress(data: bytes, limit: int) -> bytes:
    try:
        # A frame's own claim of its size is not trusted: reading stops at the limit.
        chunks, size = [], 0
        with zstandard.ZstdDecompressor().stream_reader(data) as reader:
            while chunk := reader.read(1 << 20):
                chunks.append(chunk)
                if (size := size + len(chunk)) > limit:
                    raise TooLargeError(f"the body is larger than {limit} bytes when decompressed")
        return b"".join(chunks)
    except zstandard.ZstdError as error:
        raise FormatError(f"the body is not valid zstd: {error}") from None


def encode_request(request: BuildRequest, level: int = 12) -> bytes:
    return compress(codec.pack(request), level)


def decode_request(body: bytes) -> BuildRequest:
    return codec.unpack(decompress(body, codec.MAX_BYTES + 65536), BuildRequest, "request")


def matching(
    variants: Iterable[Variant], platforms: Sequence[str], hints: Sequence[int]
) -> list[Variant]:
    """The variants for these platforms whose guards hold, the best first."""
    fit = [v for v in variants if v.platform in platforms and expr.hold(v.guards, hints)]
    return sorted(fit, key=lambda v: (v.is_untuned, platforms.index(v.platform), len(v.guards)))


def no_worker_has(wanted: str, builds: Sequence[str]) -> str:
    return (
        f"the client's torch is {wanted[:80]}, and the server builds only for {', '.join(builds)};"
        f" start `stoker worker` with torch {wanted[:80].partition('@')[0]} on the server's broker"
        " and store, or a `stoker serve` of its own"
    )


def missing_runtime(variant: Variant) -> list[str]:
    return [tag for tag in variant.needs if not platform.runtime_provides(tag)]
