"""Installed outside the checkout, stoker does the main job."""

import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
JOB = """
import sys, torch
f, x = torch.compile(lambda x: x.sin() + 1, backend="stoker"), torch.randn(9)
f(x)
import stoker
assert stoker.__file__.startswith(sys.prefix), stoker.__file__
assert stoker.wait(300), stoker.stats()
torch.testing.assert_close(f(x), x.sin() + 1)
print(stoker.stats().native_calls)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job(source, tmp_path):
    def run(*command):
        env = {**os.environ, "STOKER_SERVER": ""}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        wanted = next(tmp_path.glob("*.whl"))
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wanted)
    # The dependencies are borrowed. A path file's folder is not searched for further path files,
    # so the editable install stays out.
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    try:
        assert run(python, "-c", JOB) == "1\n"
    finally:
        assert "has stopped" in run(tmp_path / "env/bin/stoker", "stop")
