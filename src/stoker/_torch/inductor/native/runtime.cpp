// The entry point of every artifact: checks the inputs, lets go of the GIL and runs the graph.
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/COW.h>
#include <c10/util/SmallVector.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "abi.h"
#include "python.h"

namespace {

// The kinds of input in a table; load.py writes it.
enum Kind : int64_t { kUnused, kTensor, kInt, kFloat, kBool, kFreeInt, kUnread };
enum Flag : int64_t { kWritten = 1, kOnDevice = 2, kGrows = 4, kAnywhere = 8 };
// What Triton's kernels assume of every address.
constexpr uintptr_t kAlignment = 16;

PyObject* tensor_class;

// A model in another library, on one device; cuda.py writes it.
struct Launch {
  void (*run)(AtenTensorHandle*, AtenTensorHandle*, stoker::Place);
  int64_t type, index;
  c10::Device device() const { return {c10::DeviceType(type), c10::DeviceIndex(index)}; }
};

// An input that is not aligned, and the copy that the graph runs on.
struct Moved {
  at::Tensor given, copy;
  bool written;
};

// One call in progress on this thread.
struct Call {
  PyObject* run_site;
  const Launch* launch = nullptr;
  void* stream = nullptr;
  std::vector<Moved> moved;
  bool copied = false;
  void* thread_state = nullptr;
  PyObject* error[3] = {};
};
thread_local Call* current;

struct SiteFailed {};

at::Tensor& tensor_of(AtenTensorHandle handle) { return *reinterpret_cast<at::Tensor*>(handle); }
AtenTensorHandle handle_of(at::Tensor tensor) {
  return reinterpret_cast<AtenTensorHandle>(new at::Tensor(std::move(tensor)));
}
PyObject* none() {
  Py_IncRef(&_Py_NoneStruct);
  return &_Py_NoneStruct;
}

bool has_strides(const at::Tensor& tensor, at::IntArrayRef strides) {
  auto sizes = tensor.sizes(), actual = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); dim++)
    if (actual[dim] != strides[dim] && sizes[dim] > 1) return tensor.numel() == 0;
  return true;
}

// A copy with these strides, or an undefined tensor if they make elements overlap.
at::Tensor restrided(const at::Tensor& tensor, at::IntArrayRef strides) {
  at::Tensor copy = at::empty_strided(tensor.sizes(), strides, tensor.options());
  if (!copy.is_non_overlapping_and_dense()) return {};
  return copy.copy_(tensor);
}

void make_own(at::Tensor& tensor) {
  if (!tensor.has_storage() || (tensor.use_count() == 1 && tensor.storage().use_count() == 1))
    return;
  at::Tensor copy = restrided(tensor, tensor.strides());
  tensor = copy.defined() ? std::move(copy) : tensor.clone();
}

// All the memory from its first element to its last.
at::Tensor span_of(const at::Tensor& tensor) {
  int64_t span = 1;
  for (int64_t dim = 0; dim < tensor.dim(); dim++)
    span += (tensor.size(dim) - 1) * tensor.stride(dim);
  return tensor.as_strided({span}, {1});
}

bool is_plain(const at::Tensor& tensor) {
  constexpr auto wrappers = c10::DispatchKeySet(
      {c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
       c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper});
  return tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.key_set().has_any(wrappers);
}

at::Tensor aligned(const at::Tensor& tensor, Call& call, bool written, bool addresses_storage) {
  const void* start = addresses_storage ? tensor.storage().data() : tensor.const_data_ptr();
  if (reinterpret_cast<uintptr_t>(start) % kAlignment == 0 || tensor.numel() == 0) return tensor;
  if (addresses_storage) return {};
  call.copied = true;
  at::Tensor copy = span_of(tensor).clone().as_strided(tensor.sizes(), tensor.strides());
  return call.moved.emplace_back(Moved{tensor, copy, written}).copy;
}

