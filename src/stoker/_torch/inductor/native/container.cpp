
// Follows the generated code in a library for a GPU. runtime.cpp calls `stoker_launch`.
namespace {
thread_local const stoker::Runtime* runtime;
}

void stoker::call_site(int64_t site, bool own, std::initializer_list<Value> values,
                       std::initializer_list<AtenTensorHandle*> results) {
  runtime->call_site(site, own, values, results);
}

void stoker::conform(AtenTensorHandle tensor, Sizes sizes, Sizes strides) {
  runtime->conform(tensor, sizes, strides);
}

#pragma GCC visibility push(default)

// A model loads each kernel onto its own device at first use. Without weights it has no other
// state, so any number of threads and streams can be inside it at once.
extern "C" void* stoker_model(int32_t index) { return new Launched{index}; }

extern "C" void stoker_launch(void* handle, AtenTensorHandle* inputs, AtenTensorHandle* outputs,
                              void* stream, const stoker::Runtime* caller) {
  auto* model = static_cast<Launched*>(handle);
  runtime = caller;
#ifdef STOKER_CUDA
  stoker::enter_context(model->device_idx_);
#endif
  model->run_impl(inputs, outputs, static_cast<Launched::DeviceStreamType>(stream), nullptr);
}

#pragma GCC visibility pop
