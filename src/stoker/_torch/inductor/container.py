"""A graph for a GPU, as C++ that holds the images of its kernels and launches them.

Of AOTInductor's wrapper, only the calls are kept. Its model class, its runner and its way to compile
would need the CUDA toolkit and the driver, check no input, hold the GIL and wait between calls.
"""

import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from torch._inductor import codecache
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

from stoker._torch.inductor import pipeline, source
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


class Code(NamedTuple):
    text: str
    # The cubins, by the names of the files that the text takes them from.
    images: dict[str, bytes]


def generate(job: pipeline.Job, on_gpu: bool) -> Code:
    patches = (*source.STOPPING, _on_the_callers_gpu)
    wrapper, loops, _ = pipeline.run(job, _OPTIONS if on_gpu else {}, patches)
    names = list(dict.fromkeys(re.findall(r"loadKernel\(__(\w+)_start\b", wrapper)))
    launchers = _LAUNCHER.findall(wrapper)
    if names and not launchers:
        found(wrapper, _LAUNCHER.pattern)
    images: dict[str, bytes] = {}
    embedded = []
    for name in names:
        compiled: Any = codecache.CudaKernelParamCache.get(name)
        image = Path(compiled["cubin_path"]).read_bytes()
        images[file := f"{name}.{hashlib.sha256(image).hexdigest()[:8]}.cubin"] = image
        embedded.append(f'STOKER_IMAGE(__{name}_start, "{file}")  // {compiled["config"]}')
    lines = (
        source.PRELUDE,
        *['#include "launching.h"'] * on_gpu,
        *embedded,
        *launchers,
        "struct Launched {",
        "  int32_t device_idx_;",
        "  static constexpr std::nullopt_t cubin_dir_ = std::nullopt;",
        "  struct {",
        *(f"    std::atomic<CUfunction> {name};" for name in names),
        "    char loaded_modules_;",
        "  } kernels;",
        f"  using DeviceStreamType = {'CUstream' if on_gpu else 'void*'};",
        "  void run_impl(AtenTensorHandle*, AtenTensorHandle*, DeviceStreamType, "
        "AOTIProxyExecutorHandle);",
        "};",
        source.assembled(wrapper, loops, "Launched"),
        (source.NATIVE / "container.cpp").read_text(),
    )
    return Code("\n".join(lines), images)


@patching(CppWrapperCpu, "codegen_device")
def _on_the_callers_gpu(spell: Any) -> Any:
    """The stock code passes eager kernels the index of the GPU that built it."""

    def spell_device(wrapper: Any, device: Any) -> Any:
        code = spell(wrapper, device)
        return rewritten(code, r", \d+$", ", this->device_idx_") if device.type == "cuda" else code

    return spell_device