// Row: dtype, flags, storage offset or -1, rank, sizes, strides.
at::Tensor checked_tensor(PyObject* object, const int64_t*& row, Call& call) {
  const int64_t dtype = row[0], offset = row[2], rank = row[3];
  const int64_t flags = row[1];
  const bool written = flags & kWritten, grows = flags & kGrows;
  at::IntArrayRef sizes(row + 4, rank), strides(row + 4 + rank, rank);
  row += 4 + 2 * rank;
  if (!PyType_IsSubtype(type_of(object), tensor_class)) return {};
  at::Tensor tensor = unpack(object);
  if (!tensor.defined()) return {};
  const bool on_device = flags & kAnywhere ? !tensor.is_cpu() : flags & kOnDevice;
  if (on_device ? tensor.device() != call.launch->device() : !tensor.is_cpu()) return {};
  if (!is_plain(tensor) || static_cast<int64_t>(tensor.scalar_type()) != dtype ||
      tensor.sizes() != sizes || (offset >= 0 && tensor.storage_offset() != offset))
    return {};
  // Generated code takes every address as one to read from, so torch is told of a write here.
  if (written) tensor.mutable_data_ptr();
  if (!tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor() &&
      (grows || has_strides(tensor, strides)))
    return on_device ? aligned(tensor, call, written, offset >= 0) : std::move(tensor);
  // An uncompiled forward may save a tensor with other strides than were traced.
  if (written || offset > 0) return {};
  call.copied = true;
  if (has_strides(tensor, strides) && !tensor.is_non_overlapping_and_dense() &&
      !tensor._is_zerotensor())
    return span_of(tensor).resolve_conj().resolve_neg().as_strided(sizes, strides);
  return restrided(tensor, strides);
}

using Tensors = c10::SmallVector<at::Tensor, 16>;

bool read_inputs(PyObject* list, const int64_t*& row, Call& call, Tensors& inputs) {
  for (int64_t symbols = *row++; symbols > 0; symbols--)
    inputs.push_back(at::scalar_tensor(*row++, at::kLong));
  const int64_t count = *row++;
  if (PyList_Size(list) != count) return false;
  for (int64_t place = 0; place < count; place++) {
    PyObject* object = PyList_GetItem(list, place);
    switch (*row++) {
      case kTensor:
        inputs.push_back(checked_tensor(object, row, call));
        if (!inputs.back().defined()) return false;
        continue;
      case kUnread:
        inputs.emplace_back();
        continue;
      case kInt:
        if (PyLong_AsLongLong(object) != *row++) return false;
        break;
      case kFloat:
        inputs.push_back(at::scalar_tensor(PyFloat_AsDouble(object), at::kDouble));
        break;
      case kBool:
        inputs.push_back(at::scalar_tensor(PyLong_AsLongLong(object) != 0, at::kBool));
        break;
      case kFreeInt:
        inputs.push_back(at::scalar_tensor(int64_t{PyLong_AsLongLong(object)}, at::kLong));
        break;
    }
    if (PyErr_Occurred()) return false;
  }
  return true;
}

class WithoutGil {
 public:
  explicit WithoutGil(Call& call) : call_(call), outer_(current) {
    current = &call;
    call.thread_state = PyEval_SaveThread();
  }
  // Python ends a daemon thread in here, by unwinding, when the interpreter is shutting down.
  ~WithoutGil() noexcept(false) {
    current = outer_;
    PyEval_RestoreThread(call_.thread_state);
  }

 private:
  Call& call_;
  Call* outer_;
};

// Repeats on the caller's tensor what the graph did with its copy: its writes, and its views.
void move_back(const Moved& moved, Tensors& outputs) {
  if (moved.written) moved.given.copy_(moved.copy);
  const int64_t start = moved.given.storage_offset() * moved.given.element_size();
  for (at::Tensor& out : outputs)
    if (out.defined() && out.is_alias_of(moved.copy))
      out = out.new_empty({0}).set_(moved.given.storage(),
                                    start / out.element_size() + out.storage_offset(), out.sizes(),
                                    out.strides());
}

// What a recording of this call would hold fixed: each input's address, or a number's value.
PyObject* places_of(const Tensors& inputs, const Call& call) {
  if (call.copied) return none();
  std::string places;
  for (const at::Tensor& input : inputs) {
    const void* address = input.const_data_ptr();
    // A number's tensor was made for this call, and nothing else holds it.
    if (input.use_count() == 1)
      places.append(static_cast<const char*>(address), input.element_size());
    else
      places.append(reinterpret_cast<const char*>(&address), sizeof address);
  }
  return PyBytes_FromStringAndSize(places.data(), places.size());
}

