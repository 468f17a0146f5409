"""Finding a device: built in, calibrated here, or described in a file."""

import functools
import os
import re
import tomllib
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stoker._errors import FormatError, SettingError
from stoker._hardware import sheets
from stoker._hardware.device import Curve, Device, decode
from stoker._paths import read_typed

DATA = Path(__file__).with_name("data")
# The fit to all built-in GPUs at once, which serves any other.
ANY_GPU = "any"
_SPELLINGS = {
    "A100-80GB": ("A100", "A100-80", "A100-SXM", "A100-SXM4-80GB"),
    "H100": ("H100-80GB", "H100-SXM", "H100-80GB-HBM3"),
}


class Fits(msgspec.Struct):
    credit: str
    operators: tuple[str, ...]
    curves: dict[str, dict[str, Curve]]


def find(hardware: str | os.PathLike[str], home: Path) -> Device:
    """By name, or from a profile in JSON or a datasheet in TOML."""
    if not isinstance(hardware, str | os.PathLike):
        raise SettingError(f"hardware is {hardware!r:.80}; give a name or a file's path")
    given = os.fspath(hardware).strip()
    if os.path.splitext(given)[1].lower() in (".json", ".toml") or os.sep in given:
        return _read(Path(given).expanduser())
    profiles = sorted((home / "profiles").glob("*.json"))
    for path in profiles:
        if _plain(given) == _plain(path.stem):
            return _read(path)
    if sheet := datasheet_of(given):
        return _built_in(sheet.name)
    choices = ", ".join([*datasheets(), *(path.stem for path in profiles)])
    raise SettingError(
        f"the hardware {given!r:.80} is unknown; the choices are {choices}, or a TOML file"
    )


def calibrated(name: str, home: Path, command: str) -> Device:
    if not profile_path(name, home).exists():
        raise SettingError(
            f"{name} has no profile in {home}; run `{command}`, which takes under two minutes,"
            f" or name other hardware: {', '.join(datasheets())}"
        )
    return _read(profile_path(name, home))


def profile_path(name: str, home: Path) -> Path:
    return home / "profiles" / f"{'-'.join(re.findall('[a-z0-9]+', name.lower()))}.json"


def cpu_name(threads: int) -> str:
    """A profile holds for one processor and one count of threads."""
    try:
        found = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        found = None
    model = re.sub(r"\((R|TM)\)| \d+-Core| Processor| CPU| @.*", "", found[1]) if found else "CPU"
    return f"{model.strip()}, {threads} thread{'s' * (threads > 1)}"


@functools.cache
def datasheets() -> dict[str, Device]:
    listed = tomllib.loads((DATA / "gpus.toml").read_text())
    return {name: sheets.device_of(fields, name) for name, fields in listed.items()}


@functools.cache
def _built_in(name: str) -> Device:
    fits = _fits()
    return replace(datasheets()[name], curves=fits.curves[name], operators=fits.operators)


def _read(path: Path) -> Device:
    text = read_typed(path, "the hardware file")
    try:
        if text.lstrip().startswith("{"):
            return decode(text.encode())
        device = sheets.parse(text, path.stem)
    except FormatError as error:
        raise SettingError(f"{path} does not describe a device: {error}") from None
    borrowed = _fits().curves[ANY_GPU] if device.kind == "gpu" else _reference_cpu()
    return replace(device, borrowed=borrowed)


@functools.cache
def _fits() -> Fits:
    return msgspec.json.decode((DATA / "fits.json").read_bytes(), type=Fits)


@functools.cache
def _reference_cpu() -> dict[str, Curve]:
    """The curves of a CPU that `stoker calibrate` was run on, as shares of its peaks."""
    return decode((DATA / "cpu.json").read_bytes()).curves


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower()).removeprefix("nvidia")


def datasheet_of(name: str) -> Device | None:
    for own, device in datasheets().items():
        if _plain(name) in map(_plain, (own, *_SPELLINGS.get(own, ()))):
            return device
    return None
