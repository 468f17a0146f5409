"""A device from its datasheet, as a few lines of TOML."""

import difflib
import tomllib
from typing import Annotated, Any, Literal

import msgspec

from stoker._errors import FormatError, SettingError
from stoker._hardware.device import Device
from stoker._units import parse_size

_Figure = Annotated[float, msgspec.Meta(ge=1e-4, le=1e6)]
# What a sheet cannot know. An eager operator costs about this on a current server's core.
_LAUNCH_SECONDS = 8e-6
_FAULT_SECONDS = 2.5e-10
_TFLOPS_A_WATT = 1.2


class Sheet(msgspec.Struct):
    memory: str
    bandwidth_gb_per_s: _Figure
    float32_tflops: _Figure
    name: str = ""
    kind: Literal["cpu", "gpu"] = "gpu"
    float16_tflops: _Figure | None = None
    tf32_tflops: _Figure | None = None
    float64_tflops: _Figure | None = None
    int8_tops: _Figure | None = None
    cache: str = "32MiB"
    cores: _Figure | None = None
    clock_ghz: _Figure = 1.8
    watts: _Figure | None = None


def parse(text: str, name: str) -> Device:
    try:
        return device_of(tomllib.loads(text), name)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FormatError(f"it is not valid TOML: {error}") from None


def device_of(fields: dict[str, Any], name: str) -> Device:
    fields = {key.lower().replace("-", "_"): value for key, value in fields.items()}
    if isinstance(fields.get("kind"), str):
        fields["kind"] = fields["kind"].strip().lower()
    known = Sheet.__struct_fields__
    for key in fields.keys() - known:
        near = difflib.get_close_matches(key, known, 1)
        hint = f"did you mean {near[0]}?" if near else f"the fields are {', '.join(known)}"
        raise FormatError(f"{key!r:.80} is not a field; {hint}")
    try:
        sheet = msgspec.convert(fields, Sheet, strict=False)
        memory, cache = parse_size("memory", sheet.memory), parse_size("cache", sheet.cache)
    except (msgspec.ValidationError, SettingError) as error:
        raise FormatError(str(error).replace("`$.", "`")) from None
    if memory < 10**6:
        raise FormatError(f'memory is {memory} bytes; give its unit, as in "24GB"')
    single, on_gpu = sheet.float32_tflops, sheet.kind == "gpu"
    half = sheet.float16_tflops or single
    peaks = {
        **{"float32": single, "tf32": sheet.tf32_tflops or single},
        **{"float16": half, "bfloat16": half, "int8": sheet.int8_tops or half},
        "float64": sheet.float64_tflops or single / (32 if on_gpu else 2),
    }
    if sheet.watts and on_gpu:
        # Its clock drops until it keeps to its power limit.
        kept = min(sheet.watts * _TFLOPS_A_WATT / half, 1)
        peaks = {dtype: peak * (1 if dtype == "float32" else kept) for dtype, peak in peaks.items()}
    # A GPU's multiprocessor usually does 256 float32 FLOPs a cycle, and a CPU's core 32.
    cores = sheet.cores or single * 1e3 / sheet.clock_ghz / (256 if on_gpu else 32)
    return Device(
        sheet.name or name,
        sheet.kind,
        {dtype: peak * 1e12 for dtype, peak in peaks.items()},
        vector=cores * sheet.clock_ghz * 128e9 if on_gpu else single * 1e12 / 2,
        bandwidth=sheet.bandwidth_gb_per_s * 1e9,
        memory=memory,
        cache=cache,
        cores=cores,
        launch=_LAUNCH_SECONDS,
        fault=0 if on_gpu else _FAULT_SECONDS,
    )
