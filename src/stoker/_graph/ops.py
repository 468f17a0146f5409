"""What a graph may name. The server resolves nothing outside these lists."""

import functools
import re
from pathlib import Path

DTYPES = frozenset(
    """bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64
    complex32 complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz
    float8_e5m2fnuz""".split()  # noqa: SIM905
)
FLOAT_DTYPES = frozenset({"float16", "bfloat16", "float32", "float64"})
DEVICES = frozenset({"cpu", "cuda"})
ENUMS = (
    DTYPES
    | DEVICES
    | {"strided", "contiguous_format", "preserve_format", "channels_last", "channels_last_3d"}
)
# torch's global switches, each with the values that it can have besides its default.
SWITCHES = {
    "deterministic": ("on", "warn"),
    **dict.fromkeys(("fill_memory", "fp16_reduction", "bf16_reduction"), ("off",)),
    **dict.fromkeys(("matmul", "conv", "rnn", "cuda_matmul"), ("tf32", "bf16")),
}

# Arithmetic on sizes and scalars, by module.
PYTHON = {
    "operator": """getitem add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge
        and_ or_ xor not_ lshift rshift""",
    "math": "trunc floor ceil",
    "builtins": "round",
    "torch": """sym_float sym_int sym_max sym_min sym_not sym_ite sym_sum _sym_sqrt _sym_log2
        _sym_cos _sym_cosh _sym_sin _sym_sinh _sym_tan _sym_tanh _sym_asin _sym_acos _sym_atan""",
}
PYTHON_OPS = frozenset(
    f"{module}.{name}" for module, names in PYTHON.items() for name in names.split()
)
CONTROL_FLOW = frozenset(
    f"higher_order.{name}" for name in ("cond", "while_loop", "while_loop_stack_output")
)
# These wrap another operator, and only the client runs them.
WRAPPERS = frozenset(
    f"higher_order.{name}"
    for name in (
        "auto_functionalized",
        "auto_functionalized_v2",
        "run_and_save_rng_state",
        "run_with_rng_state",
        "with_effects",
    )
)
# _torch/recurrent/operators.py defines these.
SCAN = "stoker.scan.default"
OWN = frozenset(
    f"stoker.{name}.default" for name in ("sized", "pack", "pad", "rnn", "rnn_backward", "scan")
)
_BUILT_IN = frozenset({"aten", "prims", "prim", "higher_order", "stoker", *PYTHON})
_CUSTOM = re.compile(r"(?:[A-Za-z_][A-Za-z0-9_]{0,127}\.){2}[A-Za-z_][A-Za-z0-9_]{0,127}")
# A string argument of a built-in operator picks a mode, such as "tanh" or "reflect". It can reach
# generated code, so it may hold nothing that ends a literal or starts a comment.
MODE_TEXT = re.compile(r"[A-Za-z0-9_ ,.>-]{0,128}")
KEYWORD = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")


@functools.cache
def tensor_ops() -> frozenset[str]:
    """The operators that only compute. scripts/list-ops writes the file of torch's."""
    rows = (row.split() for row in Path(__file__).with_name("ops.txt").read_text().splitlines())
    return OWN | {f"{packet}.{name}" for packet, *overloads in rows for name in overloads}


def is_opaque(name: str) -> bool:
    """Whether the operator is the client's own, which the server knows only by its results."""
    return name in WRAPPERS or (
        name.partition(".")[0] not in _BUILT_IN and _CUSTOM.fullmatch(name) is not None
    )


def is_allowed(name: str) -> bool:
    return name in tensor_ops() or name in PYTHON_OPS or name in CONTROL_FLOW or is_opaque(name)
