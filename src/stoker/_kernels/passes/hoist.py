"""`freeze`: what depends on weights alone moves to a graph that the client runs once."""

import copy

import torch

from stoker._fx import names
from stoker._graph import codec
from stoker._graph.model import Graph, Scalar, Tensor
from stoker._kernels.draft import Draft, Value, block_of, needed
from stoker._kernels.formats.table import PACK, Packing

# A result may be this much larger than what it is made from, or this many bytes.
_GROWTH, _SMALL = 2, 1 << 20


def hoist_weights(draft: Draft) -> tuple[Graph | None, tuple[Packing, ...]]:
    """The prepare graph, which takes the same inputs, and how its results become more of them."""
    before, weights, escaping = list(draft.calls), list(draft.inputs), draft.escaping()
    # Values made from nothing, such as masks, are cheaper to fuse than to keep.
    weighted = set(weights)
    for call in before:
        if weighted.intersection(call.operands()):
            weighted.add(call)
    sources: dict[Value, Value] = {}

    def as_input(call: Value) -> Value | None:
        is_kept = call.fixed and call in weighted and _is_worth_keeping(call, escaping)
        if not is_kept and call.op != PACK:
            return None
        new = Value("", (), {}, call.example, fixed=True)
        sources[new] = call
        return new

    # Rewriting changes the calls' arguments, and the prepare graph needs the first ones.
    copies: dict[Value, Value] = {}
    for call in before:
        copies[call] = copy.copy(call)
        copies[call].substitute(copies)
    draft.rewrite(as_input)
    sources = {new: call for new, call in sources.items() if draft.uses[new]}
    if not sources:
        return None, ()
    made = [copies[call] for call in sources.values()]
    results = tuple(part for call in made for part in (call.args if call.op == PACK else [call]))
    calls = needed(list(copies.values()), results)
    read = {*results, *(operand for call in calls for operand in call.operands())}
    inputs = [spec if w in read else Scalar("none") for w, spec in zip(weights, draft.specs)]
    packings = tuple(map(_packing, made))
    draft.inputs += sources
    draft.specs += (packing.layout for packing in packings)
    body, free = block_of(weights, calls, results), (None,) * len(results)
    return Graph(codec.VERSION, draft.graph.default_dtype, (), tuple(inputs), body, free), packings


def _is_worth_keeping(call: Value, escaping: set[int]) -> bool:
    # A view costs nothing, and a caller who got a kept tensor could write to it.
    if not torch.is_tensor(call.example) or call.is_view() or call.storages() & escaping:
        return False
    given = [operand.example for operand in call.operands() if torch.is_tensor(operand.example)]
    limit = _GROWTH * sum(tensor.untyped_storage().nbytes() for tensor in given)
    return bool(call.example.nbytes <= max(limit, _SMALL))


def _packing(call: Value) -> Packing:
    example = call.example
    layout = Tensor(names.enum_name(example.dtype), tuple(example.shape), example.stride())
    return Packing(layout, len(call.args), **call.kwargs) if call.op == PACK else Packing(layout)