using Handles = c10::SmallVector<AtenTensorHandle, 16>;

// Frees the handles.
void take(Handles& handles, at::Tensor* tensors) {
  for (size_t place = 0; place < handles.size(); place++)
    if (handles[place]) tensors[place] = tensor_of(handles[place]);
  // Outputs that turned out to be equal share one handle.
  std::sort(handles.begin(), handles.end());
  std::for_each(handles.begin(), std::unique(handles.begin(), handles.end()),
                [](AtenTensorHandle handle) { delete reinterpret_cast<at::Tensor*>(handle); });
}

// Views share one count of writes, by which autograd notices that a saved tensor has changed.
void share_versions(const Tensors& inputs, const Tensors& outputs) {
  std::unordered_map<const c10::StorageImpl*, c10::TensorImpl*> first;
  for (const Tensors* group : {&inputs, &outputs})
    for (const at::Tensor& tensor : *group) {
      if (!tensor.defined() || !tensor.has_storage() || tensor.is_inference()) continue;
      c10::TensorImpl* own = tensor.unsafeGetTensorImpl();
      c10::TensorImpl* base = first.emplace(own->storage().unsafeGetStorageImpl(), own).first->second;
      // A tensor that someone else holds, such as an input, has its count already.
      if (base != own && tensor.use_count() == 1) own->set_version_counter(base->version_counter());
    }
}

void run_without_gil(Call& call, const Tensors& inputs, const int64_t* fresh, Tensors& outputs) {
  Handles in, out(outputs.size(), nullptr);
  // The inputs are held until the GIL is back. torch takes it when a tensor is left to Python alone.
  for (const at::Tensor& input : inputs) in.push_back(handle_of(input));
  WithoutGil released(call);
  // Gives a new thread the count that torch.set_num_threads chose.
  at::internal::lazy_init_num_threads();
  if (call.launch) {
    static const stoker::Runtime runtime{stoker::call_site, stoker::conform, stoker::run_steps};
    c10::DeviceGuard on_device(call.launch->device());
    call.launch->run(in.data(), out.data(), {&runtime, call.stream, int32_t(call.launch->index)});
  } else {
    stoker::run_graph(in.data(), out.data());
  }
  take(out, outputs.data());
  for (const Moved& moved : call.moved) move_back(moved, outputs);
  // The compiler may drop an operator such as `x + 0`, and return its input.
  for (size_t place = 0; place < out.size(); place++)
    if (fresh[place]) make_own(outputs[place]);
  if (!std::all_of(fresh, fresh + out.size(), std::identity())) share_versions(inputs, outputs);
}

// run(inputs, table, run_site): the outputs, None if the inputs do not fit, or an error's text.
// For a GPU, a Launch and a stream follow. Without the stream, it gives `places_of` the inputs.
PyObject* run(PyObject*, PyObject* const* args, ssize_t count) {
  const int64_t* row = reinterpret_cast<const int64_t*>(PyBytes_AsString(args[1]));
  Call call{args[2]};
  if (count > 3) call.launch = reinterpret_cast<const Launch*>(PyBytes_AsString(args[3]));
  if (count > 4) call.stream = PyLong_AsVoidPtr(args[4]);
  try {
    c10::AutoGradMode no_grad(false);
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Tensors inputs;
    if (!read_inputs(args[0], row, call, inputs)) {
      PyErr_Clear();
      return none();
    }
    if (count == 4) return places_of(inputs, call);
    Tensors outputs(*row++);
    run_without_gil(call, inputs, row, outputs);
    PyObject* list = PyList_New(outputs.size());
    for (size_t place = 0; place < outputs.size(); place++)
      PyList_SetItem(list, place, THPVariable_Wrap(outputs[place]));
    return list;
  } catch (const SiteFailed&) {
    PyErr_Restore(call.error[0], call.error[1], call.error[2]);
    return nullptr;
  } catch (const std::exception& error) {
    const std::string text = error.what();
    return PyUnicode_DecodeUTF8(text.data(), text.size(), "replace");
  }
}

