
// Follows AOTInductor's wrapper in a library for a GPU. runtime.cpp calls `stoker_launch`.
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
// state, so any number of threads and streams can be inside it at once. Null if it fails.
extern "C" void* stoker_model(const char* device) try {
  using namespace torch::aot_inductor;
  return new AOTInductorModel(std::make_shared<ConstantMap>(),
                              std::make_shared<std::vector<ConstantHandle>>(), device, {});
} catch (const std::exception&) {
  return nullptr;
}

extern "C" void stoker_launch(void* handle, AtenTensorHandle* inputs, AtenTensorHandle* outputs,
                              void* stream, const stoker::Runtime* caller) {
  using namespace torch::aot_inductor;
  auto* model = static_cast<AOTInductorModel*>(handle);
  runtime = caller;
#ifdef USE_CUDA
  // Kernels are launched through the driver, which needs a context that a new thread lacks.
  AOTI_RUNTIME_CUDA_CHECK(cudaSetDevice(model->get_device_idx()));
#endif
  model->run_impl(inputs, outputs, static_cast<DeviceStreamType>(stream), nullptr);
}

#pragma GCC visibility pop
