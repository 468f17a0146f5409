"""The kernels for VNNI and BF16, on a CPU that may have neither."""

from pathlib import Path

from stoker._kernels.library import PANELS
from stoker._protocol import platform


def compiler(folder: Path) -> str:
    """A CXX for a server. Its rounded products take the portable stand-ins of the instructions."""
    lanes = f"-DSTOKER_LANES={PANELS[platform.host_platforms()[0]] // 2}"
    pretend = "sed -i 's/return false/return true/' arch/portable.h"
    path = folder / "cxx"
    path.write_text(f"""#!/bin/sh
[ "$1" = --version ] && echo emulating
case "$*" in *rounded.cpp*) {pretend}; set -- "$@" {lanes};; esac
exec g++ "$@"
""")
    path.chmod(0o755)
    return str(path)
