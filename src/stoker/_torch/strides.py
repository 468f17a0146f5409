"""Some of eager's kernels give other strides than torch traces for them. A later `view` would then
fail in the uncompiled graph, so their results are copied to the traced layout."""

import operator
from typing import Any

import torch
from torch import fx

from stoker._torch import operators
from stoker._torch.symbols import hint, is_surely_contiguous, symbols_from_data

aten = torch.ops.aten
_NORMS = (
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit_no_training",
)
_OTHERS = (
    *("binary_cross_entropy", "log_sigmoid_forward", "nll_loss2d_forward", "floor_divide"),
    *("elu_backward", "mse_loss_backward", "native_layer_norm_backward"),
)


def as_traced(module: fx.GraphModule) -> None:
    for node in [node for node in module.graph.nodes if _may_differ(node)]:
        value = node.meta["val"]
        order = sorted(range(value.dim()), key=lambda dim: -hint(value.stride(dim)))
        back, users = [order.index(dim) for dim in range(len(order))], list(node.users)
        with module.graph.inserting_before(node.next):
            call = module.graph.call_function
            turned = call(aten.permute.default, (node, order))
            dense = call(aten.clone.default, (turned,), {"memory_format": torch.contiguous_format})
            result = call(aten.permute.default, (dense, back))
        result.meta["val"] = value
        for user in users:
            user.replace_input_with(node, result)
        module.recompile()


def _may_differ(node: fx.Node) -> bool:
    """They agree where the operands are contiguous, and for a norm also with channels last."""
    value = node.meta.get("val")
    call: Any = node.args[0] if node.target is operator.getitem and node.args[1] == 0 else node
    if not (torch.is_tensor(value) and isinstance(call.target, operators.OpOverload)):
        return False
    name = operators.short_name(call.target)
    if name not in (*_NORMS, *_OTHERS) and not call.kwargs.get("rounding_mode"):
        return False
    operands = [x for each in call.all_input_nodes if torch.is_tensor(x := each.meta.get("val"))]
    return (
        value.dim() > 1
        and not symbols_from_data(value)
        and not all(
            is_surely_contiguous(x) or (name in _NORMS and _ends_in_channels(x)) for x in operands
        )
    )


def _ends_in_channels(tensor: Any) -> bool:
    return (
        tensor.dim() > 3
        and hint(tensor.stride(1)) == 1
        and is_surely_contiguous(tensor.movedim(1, -1))
    )
