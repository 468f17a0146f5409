"""STOKER_PREDICT. Following a graph would hold the GIL, so another process does it."""

import os
import subprocess
import sys
from collections.abc import Sequence

import msgspec

from stoker._background.tasks import Task, runner
from stoker._errors import StokerError, describe
from stoker._graph import codec
from stoker._log import failed
from stoker._report.ledger import Row
from stoker._report.stats import GraphPrediction
from stoker._settings import Settings

_SECONDS = 900
_lock = runner.lock()
_CHILD = (
    "import os, runpy; os.nice(19); runpy.run_module('stoker._predict.child', None, '__main__')"
)


class Questions(msgspec.Struct):
    home: str
    hardware: tuple[str, ...]
    # Each with the values of its symbols.
    graphs: list[tuple[bytes, tuple[int, ...]]]


class Answer(msgspec.Struct):
    predictions: tuple[GraphPrediction, ...]
    reason: str | None = None


class _Batch(Task):
    """One process at a time, for all the graphs that have come meanwhile."""

    def __init__(self, home: str, hardware: tuple[str, ...]) -> None:
        super().__init__((home, hardware), None, self._predict, "its time is being predicted")
        self.home, self.hardware = home, hardware
        self.graphs: list[tuple[Row, bytes, tuple[int, ...]]] = []

    def _predict(self) -> None:
        with _lock:
            graphs = [(encoded, symbols) for _, encoded, symbols in self.graphs]
        with runner.blocked():
            answers = _ask(Questions(self.home, self.hardware, graphs))
        for (row, _, _), answer in zip(self.graphs, answers):
            row.predictions = answer.predictions
            if reason := answer.reason:
                failed(reason, f"{row.name} has no prediction: {reason}")


def ask(row: Row, encoded: bytes, symbols: tuple[int, ...], settings: Settings) -> None:
    """Have `row.predictions` filled in."""
    new = _Batch(str(settings.home), settings.predict)
    with _lock:
        waiting = (t for t in runner.tasks if t.lane == new.lane and not t.running and not t.done)
        batch = next(waiting, new)
        assert isinstance(batch, _Batch)
        batch.graphs.append((row, encoded, symbols))
        runner.add(batch)


def _ask(questions: Questions) -> Sequence[Answer]:
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _CHILD],
            input=codec.pack(questions),
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
            capture_output=True,
            timeout=_SECONDS,
        )
        if done.returncode:
            raise StokerError(f"its process ended: {done.stderr[-300:].decode(errors='replace')}")
        return codec.unpack(done.stdout, list[Answer], "answer")
    except (OSError, subprocess.SubprocessError, StokerError) as error:
        return [Answer((), describe(error))] * len(questions.graphs)
