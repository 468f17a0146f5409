"""What a prediction knows of a device. As JSON, this is the profile that users keep."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from stoker._errors import FormatError
from stoker._protocol.messages import from_json

VERSION = 1
Positive = Annotated[float, Meta(ge=1e-15, le=1e20)]
Amount = Annotated[float, Meta(ge=0, le=1e20)]


class Curve(Struct, frozen=True):
    """How near one kind of kernel comes to the peaks. `_predict/roofline.py` has the formula."""

    # Seconds that the smallest kernel takes.
    fixed: Positive = 2e-6
    # Shares of the peak rate and of the bandwidth, and the further share for weights.
    compute: Positive = 0.7
    memory: Positive = 0.8
    weights: Positive = 1.0
    # Bytes from the cache for each simple operation, and how many times its size seems to fit.
    cached: Positive = 0.12
    reach: Positive = 1.0
    # The sizes at which the rate is halved: of each dimension, and of results for each core.
    rows: Positive = 1.0
    columns: Positive = 1.0
    depth: Positive = 1.0
    grid: Positive = 100.0
    # Near 0, computing and moving data take turns. At 10, only the slower one counts.
    overlap: Annotated[float, Meta(ge=1e-3, le=20)] = 2.0
    # The fit's error, as the root mean square of the logarithm of a ratio.
    spread: Annotated[float, Meta(ge=0, le=5)] = 0.3


class Device(Struct, frozen=True, omit_defaults=True):
    name: str
    kind: Literal["cpu", "gpu"]
    # FLOP/s of matrix products by dtype, with "tf32" for a GPU's float32 convolutions.
    peaks: dict[str, Positive]
    # Simple operations a second, for everything that is not a matrix product.
    vector: Positive
    # Bytes a second, bytes of memory, and bytes of the last cache.
    bandwidth: Positive
    memory: Positive
    cache: Positive
    cores: Positive
    # The host's seconds for each eager operator.
    launch: Amount
    # Seconds for each byte of an allocation that the C library does not recycle.
    fault: Amount = 0.0
    # By "eager float32 convolution" and the like. These were measured on this very device,
    curves: dict[str, Curve] = {}
    # and these on another.
    borrowed: dict[str, Curve] = {}
    # If given, the only operators that `curves` were measured with.
    operators: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if "float32" not in self.peaks:
            raise ValueError("a device needs a float32 peak")


class _Versioned(Struct):
    version: int


class _Profile(_Versioned):
    device: Device


def encode(device: Device) -> bytes:
    return msgspec.json.encode(_Profile(VERSION, device)).replace(b"},", b"},\n") + b"\n"


def decode(data: bytes) -> Device:
    if (version := from_json(data, _Versioned).version) != VERSION:
        raise FormatError(f"it has format version {version}; this stoker reads {VERSION}")
    return from_json(data, _Profile).device
