"""Dynamo's graph as Python, which eager's autograd can differentiate any number of times."""

import importlib
import pickle
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

Function = Callable[..., Sequence[Any]]
# What the text calls in place of operators that have at most a first derivative.
_STAND_INS = {
    "torch.ops.higher_order.tag_activation_checkpoint(": "checkpointed(",
    "torch.ops.higher_order.autograd_function_apply(": "hand_written(",
    "torch.ops.stoker.": "recurrent.",
}


def source_of(module: fx.GraphModule) -> bytes | None:
    """For `function_of`. None for a graph with other higher-order operators, such as `cond`."""

    def parts(graph: Any, name: str = "") -> tuple[Any, ...]:
        code = graph.graph.python_code("self")
        text = code.src
        for operator, stand_in in _STAND_INS.items():
            text = text.replace(operator, stand_in)
        if "torch.ops.higher_order." in text:
            raise TypeError
        if name.startswith("bwd_body"):
            # These are Dynamo's own: exact.py refuses a backward that has any.
            text = re.sub(r".*torch\._C\._set_grad_enabled\(.*\n", "", text)
        imports = {
            n: v.__name__ for n, v in code.globals.items() if isinstance(v, types.ModuleType)
        }
        used = {n: v for n, v in code.globals.items() if n not in imports and n in text}
        used.pop("NoneType", None)
        return text, imports, used, {n: parts(part, n) for n, part in graph.named_children()}

    try:
        return pickle.dumps(parts(module))
    except (pickle.PicklingError, AttributeError, TypeError):
        return None


def function_of(source: bytes) -> Function:
    from stoker._torch.recurrent.operators import EAGER

    def made(text: str, imports: dict[str, str], used: Any, inner: dict[str, Any]) -> Any:
        scope = used | {name: importlib.import_module(module) for name, module in imports.items()}
        scope |= {"NoneType": type(None), "checkpointed": lambda body, *args, **_: body(*args)}
        scope |= {"hand_written": _hand_written, "recurrent": EAGER}
        exec(text, scope)
        own = types.SimpleNamespace(**{name: made(*part) for name, part in inner.items()})
        return types.MethodType(scope["forward"], own)

    return made(*pickle.loads(source))  # type: ignore[no-any-return]


def _hand_written(forward: Function, backward: Function, *args: Any, **marks: Any) -> Any:
    return _HandWritten.apply((forward, backward, marks), *args)  # type: ignore[no-untyped-call]


class _HandWritten(torch.autograd.Function):
    """A user's `autograd.Function`, from Dynamo's graphs of its two methods."""

    @staticmethod
    def forward(ctx: Any, given: Any, *args: Any) -> tuple[Any, ...]:
        forward, ctx.run, marks = given
        outputs, kept = forward(*args)
        ctx.places = marks["saved_for_backward_idx"]
        ctx.save_for_backward(*(kept[place] for place in ctx.places))
        ctx.others = {place: each for place, each in enumerate(kept) if place not in ctx.places}
        ctx.mark_non_differentiable(*(outputs[at] for at in marks["non_differentiable_idx"]))
        ctx.mark_dirty(*(outputs[at] for at in marks.get("dirty_idx", ())))
        if dtypes := marks.get("output_grad_dtypes"):
            ctx.set_output_grad_dtype(*dtypes)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        kept = ctx.others | dict(zip(ctx.places, ctx.saved_tensors))
        return None, *ctx.run(*gradients, *(kept[place] for place in sorted(kept)))
