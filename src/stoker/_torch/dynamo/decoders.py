"""Tracing a decoder's call once for every batch size and length."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import pgo
from torch._dynamo.source import TensorProperty
from torch._dynamo.variables import builder
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from stoker._torch import symbols
from stoker._torch.patches import Patch, applied, patching

# The rank of a decoder's caches, and their dimension of positions. A prompt's call has none.
Axis = tuple[int, int] | None


class MetCache(BaseException):
    """Ends a trace at its first layer, since it is going to be made again."""

    def __init__(self, axis: Axis) -> None:
        self.axis = axis


@patching(fx.Graph, "create_node")
def stopping_at_a_cache(create: Any) -> Any:
    def create_node(graph: fx.Graph, *args: Any, **kwargs: Any) -> Any:
        node = create(graph, *args, **kwargs)
        parts = node.args[0] if node.target is torch.cat and node.args else ()
        if isinstance(parts, list | tuple) and len(parts) == 2:
            _stop_at(parts[0], parts[1], (*node.args, node.kwargs.get("dim", 0))[1])
        elif node.target == "index_copy_" and len(node.args) == 4:
            _stop_at(node.args[0], node.args[3], node.args[1])
        return node

    return create_node


def _stop_at(start: fx.Node, end: fx.Node, dim: object) -> None:
    past, more = (each.meta.get("example_value") for each in (start, end))
    if torch.is_tensor(past) and torch.is_tensor(more) and more.dim() == 4 and dim in (1, 2, -2):
        if start.op == "placeholder" and past.dim() == 4:
            raise MetCache((4, 1 if dim == 1 else 2))
        if past.dim() == 1 or start.target is torch.zeros:
            raise MetCache(None)


@contextlib.contextmanager
def at_any_size(tensors: Sequence[torch.Tensor], axis: Axis) -> Iterator[None]:
    """The batch and every length vary, down to 1. A step's one new token stays one."""
    before, lengths = [dict(vars(tensor)) for tensor in tensors], set[int]()
    for tensor in tensors:
        if tensor._base is not None and not tensor.requires_grad:
            # The guards would ask for a view of such a base, and a cache that has grown is none.
            with contextlib.suppress(RuntimeError):
                torch._C._swap_tensor_impl(tensor, tensor.detach())
        varying = {dim for dim, size in enumerate(tensor.shape) if size > 1}
        if axis and _is_cache(tensor, axis):
            varying = {axis[1]}
            lengths.add(tensor.shape[axis[1]])
        elif tensor.is_floating_point() and tensor.dim() == 3:
            varying.discard(2)
        elif tensor.dim() == 4:
            lengths.add(tensor.shape[3])
        for dim in range(tensor.dim()):
            if dim in varying or (dim == 0 and tensor.dim() > 1):
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
            else:
                torch._dynamo.mark_static(tensor, dim)
    try:
        patches = [_with_varying_ints(lengths - {0, 1}), _at_any_offset]
        with symbols.size_oblivious(True), applied(patches):
            yield
    finally:
        for tensor, attributes in zip(tensors, before):
            tensor.__dict__ = attributes


def share_lengths(inputs: Sequence[Any], axis: Axis) -> None:
    """Caches of one length get one symbol for it, so that a call has few sizes to look at."""
    first: dict[tuple[int, int], Any] = {}
    for tensor in inputs:
        if axis and torch.is_tensor(tensor) and _is_cache(tensor, axis):
            for dim in (0, axis[1]):
                if isinstance(size := tensor.shape[dim], torch.SymInt):
                    symbols.assume(size == first.setdefault((dim, symbols.hint(size)), size))


def _is_cache(tensor: torch.Tensor, axis: tuple[int, int]) -> bool:
    """A mask of that rank has one head."""
    is_mask = (
        tensor.dim() == 4 and axis[1] == 2 and [*map(symbols.hint, tensor.shape[1:3])] == [1, 1]
    )
    return tensor.is_floating_point() and tensor.dim() == axis[0] and not is_mask


@patching(ShapeEnv, "create_symbol")
def _at_any_offset(create: Any) -> Any:
    """A window's cache is a slice, which starts at 0 whenever it has been copied."""

    def create_symbol(env: Any, value: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(source, "prop", None) is TensorProperty.STORAGE_OFFSET and value > 1:
            kwargs["positive"] = None
        return create(env, value, source, *args, **kwargs)

    return create_symbol


def _with_varying_ints(lengths: set[int]) -> Patch:
    """An argument that counts the cache's positions would otherwise take a second trace."""

    def wrap(note: Any) -> Any:
        def noted(tx: Any, name: str, entry: Any, **facts: Any) -> Any:
            is_argument = name.startswith(("L['args']", "L['kwargs']"))
            if is_argument and type(entry.scalar) is int and entry.scalar in lengths:
                note(tx, name, pgo.FrameStateSizeEntry.make_scalar(entry.scalar + 1), **facts)
            return note(tx, name, entry, **facts)

        return noted

    return Patch(builder, ("process_automatic_dynamic",), wrap)
