// Follows the generated code in a library for a GPU. runtime.cpp calls `stoker_launch`.

void stoker::call_site(int64_t site, bool own, std::initializer_list<Value> values,
                       std::initializer_list<AtenTensorHandle*> results) {
  place.runtime->call_site(site, own, values, results);
}

void stoker::conform(AtenTensorHandle tensor, Sizes sizes, Sizes strides) {
  place.runtime->conform(tensor, sizes, strides);
}

void stoker::run_steps(AtenTensorHandle* inputs, int64_t count, AtenTensorHandle* outputs,
                       Sizes results, std::initializer_list<Step> steps) {
  place.runtime->run_steps(inputs, count, outputs, results, steps);
}

extern "C" __attribute__((visibility("default"))) void stoker_launch(AtenTensorHandle* inputs,
                                                                     AtenTensorHandle* outputs,
                                                                     stoker::Place given) {
  // An operator that the client runs may call this graph again, on another stream.
  struct Outer {
    stoker::Place place;
    ~Outer() { stoker::place = place; }
  } outer{std::exchange(stoker::place, given)};
#ifdef STOKER_CUDA
  stoker::enter_context(given.device);
#endif
  stoker::run_graph(inputs, outputs);
}
