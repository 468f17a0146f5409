// Caches whose rows repeat, as an encoder's keys do for the beams of a search.
//
// Their bytes are compared once, when a prompt's graph returns them. Until something may write to
// one, attention reads each distinct row once, and a selection of rows that would change nothing
// gives a storage over the same block.
#include <torch/library.h>
// It needs the types that the header above brings.
#include <ATen/ops/index_select_ops.h>

#include "python.h"
#include "shares.h"

using namespace stoker;

namespace {

constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.has_storage() &&
         !tensor.is_neg() && !tensor.is_conj() && !tensor._is_zerotensor() &&
         !tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

// Whether the rows of its first dimension are the parts of its storage, each of them whole.
bool fills_storage(const at::Tensor& tensor) {
  return is_plain(tensor) && tensor.dim() && tensor.numel() && tensor.is_non_overlapping_and_dense() &&
         tensor.nbytes() == tensor.storage().nbytes() && tensor.stride(0) * tensor.size(0) == tensor.numel();
}

std::shared_ptr<Block> repeating(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor.unsafeGetTensorImpl()->is_python_dispatch() || !tensor.is_cpu()) return {};
  const c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  if (!has_hook(storage) || !fills_storage(tensor)) return {};
  const Locked locked;
  const Share* share = share_of(storage);
  return share && share->block->part == tensor.stride(0) * int64_t(tensor.itemsize()) ? share->block : nullptr;
}

bool changes_nothing(const at::Tensor& index, int64_t rows, int64_t repeats) {
  if (!is_plain(index) || index.scalar_type() != at::kLong || index.sizes() != at::IntArrayRef{rows}) return false;
  const int64_t* chosen = index.const_data_ptr<int64_t>();
  for (int64_t row = 0; row < rows; row++, chosen += index.stride(0))
    if (*chosen < 0 || *chosen / repeats != row / repeats) return false;
  return true;
}

// It comes after autograd and every mode, just before the CPU's own kernel.
at::Tensor select_rows(c10::DispatchKeySet keys, const at::Tensor& self, int64_t dim, const at::Tensor& index) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey);
  if (keys.highestPriorityTypeId() == c10::DispatchKey::CPU && dim == 0)
    if (auto block = repeating(self); block && self.is_contiguous() && changes_nothing(index, self.size(0), block->repeats)) {
      at::Tensor same = tensor_over(std::move(block), self.nbytes(), self.dtype());
      same.unsafeGetTensorImpl()->set_sizes_contiguous(self.sizes());
      return same;
    }
  return at::_ops::index_select::redispatch(keys, self, dim, index);
}

int64_t repeats_in(const char* bytes, int64_t rows, int64_t part) {
  const auto repeats_last = [&](int64_t row) { return !std::memcmp(bytes + (row - 1) * part, bytes + row * part, part); };
  int64_t repeats = 1;
  while (repeats < rows && repeats_last(repeats)) repeats++;
  for (int64_t row = repeats; row < rows; row++)
    if (row % repeats && !repeats_last(row)) return 1;
  return rows % repeats ? 1 : repeats;
}

}  // namespace

#pragma GCC visibility push(default)

// Takes a result that nobody else has seen yet.
extern "C" void stoker_note_repeats(PyObject* object) {
  const at::Tensor tensor = unpack(object);
  if (!kHasHooks || !tensor.defined() || !fills_storage(tensor) || tensor.storage().use_count() > 1 ||
      !tensor.storage().resizable())
    return;
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  const int64_t part = tensor.nbytes() / tensor.size(0);
  const int64_t repeats = has_hook(storage) ? 1 : repeats_in(static_cast<const char*>(storage.data()), tensor.size(0), part);
  if (repeats == 1) return;
  // Only a process that has such a cache gets the kernel, and keeps it.
  static const auto& registered = (new torch::Library(torch::Library::IMPL, "aten", kKey, "stoker", 0))
                                      ->impl("index_select", TORCH_FN(select_rows));
  c10::DataPtr& memory = storage._mutable_data_ptr_no_checks();
  memory = new_share(std::shared_ptr<Block>(new Block{std::move(memory), storage.nbytes(), storage.nbytes(), repeats, part}));
  set_hook(storage, separate);
}

// How many neighbours along the first dimension are known to be equal.
extern "C" int64_t stoker_repeats_of(const at::Tensor* tensor) {
  const auto block = repeating(*tensor);
  return block ? block->repeats : 1;
}

#pragma GCC visibility pop
