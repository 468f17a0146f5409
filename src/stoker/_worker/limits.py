"""What a job may take, and what it may see of its worker's environment."""

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from stoker._errors import BuildError

# What Python, the compilers and the GPU's driver need, and the authorities that the worker reads at
# each new connection. Tokens and cloud keys are not among them.
_NEEDED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_[A-Z]+|TMPDIR|VIRTUAL_ENV|CONDA_(PREFIX|BUILD_SYSROOT)|CC|CXX"
    r"|PYTHON(PATH|HOME|USERBASE|NOUSERSITE|DONTWRITEBYTECODE|PYCACHEPREFIX)"
    r"|(LD_)?LIBRARY_PATH|CPATH|(C|CPLUS)_INCLUDE_PATH|GCC_EXEC_PREFIX|COMPILER_PATH"
    r"|CUDA_(HOME|PATH|VISIBLE_DEVICES|DEVICE_ORDER)|TRITON_[A-Z_]+_PATH|SSL_CERT_(FILE|DIR)"
)


@dataclass(frozen=True)
class Limits:
    seconds: float = 900
    memory: int = 8 * 10**9
    output: int = 10**9

    def check(self, pids: Sequence[int], folder: Path, seconds: float) -> None:
        """These are watched from outside. An address-space limit would count what torch and XLA
        only reserve, and would give each compiler process a share of its own."""
        if seconds > self.seconds:
            raise BuildError(f"the build timed out after {self.seconds:g} s", cause="timeout")
        if sum(map(_resident, pids)) > self.memory:
            reason = f"the build took more than its {self.memory / 1e6:,.0f} MB of memory"
            raise BuildError(reason, cause="memory")
        if _written(folder) > self.output:
            reason = f"the build wrote more than its {self.output / 1e6:g} MB of output"
            raise BuildError(reason, cause="output")


def scrub_environment() -> None:
    """For good, since the warm parent is started again if it dies. Read all secrets first."""
    for name in [name for name in os.environ if not _NEEDED.fullmatch(name)]:
        del os.environ[name]
    # multiprocessing hands these on, and a broker's URL may hold a password.
    del sys.argv[1:]


def _resident(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        job = psutil.Process(pid)
        for process in (job, *job.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def _written(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(f"{parent}/{name}").st_size
    return total
