// All that generated code includes. It is precompiled once for each platform.
#include <c10/util/generic_math.h>
#include <torch/csrc/inductor/aoti_runtime/scalar_to_tensor.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/inductor/cpp_prefix.h>

#include <array>
#include <bit>
#include <exception>

#include "abi.h"
#include "kernels.h"
#include "vector.h"

namespace stoker {

inline Value tensor(AtenTensorHandle value) { return {Value::kTensor, value, 0, 0}; }
inline Value integer(int64_t value) { return {Value::kInteger, nullptr, value, 0}; }
inline Value truth(bool value) { return {Value::kTruth, nullptr, value, 0}; }
inline Value real(double value) { return {Value::kReal, nullptr, 0, value}; }

// torch calls into a library for these, which spills every register. See source.py.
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

// An exception that leaves an OpenMP region aborts the process, so it is carried out in this.
class FirstError {
 public:
  bool seen() const { return seen_.load(std::memory_order_relaxed); }
  void keep() {
    if (!seen_.exchange(true)) error_ = std::current_exception();
  }
  void raise() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::atomic<bool> seen_{false};
  std::exception_ptr error_;
};

// Stands in for AOTInductor's model class. Without weights it has no state, so any number of
// threads can be inside it at once.
struct Model {
  using DeviceStreamType = void*;
  static constexpr int32_t device_idx_ = -1;
  void run_impl(AtenTensorHandle*, AtenTensorHandle*, DeviceStreamType, AOTIProxyExecutorHandle);
};

}  // namespace stoker

using namespace torch::aot_inductor;
