"""Calling a compiled pure function with torch tensors, as the graph that it stands for."""

import bisect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from stoker._fx import interpret
from stoker._graph import codec
from stoker._graph.expr import evaluate, evaluate_all
from stoker._graph.model import Graph, Int, Scalar, Tensor
from stoker._log import warn_once
from stoker._targets import SCALARS, Artifact, NativeError, Run
from stoker._targets.mlir.plan import ALIGNMENT, Draw, Executable, Output, Plan
from stoker._torch.tensors import to_capsule

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def artifact(graph: Graph, blobs: Mapping[str, bytes], load: Callable[..., Executable]) -> Artifact:
    plan, execute = codec.unpack(blobs["plan"], Plan, "plan"), load(blobs, torch.get_num_threads())
    dtypes = [getattr(torch, name) for name in plan.results]
    # A copy of one of these in another layout would lose a view.
    viewed = {output.base for output in plan.outputs if output.layout}
    for draw in plan.draws:
        codec.check_op(draw.node.op)

    first_call, weights = True, _Weights()

    def for_symbols(symbols: tuple[int, ...]) -> Run:
        sizes = evaluate_all(plan.sizes, symbols)
        checks = [_check(spec, symbols, at in viewed) for at, spec in enumerate(graph.inputs)]
        draws = [_drawer(draw, symbols) for draw in plan.draws]
        numbers = [_scalar(evaluate(expr, symbols), dtype) for expr, dtype in plan.numbers]
        outputs = [_reader(output, symbols) for output in plan.outputs]

        def run(args: list[Any]) -> Sequence[Any] | None:
            if len(args) != len(checks) or not all(map(_fits, checks, args)):
                return None
            nonlocal first_call
            if first_call:
                first_call = False
                _warn_of_copies(graph, args)
            given = []
            for feed in plan.feeds:
                value, spec = args[feed.place], graph.inputs[feed.place]
                if isinstance(spec, Scalar):
                    value = _scalar(value, SCALARS[spec.kind])
                dense = _dense(value if feed.order is None else value.permute(feed.order))
                lasts = dense is value and getattr(spec, "role", "") == "weight"
                given.append(weights.exported(value) if lasts else _Exported(dense))
            given += map(_Exported, [*(_dense(draw()) for draw in draws), *numbers])
            capsules = execute(sizes, given, torch.get_num_threads())
            results = _own([torch.from_dlpack(c).view(t) for c, t in zip(capsules, dtypes)], given)
            if plan.checked and not results[-1]:
                raise NativeError("an index is out of range, or another check failed")
            values = args + results
            for place, source in plan.writes:
                # Through `data`, since the caller counts the write, as it does for any target.
                args[place].data.copy_(values[source])
            return [output(values) for output in outputs]

        return run

    return for_symbols


class _Exported:
    """A tensor's own `__dlpack__` is slow, and refuses a parameter."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.span = (tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
        # What a runtime has made of this memory, by device, for it to use again.
        self.imported: dict[Any, Any] = {}

    def __dlpack__(self) -> Any:
        return to_capsule(self.tensor)


class _Weights:
    """Each weight's export, for as long as the weight lives and keeps its memory. XLA takes
    longer to import a model's weights than to run a small model."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[_Exported, weakref.ref[torch.Tensor]]] = {}

    def exported(self, weight: torch.Tensor) -> _Exported:
        name = id(weight)
        known = self._known.get(name)
        if known is None or not (
            weight.is_set_to(old := known[0].tensor)
            and weight.dtype is old.dtype
            and weight.data_ptr() == known[0].span[0]
        ):
            watcher = weakref.ref(weight, lambda _: self._known.pop(name, None))
            known = self._known[name] = (_Exported(weight.detach()), watcher)
        return known[0]


def _scalar(value: Any, dtype: str) -> torch.Tensor:
    return torch.tensor(value, dtype=getattr(torch, dtype), device="cpu")


