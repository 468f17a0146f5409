"""Predicts graphs for a running program, which has them on standard input, as MessagePack."""

import sys
from pathlib import Path

from stoker._errors import describe
from stoker._graph import codec
from stoker._hardware import catalogue
from stoker._predict import estimate, graphs
from stoker._report.stats import GraphPrediction
from stoker._supply.predictions import Answer, Questions


def answer(encoded: bytes, symbols: tuple[int, ...], questions: Questions) -> Answer:
    try:
        trace, found = graphs.trace(codec.decode(encoded), symbols), []
        for name in questions.hardware:
            p = estimate.estimate(trace, catalogue.find(name, Path(questions.home)), compiled=True)
            figures = (p.seconds, p.low, p.high, p.peak_bytes, p.fits, p.extrapolated)
            found.append(GraphPrediction(p.hardware, *figures))
        return Answer(tuple(found))
    except Exception as error:
        return Answer((), describe(error))


if __name__ == "__main__":
    asked = codec.unpack(sys.stdin.buffer.read(), Questions, "questions")
    sys.stdout.buffer.write(codec.pack([answer(*graph, asked) for graph in asked.graphs]))
