"""One layer of an LSTM, GRU or plain RNN."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stoker._kernels.formats.table import Layout
from stoker._kernels.ops.declare import declare, dense, named, native
from stoker._torch.recurrent import operators as recurrent

# The layer as clients send it.
RNN = "stoker.rnn.default"


@declare("recur", f"Tensor Tensor? Tensor Tensor? int int str str str {'Tensor? ' * 10}", results=3)
def _recur_result(x: Tensor, batch_sizes: Any, h: Tensor, c: Tensor | None, *_: Any) -> Any:
    return recurrent.layer_results(x, h, c)


def recur(
    x: Tensor,
    batch_sizes: Tensor | None,
    h: Tensor,
    c: Tensor | None,
    weights: Sequence[Tensor],
    mode: str,
    bias: bool,
    bidirectional: bool,
    formats: Sequence[str] = (),
) -> Any:
    """With `formats`, one for each matrix of a direction, the matrices are packed."""

    def taken(tensor: Tensor | None) -> Any:
        is_packed = formats and any(tensor is w and w.dim() > 1 for w in weights)
        widens = tensor is not None and tensor.dtype == torch.bfloat16 and not is_packed
        return dense(tensor.float() if tensor is not None and widens else tensor)

    # Five places for each direction: two weights, two biases and a projection.
    places: list[Tensor | None] = []
    each = len(weights) // (1 + bidirectional)
    for own in (weights[:each], weights[each:]):
        places += [*own[:2], *[None] * (0 if bias else 2), *own[2:], *[None] * 5][:5]
    tensors = map(taken, (x, batch_sizes, h, c))
    kinds = recurrent.MODES.index(mode), int(Layout.PACKED if formats else Layout.BY_OUTPUT)
    results = native.recur(*tensors, *kinds, *[*formats, *["float32"] * 3][:3], *map(taken, places))
    return tuple(result.to(x.dtype) for result in results)


RECUR = named(recur)
