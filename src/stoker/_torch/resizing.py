"""Keeps `interpolate` whole in a traced graph. torch would spell it with other arithmetic than
eager's kernels use, which picks other pixels, and makes NaN of an infinity."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._decomp import decomposition_table
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format

_Key = torch._C.DispatchKey
_NAMES = (
    *(
        f"{kind}{rank}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in "123"
    ),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)


def decomposition(operator: Any) -> Callable[..., Any]:
    return decomposition_table[operator]


@contextlib.contextmanager
def kept_whole() -> Iterator[None]:
    early = (_Key.Autograd, _Key.CompositeImplicitAutograd)
    with contextlib.ExitStack() as stack:

        def use(operator: Any, kernels: dict[Any, Any]) -> None:
            others = {key: each for key, each in operator.py_kernels.items() if key not in early}
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(operator.py_kernels, others | kernels, clear=True))
            operator._dispatch_cache.clear()

        for name in _NAMES:
            packet = getattr(torch.ops.aten, name)
            use(packet.vec, dict.fromkeys(early, functools.partial(_sized, packet.default)))
            use(packet.default, {})
            use(getattr(torch.ops.aten, f"{name}_backward").default, {_Key.Meta: _gradient})
        # torch cannot trace this gradient at symbolic sizes.
        use(torch.ops.aten._upsample_bicubic2d_aa_backward.default, {_Key.Meta: _gradient})
        yield


def _sized(operator: Any, image: Any, size: Any, *rest: Any) -> Any:
    """As torch's C++ does it, which takes no symbolic size."""
    *align_corners, scales = rest
    size = upsample_compute_output_size(image.shape, size, scales)
    return operator(image, size, *align_corners, *(scales or ()))


def _gradient(incoming: Any, _: Any, size: Any, *__: Any, **___: Any) -> Any:
    layout = suggest_memory_format(incoming)
    return torch.empty(size, dtype=incoming.dtype, device=incoming.device, memory_format=layout)
