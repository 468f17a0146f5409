"""What a tracer runs in place of torch's RNN functions, which it cannot follow."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

import stoker._torch.recurrent.operators  # noqa: F401

FORWARDS: dict[type, Any] = {kind: kind.forward for kind in (nn.LSTM, nn.GRU, nn.RNN)}


def remember_batch(batch_sizes: Tensor, batch: Any) -> None:
    """A sorted PackedSequence has its batch size only as data, though the trace knew it."""
    vars(batch_sizes)["_stoker_batch"] = batch


def recall_batch(batch_sizes: Tensor) -> Any:
    return vars(batch_sizes).get("_stoker_batch")


def eager_forward(module: Any, input: Any, hx: Any) -> Any:
    return next(f for kind, f in FORWARDS.items() if isinstance(module, kind))(module, input, hx)


def _size(count: Any) -> Any:
    return torch.ops.stoker.sized(count).shape[0] if isinstance(count, Tensor) else count


def _known_batch(sequence: PackedSequence) -> Any:
    if sequence.sorted_indices is not None:
        return sequence.sorted_indices.shape[0]
    return recall_batch(sequence.batch_sizes)


def pack_padded_sequence(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    if isinstance(lengths, Tensor):
        lengths = lengths.to(torch.int64)
    else:
        lengths = torch.tensor(lengths, dtype=torch.int64)
    order = None
    if not enforce_sorted:
        lengths, order = torch.sort(lengths, descending=True)
        order = order.to(input.device)
        input = input.index_select(0 if batch_first else 1, order)
    x = input.transpose(0, 1) if batch_first else input
    data, batch_sizes = torch.ops.stoker.pack(
        x, lengths, _size(lengths.sum()), _size(lengths.max())
    )
    remember_batch(batch_sizes, x.shape[1])
    return PackedSequence(data, batch_sizes, order, None)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: Any = None,
) -> tuple[Tensor, Tensor]:
    data, batch_sizes, _, order = sequence
    batch = _known_batch(sequence)
    padded, lengths = torch.ops.stoker.pad(
        data,
        batch_sizes,
        _size(batch_sizes[0]) if batch is None else batch,
        batch_sizes.shape[0] if total_length is None else _size(total_length),
        padding_value,
    )
    if batch_first:
        padded = padded.transpose(0, 1)
    if order is None:
        return padded, lengths
    return padded.index_select(0 if batch_first else 1, order), lengths[order.cpu()]


def forward(self: Any, input: Any, hx: Any = None) -> Any:
    """For nn.LSTM, nn.GRU and nn.RNN. Anything irregular is left to eager, and to its errors."""
    packed, has_cell = isinstance(input, PackedSequence), self.mode == "LSTM"
    x, batch_sizes, order, back = input if packed else (input, None, None, None)
    weights = [getattr(self, name) for name in self._flat_weights_names]
    usual = x.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    shaped = x.dim() in ((2,) if packed else (2, 3)) and x.shape[-1] == self.input_size
    if not (usual and shaped and x.dtype == weights[0].dtype):
        return eager_forward(self, input, hx)

    states = None if hx is None else [hx[0], hx[1]] if has_cell else [hx]
    single = not packed and x.dim() == 2
    if states is not None and any(state.dim() != (2 if single else 3) for state in states):
        return eager_forward(self, input, hx)
    if single:
        x = x.unsqueeze(1)
        states = None if states is None else [state.unsqueeze(1) for state in states]
    elif not packed and self.batch_first:
        x = x.transpose(0, 1)

    batch = _known_batch(input) if packed else x.shape[1]
    if batch is None:
        batch = _size(input.batch_sizes[0]) if states is None else states[0].shape[1]
    count = self.num_layers * (2 if self.bidirectional else 1)
    widths = [self.proj_size or self.hidden_size, self.hidden_size][: 2 if has_cell else 1]
    if states is None:
        states = [x.new_zeros((count, batch, width)) for width in widths]
    elif any(s.shape != (count, batch, w) or s.dtype != x.dtype for s, w in zip(states, widths)):
        return eager_forward(self, input, hx)
    elif order is not None:
        states = [state.index_select(1, order) for state in states]

    x, states = _layers(self, x, batch_sizes, states, weights)
    if packed:
        x = PackedSequence(x, batch_sizes, order, back)
        states = states if back is None else [state.index_select(1, back) for state in states]
    elif single:
        x, states = x.squeeze(1), [state.squeeze(1) for state in states]
    elif self.batch_first:
        x = x.transpose(0, 1)
    return x, (states[0], states[1]) if has_cell else states[0]


def _layers(module: Any, x: Tensor, batch_sizes: Any, states: Any, weights: Any) -> Any:
    directions, each = 2 if module.bidirectional else 1, len(weights) // module.num_layers
    finals = []
    for layer in range(module.num_layers):
        if layer and module.training and module.dropout:
            x = nn.functional.dropout(x, module.dropout)
        own = [state[layer * directions : (layer + 1) * directions] for state in states]
        x, h, c = torch.ops.stoker.rnn(
            x,
            batch_sizes,
            own[0],
            own[1] if len(own) > 1 else None,
            weights[layer * each : (layer + 1) * each],
            module.mode,
            bool(module.bias),
            bool(module.bidirectional),
        )
        finals.append((h, c))
    return x, [torch.cat([final[kind] for final in finals]) for kind in range(len(states))]