PyObject* to_python(const stoker::Value& value) {
  switch (value.kind) {
    case stoker::Value::kTensor:
      return THPVariable_Wrap(tensor_of(value.tensor));
    case stoker::Value::kInteger:
      return PyLong_FromLongLong(value.integer);
    case stoker::Value::kTruth:
      return PyBool_FromLong(value.integer);
    default:
      return PyFloat_FromDouble(value.real);
  }
}

}  // namespace

// A library for a CPU has the generated one in its place.
__attribute__((weak)) void stoker::run_graph(AtenTensorHandle*, AtenTensorHandle*) {
  throw std::runtime_error("this code is for a GPU");
}

void stoker::run_steps(AtenTensorHandle* inputs, int64_t count, AtenTensorHandle* outputs,
                       Sizes results, std::initializer_list<Step> steps) {
  size_t total = count;
  for (const Step& step : steps) total += step.fills.size();
  std::vector<at::Tensor> slots(total);
  Handles given(inputs, inputs + count);
  take(given, slots.data());
  for (const Step& step : steps) {
    Handles in, out(step.fills.size(), nullptr);
    for (int64_t slot : step.reads) in.push_back(handle_of(at::Tensor(slots[slot])));
    step.run(in.data(), out.data());
    // A step's slots follow one another.
    if (!out.empty()) take(out, &slots[*step.fills.begin()]);
    for (int64_t slot : step.frees) slots[slot].reset();
  }
  for (int64_t slot : results) *outputs++ = handle_of(at::Tensor(slots[slot]));
}

void stoker::call_site(int64_t site, bool own, std::initializer_list<Value> values,
                       std::initializer_list<AtenTensorHandle*> results) {
  Call& call = *current;
  PyEval_RestoreThread(call.thread_state);
  PyObject* list = PyList_New(values.size());
  ssize_t place = 0;
  for (const Value& value : values) PyList_SetItem(list, place++, to_python(value));
  PyObject* number = PyLong_FromLongLong(site);
  PyObject* tensors = PyObject_CallFunctionObjArgs(call.run_site, number, list, nullptr);
  if (tensors) {
    place = 0;
    for (AtenTensorHandle* result : results)
      *result = handle_of(unpack(PyList_GetItem(tensors, place++)));
  } else {
    PyErr_Fetch(&call.error[0], &call.error[1], &call.error[2]);
  }
  for (PyObject* object : {tensors, number, list}) Py_DecRef(object);
  call.thread_state = PyEval_SaveThread();
  if (!tensors) throw SiteFailed();
  if (own)
    for (AtenTensorHandle* result : results) make_own(tensor_of(*result));
}

// The linker sends generated code and kernels here. They write only to tensors of their own, and to
// inputs that `checked_tensor` has seen to. torch's function would count each read as a write.
extern "C" AOTITorchError __wrap_aoti_torch_get_data_ptr(AtenTensorHandle handle, void** data) {
  const at::Tensor& tensor = tensor_of(handle);
  const bool is_lazy_clone = c10::impl::cow::is_cow_data_ptr(tensor.storage().data_ptr());
  *data = is_lazy_clone ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  return AOTI_TORCH_SUCCESS;
}

void stoker::conform(AtenTensorHandle handle, Sizes sizes, Sizes strides) {
  at::Tensor& tensor = tensor_of(handle);
  // A kernel leaves out a result that was not asked for, such as one gradient of three.
  if (!tensor.defined()) return;
  if (tensor.sizes() != at::IntArrayRef(sizes)) {
    if (tensor.numel() == 0 || c10::multiply_integers(sizes) == 0) return;
    throw std::runtime_error("an operator gave other sizes than its fake kernel declared");
  }
  if (tensor.is_conj() || tensor.is_neg()) tensor = tensor.resolve_conj().resolve_neg();
  if (has_strides(tensor, strides)) return;
  at::Tensor copy = restrided(tensor, strides);
  if (!copy.defined())
    throw std::runtime_error("an operator gave other strides than its fake kernel declared");
  tensor = std::move(copy);
}

// Gives the `run` function.
extern "C" __attribute__((visibility("default"))) PyObject* stoker_entry(PyObject* tensor_type) {
  static PyMethodDef method{"run", run, kFastCall, nullptr};
  tensor_class = tensor_type;
  return PyCFunction_NewEx(&method, nullptr, nullptr);
}
