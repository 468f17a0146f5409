"""A graph for a GPU, as C++ that holds the images of its kernels and launches them.

Of AOTInductor's wrapper, only the calls are kept. Its model class, its runner and its build would
need the CUDA toolkit and the driver, check no input, hold the GIL and wait between calls.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

from torch._inductor import codecache
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

from stoker._torch.inductor import pipeline, source, spellings
from stoker._torch.patches import found, patching, rewritten

_OPTIONS = {
    # Without this, the whole graph is run on real tensors to compile its kernels.
    "triton.autotune_at_compile_time": True,
    "triton.autotune_cublasLt": False,
    "triton.store_cubin": True,
    "aot_inductor.embed_kernel_binary": True,
    # That launcher wants a GPU, and generated code has no use for it.
    "use_static_cuda_launcher": False,
}
# Each has the kernel's source in a comment.
_LAUNCHER = re.compile(r"(?ms)^template <[^\n]*\nstatic [^\n]*void call_\w+\(.*?^\}$")
_IMAGE = re.compile(r"(?<=loadKernel\()__(\w+)_start\b")
_PLACE = "namespace stoker { thread_local Place place; }"


class Library:
    """The parts of one graph, and the cubins that their text takes from files of these names."""

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.images: dict[str, bytes] = {}

    def part(self, job: pipeline.Job, name: str) -> source.Part:
        """As the function `name::run`. It loads each kernel onto a device at its first use there,
        and has no other state, so any number of threads and streams can be inside it at once."""
        patches = (*source.STOPPING, _on_the_callers_gpu, *spellings.PATCHES)
        wrapper, loops, strides = pipeline.run(job, _OPTIONS if self.on_gpu else {}, patches)
        kernels = list(dict.fromkeys(_IMAGE.findall(wrapper)))
        if kernels:
            found(wrapper, _LAUNCHER.pattern)
        lines = (
            f"namespace {name} {{",
            *(self._embedded(f"{name}_{kernel}", kernel) for kernel in kernels),
            *(_IMAGE.sub(rf"{name}_\1", each) for each in _LAUNCHER.findall(wrapper)),
            "struct Kernels {",
            *(f"  std::atomic<CUfunction> {kernel};" for kernel in kernels),
            "  char loaded_modules_;",
            "} on_devices[INT8_MAX + 1];",
            "struct Model {",
            f"  using DeviceStreamType = {'CUstream' if self.on_gpu else 'void*'};",
            "  static constexpr std::nullopt_t cubin_dir_ = std::nullopt;",
            "  int32_t device_idx_ = stoker::place.device;",
            "  Kernels& kernels = on_devices[std::max(device_idx_, 0)];",
            "  void run_impl(AtenTensorHandle*, AtenTensorHandle*, DeviceStreamType,",
            "                AOTIProxyExecutorHandle);",
            "};",
            source.assembled(wrapper, loops, "Model"),
            "void run(AtenTensorHandle* inputs, AtenTensorHandle* outputs) {",
            "  const auto stream = static_cast<Model::DeviceStreamType>(stoker::place.stream);",
            "  Model().run_impl(inputs, outputs, stream, nullptr);",
            "}\n}",
        )
        return source.Part("\n".join(lines), strides)

    def whole(self, job: pipeline.Job) -> str:
        """As `source.joined` gives it for several parts."""
        entry = (source.ENTRY, "  whole::run(inputs, outputs);", "}\n")
        return "\n".join((source.PRELUDE, self.part(job, "whole").code, *entry))

    def finished(self, code: str) -> str:
        head = [source.PRELUDE, *['#include "launching.h"'] * self.on_gpu, _PLACE]
        tail = (source.NATIVE / "container.cpp").read_text()
        return "\n".join((*head, code.removeprefix(source.PRELUDE), tail))

    def _embedded(self, symbol: str, kernel: str) -> str:
        compiled: Any = codecache.CudaKernelParamCache.get(kernel)
        image = Path(compiled["cubin_path"]).read_bytes()
        self.images[file := f"{hashlib.sha256(image).hexdigest()[:16]}.cubin"] = image
        return f'STOKER_IMAGE({symbol}, "{file}")  // {compiled["config"]}'


@patching(CppWrapperCpu, "codegen_device")
def _on_the_callers_gpu(spell: Any) -> Any:
    """The stock code passes eager kernels the index of the GPU that built it."""

    def spell_device(wrapper: Any, device: Any) -> Any:
        code = spell(wrapper, device)
        return rewritten(code, r", \d+$", ", this->device_idx_") if device.type == "cuda" else code

    return spell_device