def _check(spec: Any, symbols: tuple[int, ...], viewed: bool) -> Any:
    if not isinstance(spec, Tensor):
        return evaluate(spec.value, symbols) if isinstance(spec, Int) else None
    strides = evaluate_all(spec.strides, symbols) if viewed else None
    offset = None if spec.offset is None else evaluate(spec.offset, symbols)
    return getattr(torch, spec.dtype), evaluate_all(spec.sizes, symbols), strides, offset


def _fits(check: Any, arg: Any) -> bool:
    """Neither runtime looks at strides, nor compares two sizes of one symbol."""
    if type(check) is not tuple:
        return check is None or bool(arg == check)
    dtype, sizes, strides, offset = check
    return (
        type(arg) in _PLAIN
        and arg.dtype is dtype
        and arg.shape == sizes
        and arg.is_cpu
        and (offset is None or arg.storage_offset() == offset)
        and (not strides or all(n < 2 or a == b for n, a, b in zip(sizes, arg.stride(), strides)))
    )


def _warn_of_copies(graph: Graph, args: Sequence[Any]) -> None:
    weights = [
        arg for arg, spec in zip(args, graph.inputs) if getattr(spec, "role", "") == "weight"
    ]
    if (size := sum(w.nbytes for w in weights if w.data_ptr() % ALIGNMENT)) > 1 << 20:
        warn_once(
            "misaligned weights",
            f"{size / 1e6:.0f} MB of weights are not aligned to {ALIGNMENT} bytes, so each call"
            " copies them. To do that once: for p in model.parameters(): p.data = p.data.clone()",
        )


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    address = tensor.data_ptr()
    if address and not address % ALIGNMENT and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    # One more element, so that an empty tensor has an address too.
    room = torch.empty(tensor.numel() + 1, dtype=tensor.dtype, device="cpu")
    return room[:-1].view(tensor.shape).copy_(tensor.detach())


def _own(results: list[torch.Tensor], given: list[_Exported]) -> list[torch.Tensor]:
    """A compiler may return an input's memory, or one result twice, where eager makes a copy."""
    taken = sorted(each.span for each in given)
    for place, result in enumerate(results):
        span = (result.data_ptr(), result.data_ptr() + result.nbytes)
        at = bisect.bisect(taken, (span[1], 0))
        # Inputs may lie within one another, so the nearest is not the only one to look at.
        if any(end > span[0] for _, end in taken[:at]):
            results[place] = result.clone()
        else:
            taken.insert(at, span)
    return results


def _drawer(draw: Draw, symbols: tuple[int, ...]) -> Callable[[], torch.Tensor]:
    step = interpret.step(draw.node)

    def operand(spec: Any) -> Any:
        if not isinstance(spec, Tensor):
            return evaluate(spec[0], symbols)
        layout = evaluate_all(spec.sizes, symbols), evaluate_all(spec.strides, symbols)
        return torch.empty_strided(*layout, dtype=getattr(torch, spec.dtype), device="cpu")

    # Of dropout's two results, the mask is the last.
    return lambda: interpret.flatten(step([operand(spec) for spec in draw.operands]))[-1]


def _reader(output: Output, symbols: tuple[int, ...]) -> Callable[[list[Any]], Any]:
    base, layout = output.base, output.layout
    if base is None:
        literal = interpret.reader(output.literal)(())
        value = literal if output.value is None else evaluate(output.value, symbols)
        return lambda _: value
    if layout is None:
        return lambda values: values[base].item() if output.item else values[base]
    sizes, strides = evaluate_all(layout.sizes, symbols), evaluate_all(layout.strides, symbols)
    offset = evaluate(layout.offset or 0, symbols)

    def view(values: list[Any]) -> torch.Tensor:
        whole = values[base]
        # Not by as_strided, whose result autograd would take for a view made inside a function.
        start = whole.storage_offset() + offset
        tensor: torch.Tensor = whole.new_empty(0).set_(
            whole.untyped_storage(), start, sizes, strides
        )
        for dim, count in output.trims:
            tensor = tensor.narrow(dim, 0, int(values[count]))
        return tensor.clone() if output.trims else tensor

    return view
