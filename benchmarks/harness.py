"""Fresh processes, a real server, and tables."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import results


class Lab:
    """A scratch folder, and a server that is warm but whose store starts empty."""

    def __init__(self, folder: Path, url: str) -> None:
        self.folder, self.url = folder, url

    def fresh(self) -> str:
        return tempfile.mkdtemp(dir=self.folder)

    def empty_the_server(self) -> None:
        for record in self.folder.glob("server/store/keys/*/*"):
            record.unlink()

    def environment(self, **env: str) -> dict[str, str]:
        """Its stores and torch's caches are empty unless `env` names used ones."""
        empty = {"STOKER_HOME": self.fresh(), "TORCHINDUCTOR_CACHE_DIR": self.fresh()}
        return {**os.environ, "STOKER_SERVER": self.url, **empty, **env}

    def run(self, module: str, *args: str) -> None:
        """A part that prints its own tables."""
        subprocess.run([sys.executable, "-m", module, *args], env=self.environment(), check=True)

    def probe(self, function: str, *args: object, **env: str) -> Any:
        """The result of a function of benchmarks.probes, or of "MODULE.FUNCTION", in a new
        process."""
        module, _, function = function.rpartition(".")
        done = subprocess.run(
            [sys.executable, "-m", f"benchmarks.{module or 'probes'}", function, json.dumps(args)],
            env=self.environment(**env),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"{function}{args} failed:\n{done.stderr[-3000:]}")
        print(
            f"{function}{args}: {done.stdout.splitlines()[-1][:1500]}", file=sys.stderr, flush=True
        )
        return json.loads(done.stdout.splitlines()[-1])


@contextlib.contextmanager
def laboratory(*flags: str, **env: str) -> Iterator[Lab]:
    with (
        tempfile.TemporaryDirectory() as name,
        subprocess.Popen(
            [sys.executable, "-m", "stoker", "serve", "--port", "0", *flags],
            env={**os.environ, "STOKER_HOME": f"{name}/server", **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as server,
    ):
        try:
            lab = Lab(Path(name), server.stdout.readline().split()[-1])
            lab.probe("warm_the_compilers", **env)
            yield lab
        finally:
            server.terminate()


def median(runs: Sequence[dict[str, float]], name: str) -> float:
    return statistics.median(run[name] for run in runs)


def spread(runs: Sequence[dict[str, float]], name: str, digits: int = 2) -> str:
    """The median, with the least and the most."""
    values, text = [run[name] for run in runs], f"{median(runs, name):.{digits}f}"
    return f"{text} ({min(values):.{digits}f}-{max(values):.{digits}f})" if runs[1:] else text


def quartiles(times: dict[str, list[float]], digits: int = 1) -> dict[str, str]:
    """The median, and half the distance between the quartiles."""
    return {
        name: f"{mid:.{digits}f}" + f" ±{(high - low) / 2:.{digits}f}" * (high > low)
        for name, (low, mid, high) in times.items()
    }


def speed_up(times: dict[str, list[float]]) -> dict[str, str]:
    """Over the faster of eager and stock."""
    best = min(times["eager"][1], times["stock"][1])
    return {"speed-up": f"{best / times['stoker.compile'][1]:.2f}x"}


def table(title: str, rows: Sequence[results.Row], name: str | None = None) -> None:
    """With a name, it is also kept among the results."""
    print(f"\n{title}\n\n{results.markdown(rows)}", flush=True)
    if name and not os.environ.get("BENCH_DRY"):
        results.keep(name, rows)
