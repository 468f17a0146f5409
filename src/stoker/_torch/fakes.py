"""Tensors without data, and running operators on them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing as untraced

from stoker._torch.patches import Patch, patching, replaced
from stoker._torch.symbols import Shapes

__all__ = ["FakeTensor", "untraced"]

# What an operator raises when its result depends on values that a fake tensor does not have.
NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


@patching(proxy_tensor, "proxy_call")
def _with_constants_on_the_cpu(call: Any) -> Any:
    """torch computes with a constant of one element as it traces, also to copy that to a GPU."""

    def proxy_call(mode: Any, op: Any, early: bool, args: Any, kwargs: Any) -> Any:
        if getattr(kwargs.get("device"), "type", None) != "cuda":
            return call(mode, op, early, args, kwargs)
        with replaced(proxy_tensor, "CONSTANT_NUMEL_LIMIT", -1):
            return call(mode, op, early, args, kwargs)

    return proxy_call


# Where torch finds a GPU, it makes a few real tensors on it for the sake of fake ones.
WITHOUT_A_DEVICE = (
    _with_constants_on_the_cpu,
    Patch(fake_tensor, ("init_gpu_context",), lambda _: lambda _: None),
    Patch(fake_tensor, ("_avoid_device_init",), lambda _: lambda: True)
    if hasattr(fake_tensor, "_avoid_device_init")
    else Patch(FakeTensorMode, ("avoid_device_init",), lambda _: True),
)


def mode(shapes: Shapes | None = None) -> Any:
    """Inside it, new tensors are fake. Without symbols it takes real tensors as operands too."""
    if shapes is None:
        return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    return FakeTensorMode(shape_env=shapes.env)


def belongs_to(mode: Any, tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.fake_mode is mode


def pass_as_parameter(fake: Any) -> None:
    fake._is_param = True


@contextlib.contextmanager
def decomposing(mode: Any) -> Iterator[None]:
    """For a dispatch mode that takes operators apart by itself, on this fake mode's tensors."""
    from torch.export._trace import _ignore_backend_decomps

    with (
        mode,
        mode.shape_env.ignore_fresh_unbacked_symbols(),
        enable_python_dispatcher(),
        _ignore_backend_decomps(),
    ):
        yield


def decomposition(op: Any) -> Callable[..., Any]:
    """It gives NotImplemented if there is none."""
    return decomposition_table.get(op, op.decompose)
