"""The options that shape native code. Client and server check them with the same function."""

from collections.abc import Mapping, Sequence

from stoker._errors import SettingError

Value = bool | int | str

# Each target, with the most variants that one key may have for one platform.
TARGETS = {"inductor": 8, "iree": 8, "xla": 256}
# Kernels are always chosen by measuring, and the client records CUDA graphs, so all build the same.
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# Inductor's options that are passed on to it, with their defaults.
INDUCTOR: dict[str, Value] = {
    "aggressive_fusion": False,
    "epilogue_fusion": True,
    "layout_optimization": True,
    "max_fusion_size": 64,
    "pattern_matcher": True,
    "shape_padding": True,
}
# Inductor's options that ask for what stoker does anyway, or that tune only a GPU's kernels.
_WITHOUT_EFFECT = (
    "coordinate_descent_tuning",
    "cpp_wrapper",
    "fallback_random",
    "fx_graph_cache",
    "max_autotune",
    "max_autotune_gemm",
    "triton.cudagraphs",
)
# What products may be rounded to, from the most bits to the fewest.
PRECISIONS = ("full", "bfloat16", "int8", "int4")
_SPELLINGS = {"float32": "full", "fp32": "full", "bf16": "bfloat16"}
_DEFAULTS = {"freeze": False, **INDUCTOR}
_MOST = 1024


def normalise(given: Mapping[str, object], also: Sequence[str] = ()) -> dict[str, Value]:
    """Check options and drop those that change nothing, so that equal builds have equal keys."""
    chosen: dict[str, Value] = {}
    for spelled, value in given.items():
        # torch.compile takes dashes too, and Inductor calls `freeze` freezing.
        name = "freeze" if spelled == "freezing" else str(spelled).replace("-", "_")
        if name == "mode":
            if value not in MODES:
                raise SettingError(f"mode is {value!r:.80}; the choices are {', '.join(MODES)}")
        elif name == "precision":
            if (least := precision("option 'precision'", value)) != "full":
                chosen[name] = least
        elif name in _DEFAULTS or name in _WITHOUT_EFFECT:
            default = _DEFAULTS.get(name, False)
            checked = _checked(name, value, type(default))
            if name in _DEFAULTS and checked != default:
                chosen[name] = checked
        else:
            choices = ", ".join((*also, "mode", "precision", *_DEFAULTS, *_WITHOUT_EFFECT))
            raise SettingError(f"unknown option {spelled!r:.80}; the choices are {choices}")
    if "precision" in chosen:
        if refuses_freeze(given):
            raise SettingError(f"the precision {chosen['precision']} needs freeze, which is off")
        chosen["freeze"] = True
    return dict(sorted(chosen.items()))


def refuses_freeze(given: Mapping[str, object]) -> bool:
    return not given.get("freeze", given.get("freezing", True))


def precision(name: str, value: object) -> str:
    """Takes a name or a dtype."""
    spelled = str(value).strip().lower().removeprefix("torch.")
    if (found := _SPELLINGS.get(spelled, spelled)) not in PRECISIONS:
        raise SettingError(f"{name} is {value!r:.80}; the choices are {', '.join(PRECISIONS)}")
    return found


def _checked(name: str, value: object, kind: type) -> Value:
    if kind is bool and isinstance(value, int) and value in (0, 1):
        return bool(value)
    if kind is int and type(value) is int and 1 <= value <= _MOST:
        return value
    choices = "True and False" if kind is bool else f"1 to {_MOST}"
    raise SettingError(f"option {name!r} is {value!r:.80}; the choices are {choices}")
