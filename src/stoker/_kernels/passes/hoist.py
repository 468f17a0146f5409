"""`freeze`: what depends on weights alone moves to a graph that the client runs once."""

import copy

import torch

from stoker._fx import names
from stoker._graph import codec
from stoker._graph.model import Graph, Scalar, Tensor
from stoker._kernels.draft import Draft, Value, block_of, needed

# A result may be this much larger than what it is made from, or this many bytes.
_GROWTH, _SMALL = 2, 1 << 20


def hoist_weights(draft: Draft) -> Graph | None:
    """The prepare graph. It takes the same inputs, and the draft takes its results as more."""
    before, weights, escaping = list(draft.calls), list(draft.inputs), draft.escaping()
    # Values made from nothing, such as masks, are cheaper to fuse than to keep.
    weighted = set(weights)
    for call in before:
        if weighted.intersection(call.operands()):
            weighted.add(call)
    sources: dict[Value, Value] = {}

    def as_input(call: Value) -> Value | None:
        if not (call.fixed and call in weighted and _is_worth_keeping(call, escaping)):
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
        return None
    results = tuple(copies[call] for call in sources.values())
    calls = needed(list(copies.values()), results)
    read = {operand for call in calls for operand in call.operands()}
    inputs = [spec if w in read else Scalar("none") for w, spec in zip(weights, draft.specs)]
    specs = tuple(_spec(new.example) for new in sources)
    draft.inputs += sources
    draft.specs += specs
    body = block_of(weights, calls, results)
    return Graph(codec.VERSION, draft.graph.default_dtype, (), tuple(inputs), body, specs)


def _is_worth_keeping(call: Value, escaping: set[int]) -> bool:
    # A view costs nothing, and a caller who got a kept tensor could write to it.
    if not torch.is_tensor(call.example) or call.is_view() or call.storages() & escaping:
        return False
    given = [operand.example for operand in call.operands() if torch.is_tensor(operand.example)]
    limit = _GROWTH * sum(tensor.untyped_storage().nbytes() for tensor in given)
    return bool(call.example.nbytes <= max(limit, _SMALL))


def _spec(example: torch.Tensor) -> Tensor:
    return Tensor(names.enum_name(example.dtype), tuple(example.shape), example.stride())
