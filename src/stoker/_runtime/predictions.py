"""STOKER_PREDICT. Following a graph would hold the GIL, so another process does it."""

import os
import subprocess
import sys
import threading
from collections.abc import Sequence

import msgspec

from stoker._errors import StokerError, describe
from stoker._graph import codec
from stoker._runtime.registry import Entry, registry
from stoker._runtime.stats import GraphPrediction, State
from stoker._settings import Settings

_SECONDS = 900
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


class _Predictor(Entry):
    """One process at a time, for all the graphs that have come meanwhile."""

    def __init__(self, home: str, hardware: tuple[str, ...]) -> None:
        super().__init__("predictions", strict=False)
        self.home, self.hardware = home, hardware
        self.waiting: list[tuple[Entry, bytes, tuple[int, ...]]] = []
        self._thread: threading.Thread | None = None

    @property
    def state(self) -> State:
        return "pending" if self.waiting else "native"

    @property
    def listed(self) -> bool:
        return False

    def resume(self) -> None:
        if self.waiting and self._thread is None:
            self._thread = threading.Thread(target=self._work, name="stoker-predict", daemon=True)
            self._thread.start()

    def after_fork(self) -> None:
        self._thread = None

    def _work(self) -> None:
        while True:
            with registry.changed:
                if not (batch := list(self.waiting)):
                    self._thread = None
                    return
            answers = self._ask([(encoded, symbols) for _, encoded, symbols in batch])
            with registry.changed:
                for (entry, _, _), answer in zip(batch, answers):
                    entry.predictions = answer.predictions
                    if reason := answer.reason:
                        registry.failed(reason, f"{entry.name} has no prediction: {reason}")
                del self.waiting[: len(batch)]
                registry.changed.notify_all()

    def _ask(self, graphs: list[tuple[bytes, tuple[int, ...]]]) -> Sequence[Answer]:
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-c", _CHILD],
                input=codec.pack(Questions(self.home, self.hardware, graphs)),
                env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
                capture_output=True,
                timeout=_SECONDS,
            )
            if done.returncode:
                raise StokerError(
                    f"its process ended: {done.stderr[-300:].decode(errors='replace')}"
                )
            return codec.unpack(done.stdout, list[Answer], "answer")
        except (OSError, subprocess.SubprocessError, StokerError) as error:
            return [Answer((), describe(error))] * len(graphs)


def ask(entry: Entry, encoded: bytes, symbols: tuple[int, ...], settings: Settings) -> None:
    """Have `entry.predictions` filled in. The caller holds `registry.changed`."""
    identity = (str(settings.home), settings.predict)
    predictor = registry.entries.setdefault(identity, _Predictor(*identity))
    assert isinstance(predictor, _Predictor)
    predictor.waiting.append((entry, encoded, symbols))
    predictor.resume()
