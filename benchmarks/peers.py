"""What stoker is compared with, beside torch itself."""

import functools
import os
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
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


@functools.cache
def _as_onnx_int8(workload: Workload) -> bytes:
    import onnx
    from onnxruntime import quantization

    model = onnx.load_from_string(_as_onnx(workload))
    # The quantiser turns weights round, and then trips over their recorded shapes.
    del model.graph.value_info[:]
    with tempfile.TemporaryDirectory() as folder:
        quantization.quantize_dynamic(model, path := Path(folder, "int8.onnx"), per_channel=True)
        return path.read_bytes()


def onnx_runtime(workload: Workload, int8: bool = False) -> Callable[[], torch.Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin during a run, as by default, but not into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    model = _as_onnx_int8(workload) if int8 else _as_onnx(workload)
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    feed = {given.name: arg.numpy() for given, arg in zip(session.get_inputs(), workload.args)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


@functools.cache
def _for_openvino(workload: Workload, int8: bool) -> Any:
    # Both would send usage data.
    os.environ["NNCF_CI"], sys.modules["openvino_telemetry"] = "1", None
    import nncf
    import openvino

    model = openvino.Core().read_model(_as_onnx(workload))
    if not int8:
        return model
    # It is calibrated on the very input that it is then given, which flatters its accuracy.
    data = nncf.Dataset([[arg.numpy() for arg in workload.args]])
    kind = None if workload.args[0].is_floating_point() else nncf.ModelType.TRANSFORMER
    return nncf.quantize(model, data, subset_size=1, model_type=kind)


def openvino(
    workload: Workload, int8: bool = False, exact: bool = False
) -> Callable[[], torch.Tensor]:
    """Unless it is to be `exact`, it rounds to bfloat16 where the CPU has BF16."""
    model = _for_openvino(workload, int8)
    threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
    threads |= {"ENABLE_HYPER_THREADING": True} | (
        {"INFERENCE_PRECISION_HINT": "f32"} if exact else {}
    )
    request = sys.modules["openvino"].compile_model(model, "CPU", threads).create_infer_request()
    feed = [arg.numpy() for arg in workload.args]
    return lambda: torch.from_numpy(request.infer(feed, share_inputs=True, share_outputs=True)[0])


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


def flops(workload: Workload) -> int:
    """Those of its products, convolutions and attention."""

    def attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        return sdpa_flop_count(query, key, value)

    on_cpu = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with FlopCounterMode(display=False, custom_mapping=on_cpu) as counter:
        workload.model(*workload.args)
    return counter.get_total_flops()


def flop_limit(workload: Workload) -> float:
    """Milliseconds for those at the BLAS's best rate."""
    square, out = torch.randn(1536, 1536), torch.empty(1536, 1536)
    best = min(timeit.repeat(lambda: torch.mm(square, square, out=out), number=1, repeat=10))
    return flops(workload) / (2 * len(square) ** 3) * best * 1000
