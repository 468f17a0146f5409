"""From a torch.export program to the same functional graph as the backend gets."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import descriptors
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor import config as inductor_config
from torch.export._trace import _ignore_backend_decomps
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path

from stoker._errors import UnsupportedError
from stoker._torch import aot, fakes, lost_checks
from stoker._torch.patches import applied
from stoker._torch.symbols import Shapes


class _Captured(BaseException):
    """Leaves AOTAutograd with the functional graph and what it found out about it."""


def functionalised(
    module: torch.nn.Module, inputs: Sequence[Any]
) -> tuple[fx.GraphModule, aot.Facts, Shapes]:
    """The inputs are fake. Tensor subclasses among them are taken apart."""
    mode = detect_fake_mode(inputs) or fakes.mode(Shapes())

    def capture(graph: fx.GraphModule, _: Any) -> Any:
        raise _Captured(graph, aot.facts())

    try:
        with (
            _ignore_backend_decomps(),
            lost_checks.kept(),
            applied([lost_checks.of_unused_results]),
            inductor_config.patch(fallback_random=True),
            functorch_config.patch(enable_autograd_cache=False),
            torch._guards.tracing(TracingContext(mode)),
            torch._dynamo.utils.get_metrics_context(),
        ):
            aot_module_simplified(module, inputs, capture, keep_inference_input_mutations=True)  # type: ignore[arg-type]
    except _Captured as captured:
        return captured.args[0], captured.args[1], Shapes(mode.shape_env)
    raise UnsupportedError("the model has no tensor operations")


def origin(placeholder: fx.Node) -> tuple[int, str] | None:
    """Which of the given inputs an input of the graph is, and the attributes that lead to it in a
    tensor subclass. None for an input that AOTAutograd added."""
    descriptor, part = placeholder.meta["desc"], ""
    while isinstance(descriptor, descriptors.SubclassGetAttrAOTInput):
        part = f".{descriptor.attr}{part}"
        descriptor = descriptor.base
    return (descriptor.idx, part) if isinstance(descriptor, descriptors.PlainAOTInput) else None


def with_declarations(
    visit: Callable[[torch.Tensor, Any], None], shapes: Any, module: Any, args: Any, kwargs: Any
) -> None:
    """Shows each tensor among the arguments with what `dynamic_shapes` declares of it."""
    given = _combine_args(module, args, kwargs)
    _tree_map_with_path(
        lambda _, value, dims: visit(value, dims) if torch.is_tensor(value) else None,
        given if isinstance(shapes, dict) else type(shapes)(given.values()),
        shapes,
        tree_name="inputs",
    )
