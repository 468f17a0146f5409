// Telling whether weights have changed: quickly by their marks, and slowly by their checksums.
#include <ATen/Parallel.h>

#include <cstring>
#include <unordered_map>
#include <vector>

#include "python.h"
#include "storages.h"

using namespace stoker;

namespace {

// A stretch of a storage's life in which torch has handed out no address to write to.
struct Epoch {
  // This keeps the storage's address from being reused, but not its memory.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  int64_t number;
};

// Never freed, since a daemon thread may write to a weight during exit.
auto& epochs = *new std::unordered_map<const c10::StorageImpl*, Epoch>;
int64_t latest = 0;
size_t next_sweep = 0;

void end_epoch(c10::StorageImpl* storage) {
  const Locked locked;
  epochs.erase(storage);
}

// A storage that cannot take the hook gets a new number each time.
int64_t epoch_of(const c10::Storage& given) {
  c10::StorageImpl& storage = *given.unsafeGetStorageImpl();
  if (has_hook(storage)) {
    const auto found = epochs.find(&storage);
    return found == epochs.end() ? ++latest : found->second.number;
  }
  if (epochs.size() >= next_sweep) {
    std::erase_if(epochs, [](const auto& entry) { return entry.second.storage.expired(); });
    next_sweep = 2 * epochs.size() + 64;
  }
  epochs.insert_or_assign(&storage, Epoch{given.getWeakStorageImpl(), ++latest});
  set_hook(storage, end_epoch);
  return latest;
}

// The bytes from its first element to its last. Offloading shrinks a storage and leaves its tensors
// as they were, so there may be none.
std::string_view bytes_of(const at::Tensor& tensor) {
  int64_t span = tensor.numel() > 0;
  for (int64_t dim = 0; span && dim < tensor.dim(); dim++) span += (tensor.size(dim) - 1) * tensor.stride(dim);
  const c10::Storage& storage = tensor.storage();
  const size_t start = tensor.storage_offset() * tensor.itemsize(), size = span * tensor.itemsize();
  if (!tensor.is_cpu() || !storage.data() || start + size > storage.nbytes()) return {};
  return {static_cast<const char*>(storage.data()) + start, size};
}

constexpr int64_t kLine = 64;
constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;

// Each word is mixed with its place, and the results are added, so that parts add up to the whole.
uint64_t mixed(uint64_t word, uint64_t place) {
  const uint64_t keyed = word ^ place;
  return uint64_t{uint32_t(keyed)} * uint32_t(keyed >> 32) + (word << 32 | word >> 32);
}

uint64_t sum_of(const char* bytes, int64_t start, int64_t stop) {
  uint64_t sum = 0, word, place = (start / 8 + 1) * kOdd;
  const int64_t words = (stop - start) / 8;
#pragma omp simd reduction(+ : sum) linear(place : kOdd) private(word)
  for (int64_t at = 0; at < words; at++) {
    std::memcpy(&word, bytes + start + 8 * at, 8);
    sum += mixed(word, place);
    place += kOdd;
  }
  if ((stop - start) % 8 == 0) return sum;
  word = 0;
  std::memcpy(&word, bytes + start + 8 * words, (stop - start) % 8);
  return sum + mixed(word, place);
}

}  // namespace

#pragma GCC visibility push(default)

// Three words for each tensor. Tensors that give the same words again have not been written to
// through torch in between.
extern "C" PyObject* stoker_marks(PyObject* list) {
  std::vector<at::Tensor> tensors(PyList_Size(list));
  for (size_t place = 0; place < tensors.size(); place++)
    if (!(tensors[place] = unpack(PyList_GetItem(list, place))).defined()) return nullptr;
  std::vector<int64_t> words;
  words.reserve(3 * tensors.size());
  {
    const Locked locked;
    for (const at::Tensor& tensor : tensors) {
      const bool is_stored = tensor.has_storage() && !tensor.unsafeGetTensorImpl()->is_python_dispatch();
      // The count of writes goes up after a write, and so shows one that was under way earlier.
      uint64_t rest = tensor.is_inference() ? 0 : tensor._version();
      for (int64_t stride : is_stored ? tensor.strides() : at::IntArrayRef()) rest = rest * kOdd + stride;
      words.push_back(is_stored ? epoch_of(tensor.storage()) : ++latest);
      words.push_back(is_stored ? int64_t(tensor.storage().data()) + tensor.storage_offset() * tensor.itemsize() : 0);
      words.push_back(rest);
    }
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()), 8 * words.size());
}

// Of a tensor's bytes from `start`, a multiple of 64, up to `stop`.
extern "C" uint64_t stoker_checksum(PyObject* object, int64_t start, int64_t stop) {
  const at::Tensor tensor = unpack(object);
  if (!tensor.defined() || !tensor.has_storage() || tensor.unsafeGetTensorImpl()->is_python_dispatch()) return 0;
  const std::string_view bytes = bytes_of(tensor);
  stop = std::min<int64_t>(stop, bytes.size());
  void* thread = stop - start > 1 << 16 ? PyEval_SaveThread() : nullptr;
  const uint64_t sum = at::parallel_reduce(
      start / kLine, (stop + kLine - 1) / kLine, 2048, uint64_t{0},
      [&](int64_t first, int64_t end, uint64_t) { return sum_of(bytes.data(), first * kLine, std::min(end * kLine, stop)); },
      std::plus());
  if (thread) PyEval_RestoreThread(thread);
  return sum;
}

#pragma GCC visibility pop
