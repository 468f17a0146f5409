"""The whole route for a GPU, up to the launch of a kernel, on the oldest and the newest torch."""

import subprocess
from pathlib import Path

import pytest

from stoker._torch import versions

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


@pytest.mark.slow
# Each picks another kernel for attention. The programs are built for both capabilities.
@pytest.mark.parametrize(
    ("torch", "capability"), [(versions.OLDEST, "8.0"), (versions.NEWEST, "9.0")], ids=str
)
def test_with_a_cuda_build_of_torch(torch, capability):
    setup = [ROOT / "scripts/setup-torch", "{}.{}".format(*torch)]
    python = Path(subprocess.check_output(setup, text=True).splitlines()[-1]) / "bin/python"
    # With a handler for its log, torch spells out all that it traces.
    tests = [
        "-m",
        "pytest",
        "--noconftest",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:logging",
        HERE / "on_standin.py",
    ]
    command = [python, HERE / "standin.py", capability, *tests]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
