// What generated code and the runtime know of each other.
#pragma once
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <initializer_list>

namespace stoker {

struct Value {
  enum { kTensor, kInteger, kReal, kTruth } kind;
  AtenTensorHandle tensor;
  int64_t integer;
  double real;
};
using Sizes = std::initializer_list<int64_t>;

inline Value tensor(AtenTensorHandle value) { return {Value::kTensor, value, 0, 0}; }
inline Value integer(int64_t value) { return {Value::kInteger, nullptr, value, 0}; }
inline Value truth(bool value) { return {Value::kTruth, nullptr, value, 0}; }
inline Value real(double value) { return {Value::kReal, nullptr, 0, value}; }

// Generated. Steals the inputs.
void run_graph(AtenTensorHandle* inputs, AtenTensorHandle* outputs);

// One piece of a graph, with the slots that it reads, those that it fills, and those that nothing
// needs after it.
struct Step {
  decltype(run_graph)* run;
  Sizes reads, fills, frees;
};

// The inputs fill the first slots, and the outputs come from the slots `results`.
void run_steps(AtenTensorHandle* inputs, int64_t count, AtenTensorHandle* outputs, Sizes results,
               std::initializer_list<Step> steps);

// Has the client run one operator. With `own`, results that share memory are copied, because
// generated code overwrites what it takes to be its own buffers.
void call_site(int64_t site, bool own, std::initializer_list<Value> values,
               std::initializer_list<AtenTensorHandle*> results);

// Gives an eager kernel's result the layout that generated code assumes of it.
void conform(AtenTensorHandle tensor, Sizes sizes, Sizes strides);

// growth.cpp. `start` and `end`, joined along `dim`. They may have any strides, and the result has
// that dimension outermost.
__attribute__((visibility("default")))
void append(AtenTensorHandle start, AtenTensorHandle end, int64_t dim, AtenTensorHandle* out);

// The runtime's functions, for generated code that lies in another library than the runtime.
struct Runtime {
  decltype(stoker::call_site)* call_site;
  decltype(stoker::conform)* conform;
  decltype(stoker::run_steps)* run_steps;
};

// Where such code runs.
struct Place {
  const Runtime* runtime;
  void* stream;
  int32_t device;
};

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

}  // namespace stoker
