"""Limits on Inductor's passes that let values share memory which the program keeps apart."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._inductor import ir, lowering
from torch._inductor.dependencies import MemoryDep, StarDep, WeakDep
from torch._inductor.fx_passes import post_grad, reinplace
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler, SchedulerNode
from torch._inductor.virtualized import V
from torch._prims_common import is_non_overlapping_and_dense_or_false

from stoker._torch import operators, versions
from stoker._torch.patches import patching, replaced

# There its decomposition ends in a `copy_` for some strides, which AOTAutograd refuses.
INDEX_FILL_IS_NOT_FUNCTIONAL = not versions.since(13)

_WRITE = torch.ops.aten.copy_.default
_CHECKS = (torch.ops.aten._assert_async.msg, torch.ops.aten._assert_scalar.default)
GraphPass = Callable[..., None]


def _writes(graph: fx.Graph) -> list[tuple[Any, Any]]:
    """Each input that the graph writes to, with its new value."""
    return [(n.args[0], n.args[1]) for n in graph.find_nodes(op="call_function", target=_WRITE)]


@patching(post_grad, "remove_noop_ops", when=not versions.since(16))
def keeping_copies_of_written_inputs(remove_noops: GraphPass) -> GraphPass:
    """A copy of an input is no spare work if the input is overwritten later."""

    def remove(graph: fx.Graph) -> None:
        written = {get_node_storage(target) for target, _ in _writes(graph)}
        same_meta = post_grad.same_meta

        def is_same(node: fx.Node, source: fx.Node) -> bool:
            storage = get_node_storage(source)
            is_snapshot = storage in written and storage != get_node_storage(node)
            return not is_snapshot and same_meta(node, source)

        with replaced(post_grad, "same_meta", is_same):
            remove_noops(graph)

    return remove


@patching(reinplace, "reinplace_inplaceable_ops_core")
def only_where_unobserved(write_in_place: GraphPass) -> GraphPass:
    """The stock pass asks only whether the old value is read later."""

    def write(graph: fx.Graph, **options: Any) -> None:
        _check_early(graph)
        memory = _Memory(graph)
        table = {op: memory.guarded(entry) for op, entry in reinplace.inplaceable_ops.items()}
        with replaced(reinplace, "inplaceable_ops", table):
            write_in_place(graph, **options)

    return write


def _check_early(graph: fx.Graph) -> None:
    """Moves each check that needs no scatter into an input ahead of the first such scatter."""
    inputs = {get_node_storage(target) for target, _ in _writes(graph)}
    first, late = None, set[fx.Node]()
    for node in graph.nodes:
        scatters = node.target in reinplace.inplaceable_ops
        if scatters and get_node_storage(node.all_input_nodes[0]) in inputs:
            first = first or node
            late.add(node)
        elif late.intersection(node.all_input_nodes):
            late.add(node)
    if first is None:
        return
    after = [node for node in graph.nodes if node > first]
    needed = {node for node in after if node.target in _CHECKS} - late
    for node in reversed(after):
        needed.update(node.all_input_nodes if node in needed else ())
    for node in filter(needed.__contains__, after):
        first.prepend(node)


@patching(Scheduler, "fusable_weak_dep")
def seeing_earlier_writes(is_fusable: Callable[..., bool]) -> Callable[..., bool]:
    """A loop may write to what it reads only element for element. The stock test overlooks reads
    of a buffer that was written before, because each write gives the buffer a new name."""

    def is_safe(scheduler: Any, dependency: Any, reader: Any, writer: Any) -> bool:
        if not is_fusable(scheduler, dependency, reader, writer):
            return False
        real = scheduler.mutation_real_name
        [write] = [w for w in writer.read_writes.writes if w.name == dependency.mutating_buf]
        return all(
            isinstance(read, MemoryDep) and (read.index, read.size) == (write.index, write.size)
            for node in reader.get_nodes()
            for read in node.read_writes.reads
            if real.get(read.name, read.name) == real[write.name] and not isinstance(read, WeakDep)
        )

    return is_safe


@patching(lowering, "mutate_to")
def writing_to_the_buffer(mutate: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor may point a value at a new buffer in place of writing to its own. Earlier writes
    and views of that value then follow it there."""

    def mutate_to(changed: Any, value: Any, *more: Any, **options: Any) -> Any:
        box = changed.data if isinstance(changed, ir.TensorBox) else changed
        if not (isinstance(box, ir.StorageBox) and isinstance(box.data, ir.OperationBuffer)):
            return mutate(changed, value, *more, **options)
        ir.MutationLayoutSHOULDREMOVE.realize_into(value, box, unsafe_alias=False)
        return changed

    return mutate_to


