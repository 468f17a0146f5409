"""STOKER_PREDICT. Following a graph would hold the GIL, so another process does it."""

import socket
from collections.abc import Sequence

import msgspec

from stoker._background import forking
from stoker._background.tasks import Task, runner
from stoker._errors import StokerError, describe
from stoker._graph import codec
from stoker._log import failed
from stoker._report.ledger import Row
from stoker._report.stats import GraphPrediction
from stoker._settings import Settings

_SECONDS = 900
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
_lock = runner.lock()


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
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as stream:
            with theirs:
                streams = (theirs.fileno(), theirs.fileno(), None)
                forking.detached("stoker._predict.child", "", streams, _ENVIRONMENT)
            ours.settimeout(_SECONDS)
            ours.sendall(codec.pack(questions), socket.MSG_NOSIGNAL)
            ours.shutdown(socket.SHUT_WR)
            if not (answer := stream.read()):
                raise StokerError("its process ended without an answer")
        return codec.unpack(answer, list[Answer], "answer")
    except (OSError, StokerError) as error:
        return [Answer((), describe(error))] * len(questions.graphs)
