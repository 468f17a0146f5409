"""The pass that spares an encoder's linear layers the padding of a ragged batch.

A token is live if attention shows its key to any query, or if the graph's result takes it: by
picking its place, or by a sum with a factor that is not 0. Each call works out which tokens are
live from those masks, so nothing is assumed of them. Going backwards, a value is found to matter
only at live tokens if all that uses it treats each token apart, and itself matters only there.
"""

import math
from collections.abc import Callable, Iterator

import torch

from stoker._kernels.draft import RESHAPES, TURNS, Draft, Value, needed, values_in
from stoker._kernels.ops.attention import ATTEND
from stoker._kernels.ops.declare import SHAPED_LIKE
from stoker._kernels.ops.linear import HAS_TOKENS, LINEAR
from stoker._kernels.ops.norms import LAYER_NORM

_SLICE, _SWAPS = "aten.slice.Tensor", ((1, 2), (2, 1), ((0, 2, 1, 3),))
_POINTWISE = (
    *(f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div")),
    *(f"aten.{name}.default" for name in ("clone", "gelu", "relu", "silu", "tanh", "sigmoid")),
    *("aten.pow.Tensor_Scalar", SHAPED_LIKE),
)
# Operands, and the dimension that has their tokens. It is 0 if the batch is folded into them.
_Needs = Iterator[tuple[Value, int | None]]


def skip_padding(draft: Draft) -> None:
    keys = (call.args[1] for call in draft.calls if call.op == ATTEND and _hides_keys(call))
    if key := next(keys, None):
        _Tokens(draft, key.example.shape[0], key.example.shape[2]).run()


def _hides_keys(call: Value) -> bool:
    """Whether hidden keys have no weight, and are zeros if their layer skips them."""
    _, key, value, mask = call.args
    hides = (
        mask and mask.is_one_of([torch.bool], 4) and call.kwargs.get("fill", -math.inf) == -math.inf
    )
    is_whole = hides and mask.example.shape[::3] == key.example.shape[::2]
    return bool(is_whole and all(_viewed(each).op == LINEAR for each in (key, value)))


def _viewed(value: Value) -> Value:
    while value.op in (*RESHAPES, *TURNS, _SLICE):
        value = value.args[0]
    return value


class _Tokens:
    def __init__(self, draft: Draft, batch: int, length: int) -> None:
        self.draft, self.size = draft, (batch, length)
        # For each value that matters only at live tokens, the dimension that has them.
        self.dims: dict[Value, int | None] = dict.fromkeys(values_in(draft.outputs))
        # What makes tokens live: masks of attention, factors by their products, and places.
        self.masks: dict[Value, None] = {}
        self.factors: dict[Value, Value] = {}
        self.places: set[int] = set()
        self.summed = {c.args[0] for c in draft.calls if c.op == "aten.sum.dim_IntList"}
        # What depends on a kernel, or has an effect, cannot be had before the first layer.
        self.late: set[Value] = set()
        for call in draft.calls:
            if ":" in call.op or call.kept or self.late.intersection(call.operands()):
                self.late.add(call)

    def run(self) -> None:
        draft, dims = self.draft, self.dims
        for call in reversed(draft.calls):
            if call.op != "aten.sym_size.int":
                found = list(self._needs(call, dims.get(call)))
                # An operand that is given twice may be needed whole as the other.
                rest = call.operands()
                for operand, _ in found:
                    rest.remove(operand)
                for operand, dim in (*found, *((other, None) for other in rest)):
                    dims[operand] = dim if dims.get(operand, dim) == dim else None
        if not self.masks or not any(c.op == LINEAR and dims.get(c) == 0 for c in draft.calls):
            return
        early = needed(draft.calls, [*self.masks, *self.factors.values()])
        moved = set(early)
        later, draft.calls = [call for call in draft.calls if call not in moved], early
        live = self._live()
        dead = draft.call("logical_not", draft.call("unsqueeze", live, 2))
        draft.calls += later
        self._rewrite(live, dead)

    def _needs(self, call: Value, dim: int | None) -> _Needs:
        op, args = call.op, call.args
        if op == ATTEND:
            if dim == 2:
                yield args[0], 2
            if _hides_keys(call) and args[3] not in self.late and self._has(args[1], 2):
                self.masks[args[3]] = None
                yield from ((args[1], 2), (args[2], 2))
        elif op == "aten.select.int" and args[1] == 1 and type(args[2]) is int:
            if self._has(args[0], 1):
                self.places.add(args[2])
                yield args[0], 1
        elif op == "aten.mul.Tensor" and call in self.summed and self.draft.uses[call] == 1:
            yield from self._weighed(call)
        elif dim is None:
            return
        elif op == LINEAR:
            residuals = values_in([call.kwargs.get("residual")])
            yield from ((each, self._leading(each)) for each in (args[0], *residuals))
        elif op in RESHAPES:
            is_same = args[0].example.shape == call.example.shape
            yield args[0], dim if is_same else self._leading(args[0]) if dim < 2 else None
        elif op in TURNS and args[1:] in _SWAPS and dim:
            yield args[0], 3 - dim
        elif op == LAYER_NORM or (op == _SLICE and args[1] % call.example.dim() > dim):
            yield args[0], dim if dim < call.example.dim() - 1 else None
        elif op in _POINTWISE:
            same = (
                v for v in call.operands() if getattr(v.example, "shape", 0) == call.example.shape
            )
            yield from ((each, dim) for each in same)

    def _weighed(self, call: Value) -> _Needs:
        for states, factor in (call.args, call.args[::-1]):
            is_pair = states in self.late and isinstance(factor, Value) and factor not in self.late
            if is_pair and states.is_float32(3) and self._has(states, 1) and self._has(factor, 1):
                if factor.example.dim() == 3:
                    self.factors[call] = factor
                    yield states, 1
                return

    def _has(self, value: Value, dim: int) -> bool:
        shape = value.example.shape if torch.is_tensor(value.example) else torch.Size()
        return len(shape) > dim + 1 and (shape[0], shape[dim]) == self.size

    def _leading(self, value: Value) -> int | None:
        is_flat = value.example.dim() > 1 and len(value.example) == math.prod(self.size)
        return 1 if self._has(value, 1) else 0 if is_flat else None

    def _live(self) -> Value:
        call: Callable[..., Value] = self.draft.call
        shown = [call("any.dim", call("any.dim", mask, 1), 1) for mask in self.masks]
        shown += [call("any.dim", call("ne.Scalar", each, 0), 2) for each in self.factors.values()]
        live = shown[0]
        for more in shown[1:]:
            live = call("logical_or", live, more)
        for place in sorted(self.places):
            ones = call("ones_like", call("select.int", live, 1, place))
            live = call("select_scatter", live, ones, 1, place)
        return live

    def _rewrite(self, live: Value, dead: Value) -> None:
        draft = self.draft

        def rule(call: Value) -> Value | None:
            if factor := self.factors.get(call):
                # What a skipped token has become may not be finite.
                states = call.args[call.args[0] is factor]
                args = draft.call("masked_fill.Scalar", states, dead, 0), factor
                return draft.call_as(call.example, call.op, *args)
            dim = self.dims.get(call)
            skips, is_checked = call.op == LINEAR and dim == 0, bool(draft.graph.symbols)
            if dim is None or call not in self.late or not (skips or is_checked):
                return None
            facts = call.kwargs | ({"live": live} if skips else {})
            new = draft.call_as(call.example, call.op, *call.args, **facts)
            return draft.call_as(call.example, HAS_TOKENS, new, live, dim) if is_checked else new

        draft.rewrite(rule)