@patching(GraphLowering, "call_function")
def reading_before_writing(lower: Callable[..., Any]) -> Callable[..., Any]:
    """Values that read a tensor get buffers of their own when it is written to. By then the write
    has taken its operands as formulas, which would read the tensor while it changes."""

    def lowered(graph: Any, target: Any, args: Any, kwargs: Any) -> Any:
        is_write = operators.writes(target) and args and isinstance(args[0], ir.TensorBox)
        if is_write and (name := args[0].maybe_get_name()):
            graph.mark_buffer_mutated(name)
        return lower(graph, target, args, kwargs)

    return lowered


@patching(Scheduler, "compute_dependencies")
def checking_before_writing(compute_dependencies: Callable[[Any], None]) -> Callable[[Any], None]:
    """A call that fails must not have done the writes to inputs that come after the failure."""

    def compute(scheduler: Any) -> None:
        checks: list[str] = []
        for node in scheduler.nodes:
            written = {name for out in node.get_outputs() for name in out.get_mutations()}
            if written & V.graph.graph_inputs.keys():
                V.graph.additional_buffer_deps[node.get_name()].update(checks)
            elif node.has_side_effects() or isinstance(node.node, ir.FallbackKernel):
                checks += node.get_buffer_names()
        compute_dependencies(scheduler)

    return compute


@patching(SchedulerNode, "recompute_size_and_body", when=not versions.since(14))
def keeping_the_order_of_writes(reshape: Callable[..., None]) -> Callable[..., None]:
    """A loop that is reshaped to be fused finds its reads anew, under their first names."""

    def recompute(node: Any, *args: Any, **kwargs: Any) -> None:
        orders = [read for read in node.read_writes.reads if isinstance(read, WeakDep | StarDep)]
        reshape(node, *args, **kwargs)
        found = functools.reduce(lambda rw, read: rw.with_read(read), orders, node.read_writes)
        node.set_read_writes(found.rename(node.mutation_renames))

    return recompute


class _Memory:
    """Which values have come to live in an input's memory, as scatters are made in place."""

    def __init__(self, graph: fx.Graph) -> None:
        self.writes = _writes(graph)
        self.owners = {get_node_storage(target): target for target, _ in self.writes}
        self.returned = set(map(get_node_storage, graph.output_node().all_input_nodes))
        # A part of a concatenation may be computed straight into its place in the whole.
        joins = graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
        self.kept = {get_node_storage(part) for join in joins for part in join.all_input_nodes}
        self.kept.update(map(get_node_storage, joins))
        # Inductor cannot write through a view of another dtype.
        casts = graph.find_nodes(op="call_function", target=torch.ops.aten.view.dtype)
        self.kept.update(map(get_node_storage, casts))
        self.last_check = next(filter(_may_fail, reversed(graph.nodes)), None)

    def guarded(self, entry: Any) -> Any:
        return dataclasses.replace(
            entry, extra_check=lambda node: entry.extra_check(node) and self.claim(node)
        )

    def claim(self, node: fx.Node) -> bool:
        """Whether the scatter may overwrite its first operand. If so, it is taken to."""
        operands: list[fx.Node] = []
        fx.map_arg((node.args, node.kwargs), operands.append)
        overwritten, *read = map(get_node_storage, operands)
        if overwritten in read or overwritten in self.kept:
            return False
        # The elements of an expanded or unfolded view share places, and the result's must not.
        is_input = operands[0].op == "placeholder"
        if not is_input and not is_non_overlapping_and_dense_or_false(operands[0].meta["val"]):
            return False
        if (owner := self.owners.get(overwritten)) is None:
            return True
        # A call that fails runs again uncompiled, and must then meet the same error.
        if self.last_check and self.last_check > node and not _is_repeatable(node, owner):
            return False
        # The input gets its final value at the end, which would replace this one.
        result = get_node_storage(node)
        if result in self.returned or any(
            get_node_storage(value) == result and (target is not owner or _moves(value, target))
            for target, value in self.writes
        ):
            return False
        self.owners[result] = owner
        return True


def _moves(value: fx.Node, target: fx.Node) -> bool:
    """Whether copying one to the other would move elements, were they in the same memory."""
    return not post_grad.same_meta(value, target)


def _may_fail(node: fx.Node) -> bool:
    return node.target in _CHECKS or str(node.target).startswith(("stoker_site.", "aten._linalg_"))


def _is_repeatable(scatter: fx.Node, target: fx.Node) -> bool:
    """Whether the graph gives the same, had the scatter been done before, as one into a cache."""
    accumulates = any(arg is True for arg in (*scatter.args, *scatter.kwargs.values()))
    return (
        scatter.args[0] is target
        and not (accumulates or "reduce" in str(scatter.target) or "add" in str(scatter.target))
        and not any(_reads(user, target) for user in target.users if user is not scatter)
    )


def _reads(node: fx.Node, operand: fx.Node) -> bool:
    """Whether the operand's values matter to it, and not only its sizes."""
    if node.target in (_WRITE, torch.ops.aten.copy.default):
        return node.args[1] is operand
    if getattr(node.target, "is_view", False):
        return any(_reads(user, node) for user in node.users)
    return node.target is not torch.ops.aten.sym_size.int
