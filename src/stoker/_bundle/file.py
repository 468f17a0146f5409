"""The container: a safetensors file with aligned entries, perhaps a signature, and a checksum.
Imports no torch.

The safetensors library does not write it, because that copies every tensor and aligns none.
"""

import base64
import hashlib
import json
import math
import mmap
import os
import stat
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from stoker._bundle.manifest import Count, Manifest, View
from stoker._errors import BundleError, FormatError
from stoker._paths import atomic_file, why_unreadable
from stoker._protocol import messages, signing

VERSION = 1
MAX_HEADER = 64 << 20
GRAPH = "stoker/graph"
_CHECKSUM, _CHECKSUM_BYTES = "stoker/checksum", 16
# Just before the checksum: the public key, and its signature of all the bytes up to here.
_SIGNATURE, _KEY_BYTES = "stoker/signature", 32
# IREE takes no less without a copy.
_ALIGNMENT = 64
# Each dtype's size, and its name where safetensors has one.
DTYPES = {
    **{"bool": (1, "BOOL"), "uint8": (1, "U8"), "int8": (1, "I8")},
    **{f"int{bits}": (bits // 8, f"I{bits}") for bits in (16, 32, 64)},
    **{f"uint{bits}": (bits // 8, f"U{bits}") for bits in (16, 32, 64)},
    **{f"float{bits}": (bits // 8, f"F{bits}") for bits in (16, 32, 64)},
    **{"bfloat16": (2, "BF16"), "float8_e4m3fn": (1, "F8_E4M3"), "float8_e5m2": (1, "F8_E5M2")},
    **{f"complex{bits}": (bits // 8, "") for bits in (32, 64, 128)},
    **{"float8_e4m3fnuz": (1, ""), "float8_e5m2fnuz": (1, "")},
}


@dataclass
class Contents:
    manifest: Manifest
    views: dict[str, View]
    # Helpers, the graph and artifacts, by name.
    entries: dict[str, memoryview]
    # Whether the file that these came from has a signature, which `read` checks if given keys.
    signed: bool = False


class _Versioned(msgspec.Struct):
    version: int


class _Metadata(_Versioned):
    manifest: Manifest
    views: dict[str, View]


class _Entry(msgspec.Struct):
    data_offsets: tuple[Count, Count] = (0, 0)
    # Only the header's `__metadata__` has this.
    stoker: str = ""


def blob_name(digest: str) -> str:
    return f"stoker/blob/{digest}"


def blob(entries: Mapping[str, memoryview], digest: str) -> bytes:
    if blob_name(digest) not in entries:
        raise BundleError(f"the bundle lacks the blob {digest[:12]}")
    return messages.decompress(bytes(entries[blob_name(digest)]), messages.MAX_BLOB)


def write(path: Path, contents: Contents, signer: signing.Signer | None = None) -> None:
    checksum, signed = xxhash.xxh3_128(), hashlib.sha256()
    try:
        with atomic_file(path, durable=True) as file:
            for part in _parts(contents, signer):
                checksum.update(part)
                file.write(part)
                if signer:
                    signed.update(part)
            signature = signer.vouch("bundle", signed.digest()) if signer else b""
            checksum.update(signature)
            file.write(signature + checksum.digest())
    except OSError as error:
        raise BundleError(f"{path} cannot be written: {error.strerror}") from None


def _parts(contents: Contents, signer: signing.Signer | None) -> Iterator[bytes | memoryview]:
    """All that comes before the signature and the checksum."""
    metadata = messages.to_json(_Metadata(VERSION, contents.manifest, contents.views))
    # One key, since readers give several in any order.
    header: dict[str, Any] = {"__metadata__": {"stoker": metadata.decode()}}
    parts: list[bytes | memoryview] = []
    end = 0

    def add(name: str, data: bytes | memoryview) -> None:
        nonlocal end
        dtype, shape = _as_tensor(contents.views.get(name), name, len(data))
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        parts.append(data)
        end += len(data)

    for name in sorted(contents.entries):
        # safetensors allows no gaps, so padding is an entry too.
        if gap := -end % _ALIGNMENT:
            add(f"stoker/padding/{len(parts)}", bytes(gap))
        add(name, contents.entries[name])
    body = list(parts)
    if signer:
        body.append(base64.b64decode(signer.public_key))
        add(_SIGNATURE, bytes(_KEY_BYTES + signing.SIGNATURE_BYTES))
    add(_CHECKSUM, bytes(_CHECKSUM_BYTES))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    if len(text) > MAX_HEADER:
        raise BundleError(f"the bundle's header would be larger than {MAX_HEADER} bytes")
    yield len(text).to_bytes(8, "little") + text
    yield from body


def is_whole(view: View, size: int) -> bool:
    """Whether the view is all of a storage of this many bytes, in order."""
    steps = [math.prod(view.sizes[dim + 1 :]) for dim in range(len(view.sizes))]
    in_order = all(n == 1 or a == b for n, a, b in zip(view.sizes, view.strides, steps))
    return in_order and not view.offset and math.prod(view.sizes) * DTYPES[view.dtype][0] == size


def _as_tensor(view: View | None, name: str, size: int) -> tuple[str, list[int]]:
    if view and view.entry == name and is_whole(view, size) and DTYPES[view.dtype][1]:
        return DTYPES[view.dtype][1], list(view.sizes)
    return "U8", [size]


def read(path: Path, public_keys: Collection[str] = ()) -> Contents:
    """The entries are mapped copy-on-write, or copied if a signature is checked. Nothing is run."""
    try:
        # Opened so that a pipe by that name is refused, and not waited for.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            info = os.fstat(file.fileno())
            if not stat.S_ISREG(info.st_mode) or info.st_size < 9:
                raise BundleError(f"{path} is not a stoker bundle: it is empty, or not a file")
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    except OSError as error:
        raise BundleError(f"{path} {why_unreadable(error)}") from None
    try:
        contents = _parse(data)
        return _parse(_vouched(data, public_keys)) if contents.signed and public_keys else contents
    except FormatError as error:
        raise BundleError(f"{path} {error}") from None


def _vouched(mapped: memoryview, public_keys: Collection[str]) -> memoryview:
    """A checked copy. A mapping would show whatever is written to the file after the check."""
    data = memoryview(mmap.mmap(-1, len(mapped), access=mmap.ACCESS_COPY))
    data[:] = mapped
    end = -signing.SIGNATURE_BYTES - _CHECKSUM_BYTES
    signed, signature = data[:end], bytes(data[end:-_CHECKSUM_BYTES])
    if (key := base64.b64encode(signed[-_KEY_BYTES:]).decode()) not in public_keys:
        raise FormatError(f"names the signer {key}, which is not in STOKER_PUBLIC_KEY")
    if not signing.is_vouched("bundle", hashlib.sha256(signed).digest(), signature, [key]):
        raise FormatError("was altered after it was signed")
    return data


def _parse(data: memoryview) -> Contents:
    start = 8 + int.from_bytes(data[:8], "little")
    if data[8] != ord("{"):
        raise FormatError("is not a stoker bundle")
    if start > MAX_HEADER + 8:
        raise FormatError(f"is oversized: its header claims more than {MAX_HEADER} bytes")
    if start > len(data):
        raise FormatError("is truncated: its header is incomplete")
    header = _decode(bytes(data[8:start]), dict[str, _Entry])
    text = header.pop("__metadata__", _Entry()).stoker
    if not text:
        raise FormatError("is a safetensors file, but not a stoker bundle")
    if (version := _decode(text, _Versioned).version) != VERSION:
        advice = "; upgrade stoker" if version > VERSION else ""
        raise FormatError(f"has format version {version}, and this stoker reads {VERSION}{advice}")
    size = start + max((entry.data_offsets[1] for entry in header.values()), default=0)
    if size != len(data):
        fault = "truncated" if size > len(data) else "oversized"
        raise FormatError(f"is {fault}: it has {len(data):,} bytes, and should have {size:,}")
    if xxhash.xxh3_128_digest(data[:-_CHECKSUM_BYTES]) != data[-_CHECKSUM_BYTES:]:
        raise FormatError("is corrupt or was altered: its checksum does not match")
    metadata = _decode(text, _Metadata)
    entries = {
        name: data[start + entry.data_offsets[0] : start + entry.data_offsets[1]]
        for name, entry in header.items()
        if name not in (_CHECKSUM, _SIGNATURE) and not name.startswith("stoker/padding/")
    }
    _check_views(metadata.views, entries)
    return Contents(metadata.manifest, metadata.views, entries, _SIGNATURE in header)


def _decode(text: str | bytes, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise FormatError(f"is corrupt or was altered: {str(error)[:200]}") from None


def _check_views(views: Mapping[str, View], entries: Mapping[str, memoryview]) -> None:
    for name, view in views.items():
        known = view.entry in entries and view.dtype in DTYPES
        last = view.offset + sum((size - 1) * step for size, step in zip(view.sizes, view.strides))
        inside = known and (
            0 in view.sizes or (last + 1) * DTYPES[view.dtype][0] <= len(entries[view.entry])
        )
        if not inside or len(view.sizes) != len(view.strides):
            raise FormatError(f"is malformed: the weight {name!r:.80} lies outside its storage")
