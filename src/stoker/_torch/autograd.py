"""Asking autograd about the backward pass that is running, and running Dynamo's graph under it."""

import collections
import importlib
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

_C: Any = torch._C
this_pass: Callable[[], int] = _C._current_graph_task_id
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
will_run: Callable[[Any], bool] = _C._will_engine_execute_node
_CHECKPOINT = "torch.ops.higher_order.tag_activation_checkpoint("


def wants_only_leaves() -> bool:
    """Whether the pass that has called this `backward` asks for gradients of leaves alone.

    The engine does not tell, but its caller's arguments do. That is the frame just below autograd's
    call of the function, unless a GPU's thread or C++ has begun the pass, and then this is false.
    """
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals is not vars(torch.autograd.function):
        frame = frame.f_back
    while frame and frame.f_globals is vars(torch.autograd.function):
        frame = frame.f_back
    if not frame or frame.f_code is not torch.autograd.graph._engine_run_backward.__code__:
        return False
    wanted = frame.f_locals["args"][3]
    return all(isinstance(each, torch.Tensor) and each.is_leaf for each in wanted)


def hooks_of(result: torch.Tensor) -> dict[int, Any]:
    """Where `register_hook` will put a new result's hooks. They outlive the tensor."""
    result._backward_hooks = hooks = collections.OrderedDict[int, Any]()
    result.grad_fn._register_hook_dict(result)  # type: ignore[union-attr]
    return hooks


def base_of(view: torch.Tensor) -> torch.Tensor:
    return view if view._base is None else view._base


def write_count(value: object) -> int:
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def ancestors(results: dict[int, torch.Tensor]) -> dict[int, list[int]]:
    """For each result, those of the others from which it is computed."""
    at = {(out.grad_fn, out.output_nr): place for place, out in results.items() if out.grad_fn}
    below: dict[Any, frozenset[int]] = {None: frozenset()}
    unvisited: list[Any] = [out.grad_fn for out in results.values()]
    while unvisited:
        edges = () if (node := unvisited[-1]) in below else node.next_functions
        if waiting := [other for other, _ in edges if other not in below]:
            unvisited += waiting
        elif unvisited.pop() not in below:
            own = frozenset(at[edge] for edge in edges if edge in at)
            below[node] = own.union(*(below[other] for other, _ in edges))
    return {place: sorted(below[out.grad_fn]) for place, out in results.items()}


def source_of(module: fx.GraphModule) -> bytes | None:
    """Dynamo's graph as Python, for `function_of`. None where that would not differentiate as eager
    does: Dynamo's copy of a hand-written backward has no gradient of its own."""

    def parts(graph: Any) -> tuple[Any, ...]:
        code = graph.graph.python_code("self")
        text = code.src.replace(_CHECKPOINT, "checkpointed(")
        if "torch.ops.higher_order." in text:
            raise TypeError
        imports = {
            n: v.__name__ for n, v in code.globals.items() if isinstance(v, types.ModuleType)
        }
        used = {n: v for n, v in code.globals.items() if n not in imports and n in text}
        used.pop("NoneType", None)
        return text, imports, used, {name: parts(part) for name, part in graph.named_children()}

    try:
        return pickle.dumps(parts(module))
    except (pickle.PicklingError, AttributeError, TypeError):
        return None


def is_recurrent(source: bytes) -> bool:
    """The operators that stand for recurrent layers have only a first derivative."""
    return b"torch.ops.stoker." in source


def function_of(source: bytes) -> Callable[..., Sequence[Any]]:
    def made(text: str, imports: dict[str, str], used: Any, inner: dict[str, Any]) -> Any:
        scope = used | {name: importlib.import_module(module) for name, module in imports.items()}
        scope |= {"NoneType": type(None), "checkpointed": lambda body, *args, **_: body(*args)}
        exec(text, scope)
        own = types.SimpleNamespace(**{name: made(*part) for name, part in inner.items()})
        return types.MethodType(scope["forward"], own)

    if is_recurrent(source):
        importlib.import_module("stoker._torch.recurrent.operators")
    return made(*pickle.loads(source))  # type: ignore[no-any-return]
