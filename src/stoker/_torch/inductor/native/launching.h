// What generated code needs to launch kernels on a GPU. It follows prelude.h.
#pragma once
#include <cuda.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h>

#include <optional>
#include <stdexcept>
#include <string>

#define STOKER_CUDA

// A cubin, as a part of the library.
#define STOKER_IMAGE(name, file)                                                                  \
  asm(".pushsection .rodata\n.balign 64\n" #name ":\n.incbin \"" file "\"\n.popsection");          \
  extern "C" __attribute__((visibility("hidden"))) const unsigned char name[];

// The driver is looked up at the first launch, so that a worker needs none to link against.
#define STOKER_DRIVER(name) \
  ([] { static const auto found = stoker::from_driver<decltype(&name)>(#name); return found; }())

namespace stoker {

template <typename Function>
Function from_driver(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (void* found = driver ? dlsym(driver, name) : nullptr)
    return reinterpret_cast<Function>(found);
  throw std::runtime_error(std::string("NVIDIA's driver cannot be used: ") + dlerror());
}

inline void check(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  STOKER_DRIVER(cuGetErrorString)(result, &text);
  throw std::runtime_error(std::string("CUDA driver error: ") + (text ? text : "unknown"));
}

// torch has made the device current. On a thread that has done no work yet, that gives no context.
inline void enter_context(int index) {
  CUcontext context = nullptr;
  check(STOKER_DRIVER(cuCtxGetCurrent)(&context));
  if (context) return;
  CUdevice device;
  check(STOKER_DRIVER(cuDeviceGet)(&device, index));
  check(STOKER_DRIVER(cuDevicePrimaryCtxRetain)(&context, device));
  check(STOKER_DRIVER(cuCtxSetCurrent)(context));
}

}  // namespace stoker

// Inductor's code calls the rest by these names.
using cudaStream_t = CUstream;

// The stream is the caller's current one already.
struct AOTICudaStreamGuard {
  AOTICudaStreamGuard(CUstream, int32_t) {}
};

// Newer versions pass a list of modules to unload. None is, since a kernel may still be running.
inline CUfunction loadKernel(const void* image, const char* name, uint32_t shared, void* = nullptr) {
  CUmodule module;
  CUfunction kernel;
  stoker::check(STOKER_DRIVER(cuModuleLoadData)(&module, image));
  stoker::check(STOKER_DRIVER(cuModuleGetFunction)(&kernel, module, name));
  if (shared)
    stoker::check(STOKER_DRIVER(cuFuncSetAttribute)(
        kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared));
  return kernel;
}

// The last would let it start before the previous kernel ends, which no kernel relies on.
inline void launchKernel(CUfunction kernel, uint32_t x, uint32_t y, uint32_t z, uint32_t warps,
                         uint32_t shared, void** arguments, CUstream stream, bool = false) {
  stoker::check(STOKER_DRIVER(cuLaunchKernel)(kernel, x, y, z, 32 * warps, 1, 1, shared, stream,
                                              arguments, nullptr));
}
