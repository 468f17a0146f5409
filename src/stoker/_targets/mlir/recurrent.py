"""Rules for packed sequences, padded to their batch's size, and for RNNs as masked loops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stoker._targets import sequences
from stoker._targets.mlir.indexing import take
from stoker._targets.mlir.primitives import Value
from stoker._targets.mlir.recorder import Recorder, composite, depends_on_data
from stoker._torch.symbols import expression

composite("stoker.sized")(lambda _, count: sequences.sized(count))


def _bound(recorder: Recorder, size: Any, most: Any) -> None:
    if depends_on_data(size) and expression(size) not in recorder.bounds:
        recorder.bounds[expression(size)] = most
        places = recorder.add("iota", (), "int64", [most])
        # The true size has to fit into what it is padded to.
        last = recorder.add("reduce", [places], "int64", (), function="max", dims=[0])
        recorder.require(recorder.tensor(last) + 1 >= size)


@composite("stoker.pack")
def _pack(recorder: Recorder, x: Tensor, lengths: Tensor, rows: Any, steps: Any) -> Any:
    _bound(recorder, rows, x.shape[0] * x.shape[1])
    _bound(recorder, steps, x.shape[0])
    return sequences.pack(x, lengths, rows, steps)


@composite("stoker.pad")
def _pad(
    recorder: Recorder, data: Tensor, sizes: Tensor, batch: Any, length: Any, fill: float
) -> Any:
    _bound(recorder, length, sizes.shape[0])
    return sequences.pad(data, sizes, batch, length, fill)


def _as_rows(recorder: Recorder, x: Tensor) -> Tensor:
    """Time and batch as one dimension. Only time is padded, so the padding stays at the end."""
    sizes = [x.shape[0] * x.shape[1], x.shape[2]]
    return recorder.tensor(recorder.add("reshape", [recorder.value(x)], x.dtype, sizes))


@composite("stoker.rnn")
def _rnn(
    recorder: Recorder,
    x: Tensor,
    sizes: Tensor | None,
    h: Tensor,
    c: Tensor | None,
    weights: Sequence[Tensor],
    mode: str,
    bias: bool,
    bidirectional: bool,
) -> Any:
    batch, steps = h.shape[1], (x if sizes is None else sizes).shape[0]
    if sizes is None:
        live = torch.ones(steps, batch, dtype=torch.bool)
    else:
        sequences.check_descending(sizes)
        recorder.require((sizes.max() == batch) & (sizes.sum() == x.shape[0]))
        live = (torch.arange(batch) < sizes[:, None]) & (torch.arange(steps) < steps)[:, None]
        starts = sizes.cumsum(0) - sizes
        x_rows, x = x.shape[0], take(recorder, x, 0, starts[:, None] + torch.arange(batch))
    each, found = len(weights) // (1 + bidirectional), []
    for direction in range(1 + bidirectional):
        own = weights[direction * each : (direction + 1) * each]
        states = [h[direction], *([] if c is None else [c[direction]])]
        found.append(_direction(recorder, x, live, states, own, mode, bias, bool(direction)))
    out, *finals = (torch.stack(parts, 2 * (at == 0)) for at, parts in enumerate(zip(*found)))
    out = out.flatten(2)
    if sizes is not None:
        row = torch.arange(x_rows)
        step = torch.searchsorted(starts + sizes, row, right=True)
        out = take(
            recorder,
            _as_rows(recorder, out),
            0,
            step * batch + row - take(recorder, starts, 0, step),
        )
    return out, *finals, *([x.new_empty(0)] if c is None else [])


def _direction(
    recorder: Recorder,
    x: Tensor,
    live: Tensor,
    states: list[Tensor],
    weights: Sequence[Tensor],
    mode: str,
    bias: bool,
    backwards: bool,
) -> list[Tensor]:
    """The output, then the last states. A sequence keeps its state where it has no step."""
    projection = weights[2 + 2 * bias :]
    rows = functional.linear(_as_rows(recorder, x), weights[0], weights[2] if bias else None)
    sizes = [*x.shape[:2], rows.shape[1]]
    inputs = recorder.tensor(recorder.add("reshape", [recorder.value(rows)], x.dtype, sizes))
    # Turned here, so that it is not turned at every step.
    recurrent = weights[1].t()

    def step(index: Value, out: Tensor, *old: Tensor) -> list[Tensor]:
        kept = old[0] @ recurrent + weights[3] if bias else old[0] @ recurrent
        new = _cell(mode, recorder.row(inputs, index), kept, *old)
        if projection:
            new[0] = functional.linear(new[0], projection[0])
        mask = recorder.row(live, index)[:, None]
        new = [torch.where(mask, *pair) for pair in zip(new, old)]
        return [recorder.update(out, new[0], index), *new]

    first = [x.new_zeros((*x.shape[:2], states[0].shape[1])), *states]
    return recorder.loop(x.shape[0], first, step, backwards)


def _cell(mode: str, given: Tensor, kept: Tensor, h: Tensor, *c: Tensor) -> list[Tensor]:
    if mode == "LSTM":
        enter, forget, fresh, leave = (given + kept).chunk(4, 1)
        memory = forget.sigmoid() * c[0] + enter.sigmoid() * fresh.tanh()
        return [leave.sigmoid() * memory.tanh(), memory]
    if mode == "GRU":
        (reset, keep, _), own, old = (given + kept).chunk(3, 1), given.chunk(3, 1), kept.chunk(3, 1)
        fresh = (own[2] + reset.sigmoid() * old[2]).tanh()
        return [(h - fresh) * keep.sigmoid() + fresh]
    return [(given + kept).tanh() if mode == "RNN_TANH" else (given + kept).relu()]
