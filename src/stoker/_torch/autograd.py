"""Asking autograd about the backward pass that is running."""

import collections
import sys
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C
this_pass: Callable[[], int] = _C._current_graph_task_id
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
will_run: Callable[[Any], bool] = _C._will_engine_execute_node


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
