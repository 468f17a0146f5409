// What generated code and the runtime know of each other.
#pragma once
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <cstdint>
#include <initializer_list>

namespace stoker {

struct Value {
  enum { kTensor, kInteger, kReal, kTruth } kind;
  AtenTensorHandle tensor;
  int64_t integer;
  double real;
};
using Sizes = std::initializer_list<int64_t>;

// Generated. Steals the inputs.
void run_graph(AtenTensorHandle* inputs, AtenTensorHandle* outputs);

// Has the client run one operator. With `own`, results that share memory are copied, because
// generated code overwrites what it takes to be its own buffers.
void call_site(int64_t site, bool own, std::initializer_list<Value> values,
               std::initializer_list<AtenTensorHandle*> results);

// Gives an eager kernel's result the layout that generated code assumes of it.
void conform(AtenTensorHandle tensor, Sizes sizes, Sizes strides);

}  // namespace stoker
