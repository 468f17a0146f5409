"""Generating code for a GPU that this machine does not have.

Inductor and Triton need the device for two things: they ask about it, and they time each kernel's
launch configurations on it. The client's description answers the questions, and each kernel keeps
the first configuration that fits the device.
"""

import types
from typing import Any, Protocol

import torch
from torch._dynamo import device_interface
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch.utils import _triton

from stoker._errors import UnsupportedError
from stoker._torch import fakes
from stoker._torch.patches import Patch, for_good, patching

# The same on every GPU of NVIDIA's.
_WARP, _BLOCK = 32, 1024


class Description(Protocol):
    @property
    def capability(self) -> int: ...
    @property
    def processors(self) -> int: ...
    @property
    def registers(self) -> int: ...
    @property
    def threads(self) -> int: ...
    @property
    def shared(self) -> int: ...


def pretend(gpu: Description) -> None:
    """For good, in a process that sees no GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    properties = types.SimpleNamespace(
        name=f"sm_{gpu.capability}",
        gcnArchName="",
        major=gpu.capability // 10,
        minor=gpu.capability % 10,
        multi_processor_count=gpu.processors,
        regs_per_multiprocessor=gpu.registers,
        max_threads_per_multi_processor=gpu.threads,
        shared_memory_per_block_optin=gpu.shared,
        max_threads_per_block=_BLOCK,
        warp_size=_WARP,
    )
    # torch defines this one only once CUDA has started.
    vars(torch.cuda)["_get_device_properties"] = lambda _: properties
    answers: list[tuple[object, str, object]] = [
        (torch.cuda, "is_available", True),
        (torch.cuda, "device_count", 1),
        (torch.cuda, "_lazy_init", None),
        (torch.cuda, "_exchange_device", 0),
        (torch.cuda, "_maybe_exchange_device", 0),
        (torch.cuda, "get_rng_state", torch.empty(0)),
        (torch.cuda, "set_rng_state", None),
        (torch._C, "_cuda_getDevice", 0),
        (device_interface.CudaInterface, "device_count", 1),
        # Eager imitates it on older GPUs, and Triton does not.
        (device_interface.CudaInterface, "is_bf16_supported", gpu.capability >= 80),
        (triton_helpers, "set_driver_to_gpu", None),
    ]
    for owner, name, answer in answers:
        for_good(Patch(owner, (name,), lambda _, it=answer: lambda *_, **__: it))  # type: ignore[misc]
    limits = {"max_shared_mem": gpu.shared, "multiprocessor_count": gpu.processors}
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", gpu.capability, _WARP),
        get_current_device=lambda: 0,
        launcher_cls=lambda *_: None,
        utils=types.SimpleNamespace(
            get_device_properties=lambda _: limits,
            # A module, a function, the registers that it takes and spills, and its most threads.
            load_binary=lambda *_: (0, 0, 0, 0, _BLOCK),
            unload_module=lambda _: None,
        ),
    )
    triton.runtime.driver.set_active(driver)
    for patch in (*fakes.WITHOUT_A_DEVICE, _only_compiling, _with_the_first_that_fits):
        for_good(patch)
    # The warm parent has asked, and had no GPU.
    device_interface.caching_worker_device_properties.pop("cuda", None)
    _triton.has_triton.cache_clear()


@patching(PythonWrapperCodegen, "generate_and_run_autotune_block")
def _only_compiling(run: Any) -> Any:
    """The block defines the kernels, which compiles them, and then calls each to time it."""

    def define(wrapper: Any) -> None:
        wrapper.kernel_autotune_calls.clear()
        run(wrapper)

    return define


@patching(triton_heuristics.CachingAutotuner, "precompile")
def _with_the_first_that_fits(_: Any) -> Any:
    from triton.runtime.errors import OutOfResources, PTXASError

    def precompile(kernel: Any, *_: Any, **__: Any) -> None:
        for config in kernel.configs:
            try:
                # Triton holds the kernel's shared memory against the device's limit in here.
                launcher = kernel._precompile_config(config).make_launcher()
            except (OutOfResources, PTXASError) as error:
                cause = error
            else:
                kernel.save_gpu_kernel(0, launcher)
                return
        raise UnsupportedError(f"a kernel does not compile for this GPU: {cause}")

    return precompile
