"""The C++ files, and which of them a graph's code is linked with."""

from pathlib import Path

from stoker._kernels.formats.table import FORMATS

ROOT = Path(__file__).parent
# By the names under which they include each other.
SOURCES = {
    str(path.relative_to(ROOT)): path
    for path in sorted(ROOT.glob("*/*"))
    if path.suffix in (".h", ".cpp")
}
# The width of a packed panel, as in arch/x86.h. Passes use the kernels on these platforms.
PANELS = {"x86-64-v3": 16, "x86-64-v4": 32}
PRODUCT, ROUNDED = ("epilogue", "panels", "product"), ("narrow", "pack", "rounded")
# A file is compiled when a graph first needs it.
_FILES = {
    "linear": ("linear", *PRODUCT),
    "experts": ("linear", *PRODUCT),
    "batched": ("linear", *PRODUCT),
    "turn": ("turn", "panels"),
    "convolve": ("convolve", "images", "winograd", *PRODUCT),
    "depthwise": ("depthwise", *PRODUCT),
    "overlap": ("overlap", "epilogue"),
    "enlarge": ("enlarge", "epilogue"),
    "filter_gradient": ("filter_gradient", "images", *PRODUCT),
    "layer_norm": ("norms", "epilogue"),
    "group_norm": ("norms", "epilogue"),
    "attend": ("attention", "attention_lanes", "decoding", *PRODUCT),
    "attend_backward": ("attention_backward", *PRODUCT),
    "recur": ("recurrent", *PRODUCT),
}


def constant(name: str) -> str:
    """The C++ for a format or an activation, such as "leaky_relu"."""
    return f"stoker::k{name.title().replace('_', '')}"


def needed_by(code: str, packs: bool) -> list[str]:
    """The files, without folder and suffix, whose objects this generated code needs."""
    names = {name for op, files in _FILES.items() if f"stoker::{op}(" in code for name in files}
    is_rounded = any(constant(name) in code for name in FORMATS if name != "float32")
    names.update(("pack", "panels") * packs, ROUNDED * is_rounded)
    return sorted(names)
