// All that generated code includes. It is precompiled once for each platform.
#include <c10/util/generic_math.h>
#include <torch/csrc/inductor/aoti_runtime/scalar_to_tensor.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/inductor/cpp_prefix.h>

#include <array>
#include <bit>

#include "abi.h"
#include "arch/functions.h"
#include "ops/kernels.h"
#include "ops/memory.h"

namespace stoker {

// As the kernels are called.
struct Append {
  Handle start, end;
  int64_t dim;
};
inline void append(const Append& call, Handle* out) { append(call.start, call.end, call.dim, out); }

// torch calls into a library for these, which spills every register.
template <typename T>
T inline_erf(const T& x) {
  return x.erf();
}
template <typename T>
T inline_tanh(const T& x) {
  return x.tanh();
}
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
using Floats = at::vec::Vectorized<float>;
inline Floats inline_erf(const Floats& x) { return erf(Vec(x)); }
inline Floats inline_tanh(const Floats& x) { return tanh(Vec(x)); }
#endif

// Stands in for AOTInductor's model class. Without weights it has no state, so any number of
// threads can be inside it at once.
struct Model {
  using DeviceStreamType = void*;
  static constexpr int32_t device_idx_ = -1;
  void run_impl(AtenTensorHandle*, AtenTensorHandle*, DeviceStreamType, AOTIProxyExecutorHandle);
};

}  // namespace stoker

using namespace torch::aot_inductor;
