"""What stoker is compared with, beside torch itself."""

import functools
import sys
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from benchmarks.models import Workload


@functools.cache
def _as_onnx(workload: Workload) -> bytes:
    sizes = [dict.fromkeys(range(arg.dim()), torch.export.Dim.DYNAMIC) for arg in workload.args]
    dynamic = sizes if workload.dynamic else None
    program = torch.onnx.export(
        workload.model, workload.args, dynamic_shapes=dynamic, verbose=False
    )
    return program.model_proto.SerializeToString()


def onnx_runtime(workload: Workload) -> Callable[[], torch.Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin during a run, as by default, but not into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(_as_onnx(workload), options, ["CPUExecutionProvider"])
    feed = {given.name: arg.numpy() for given, arg in zip(session.get_inputs(), workload.args)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def bare_runtime(call: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """The program that a call runs through IREE or XLA, on inputs that are imported already."""
    seen = {}

    def note(frame: Any, event: str, _: Any) -> None:
        if event == "return" and frame.f_code.co_name == "run" and "device" in frame.f_locals:
            seen.update(frame.f_locals)

    sys.setprofile(note)
    shape = call().shape
    sys.setprofile(None)

    def xla() -> Any:
        from jaxlib import _jax

        return _jax.buffer_to_dlpack_managed_tensor(seen["program"].execute(seen["given"])[0])

    def iree() -> Any:
        from iree import runtime

        results = runtime.VmVariantList(8)
        seen["context"].invoke(seen["main"], seen["given"], results)
        first = results.get_as_object(0, runtime.HalBufferView)
        return seen["device"].create_dlpack_capsule(first, 1, 0)

    run = xla if "program" in seen else iree
    return lambda: torch.from_dlpack(run()).view(shape)


def flop_limit(workload: Workload) -> float:
    """Milliseconds for its products, convolutions and attention at the BLAS's best rate."""

    def attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        return sdpa_flop_count(query, key, value)

    on_cpu = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with FlopCounterMode(display=False, custom_mapping=on_cpu) as counter:
        workload.model(*workload.args)
    square, out = torch.randn(1536, 1536), torch.empty(1536, 1536)
    best = min(timeit.repeat(lambda: torch.mm(square, square, out=out), number=1, repeat=10))
    return counter.get_total_flops() / (2 * len(square) ** 3) * best * 1000
