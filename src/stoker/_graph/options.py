"""The options that shape native code. Client and server check them with the same function."""

from collections.abc import Mapping, Sequence

from stoker._errors import SettingError

Value = bool | int | str

# Each target, with the most variants that one key may have for one platform.
TARGETS = {"inductor": 8}
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def normalise(given: Mapping[str, object], also: Sequence[str] = ()) -> dict[str, Value]:
    """Check options and drop those that change nothing, so that equal builds have equal keys."""
    for name, value in given.items():
        if name != "mode":
            choices = ", ".join((*also, "mode"))
            raise SettingError(f"unknown option {str(name)[:80]!r}; the choices are {choices}")
        if value not in MODES:
            raise SettingError(f"mode is {str(value)[:80]!r}; the choices are {', '.join(MODES)}")
    return {}
