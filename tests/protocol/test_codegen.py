"""Stores would go on serving old code if what makes code changed and `key.CODEGEN` did not."""

import hashlib
import re
from pathlib import Path

import stoker
from stoker._protocol import key

PACKAGE = Path(stoker.__file__).parent
# The digest of the sources that each number stands for. Add a line; never edit a released one.
SOURCES = {
    3: "12e6453ed2993457",
    4: "6dfdfdb2f2d48ffd",
    5: "92e52abea55400ea",
    6: "bf2f521ce6525901",
    7: "23181216558da5f1",
    8: "e5d212efc67acc02",
    9: "6c6c02e078f1fe5d",
}
ONLY_IN_CLIENTS = ("load", "libraries", "cuda", "replay", "tracing")


def digest():
    """Of all that a worker builds with. Comments and blank lines do not count."""
    folders = ("_kernels", "_targets", "_torch/inductor", "_torch/recurrent")
    files = [path for folder in folders for path in (PACKAGE / folder).rglob("*.*")]
    files += [PACKAGE / f"_fx/{name}.py" for name in ("interpret", "names")]
    files += [
        PACKAGE / f"_torch/{name}.py" for name in ("fakes", "lost_checks", "switches", "symbols")
    ]
    lines = [
        line
        for path in sorted(files)
        if path.suffix in (".py", ".cpp", ".h") and path.stem not in ONLY_IN_CLIENTS
        for line in path.read_text().splitlines()
        if not re.match(r"\s*(# |//|$)", line)
    ]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def test_codegen_is_raised_with_the_code_that_it_stands_for():
    assert max(SOURCES) == key.CODEGEN
    assert digest() == SOURCES[key.CODEGEN], (
        f"the compiler's sources have changed: raise key.CODEGEN, and record {digest()!r} for it"
    )
