// Two operators that a search for tokens calls between its steps, with eager's very results.
//
// A cache's rows may repeat, as an encoder's keys do for beams. Its bytes are compared once, when a
// prompt's graph returns it. Until something may write to it, attention reads each distinct row
// once, and an `index_select` that would change nothing gives a storage over the same block.
//
// `isin` looks tokens up in a table, where torch sorts the vocabulary.
#include <ATen/EmptyTensor.h>
#include <torch/library.h>
// These need the types that the header above brings.
#include <ATen/ops/index_select_ops.h>
#include <ATen/ops/isin_ops.h>

#include "python.h"
#include "shares.h"

using namespace stoker;

namespace {

// A kernel at this key comes after autograd and every mode, just before the CPU's own.
constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;
constexpr c10::DispatchKeySet kLater(c10::DispatchKeySet::FULL_AFTER, kKey);
// A table of so many tokens is quicker to fill than a vocabulary is to sort.
constexpr int64_t kLeastTokens = 1024, kMostTokens = 1 << 20;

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
  const bool is_wide = index.scalar_type() == at::kLong;
  if (!is_plain(index) || !(is_wide || index.scalar_type() == at::kInt) || index.sizes() != at::IntArrayRef{rows})
    return false;
  for (int64_t row = 0; row < rows; row++) {
    const int64_t at = row * index.stride(0);
    const int64_t chosen = is_wide ? index.const_data_ptr<int64_t>()[at] : index.const_data_ptr<int32_t>()[at];
    if (chosen < 0 || chosen / repeats != row / repeats) return false;
  }
  return true;
}

at::Tensor select_rows(c10::DispatchKeySet keys, const at::Tensor& self, int64_t dim, const at::Tensor& index) {
  keys = keys & kLater;
  if (keys.highestPriorityTypeId() == c10::DispatchKey::CPU && dim == 0)
    if (auto block = repeating(self); block && self.is_contiguous() && changes_nothing(index, self.size(0), block->repeats)) {
      at::Tensor same = tensor_over(std::move(block), self.nbytes(), self.dtype());
      same.unsafeGetTensorImpl()->set_sizes_contiguous(self.sizes());
      return same;
    }
  return at::_ops::index_select::redispatch(keys, self, dim, index);
}

bool is_list_of_tokens(const at::Tensor& tensor) {
  return is_plain(tensor) && tensor.scalar_type() == at::kLong && tensor.dim() == 1 && tensor.is_contiguous();
}

at::Tensor look_up(c10::DispatchKeySet keys, const at::Tensor& all, const at::Tensor& some, bool unique, bool invert) {
  keys = keys & kLater;
  if (keys.highestPriorityTypeId() == c10::DispatchKey::CPU && !unique && is_list_of_tokens(all) &&
      is_list_of_tokens(some) && all.numel() >= kLeastTokens) {
    const int64_t *first = some.const_data_ptr<int64_t>(), *token = all.const_data_ptr<int64_t>();
    const std::vector<uint64_t> wanted(first, first + some.numel());
    const uint64_t last = wanted.empty() ? 0 : *std::max_element(wanted.begin(), wanted.end());
    if (last < kMostTokens) {
      std::vector<uint8_t> table(last + 2, invert);
      for (uint64_t each : wanted) table[each] = !invert;
      at::Tensor found = at::detail::empty_cpu(all.sizes(), at::kBool, false, std::nullopt);
      bool* const out = found.mutable_data_ptr<bool>();
      for (int64_t at = 0, count = all.numel(); at < count; at++) out[at] = table[std::min<uint64_t>(token[at], last + 1)];
      return found;
    }
  }
  return at::_ops::isin_Tensor_Tensor::redispatch(keys, all, some, unique, invert);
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
  // Only a process that decodes gets these kernels, and it keeps them.
  static const auto& registered = (new torch::Library(torch::Library::IMPL, "aten", kKey, "stoker", 0))
                                      ->impl("index_select", TORCH_FN(select_rows))
                                      .impl("isin.Tensor_Tensor", TORCH_FN(look_up));
  const at::Tensor tensor = unpack(object);
  if (!kHasHooks || !tensor.defined() || !fills_storage(tensor) || tensor.storage().use_count() > 1 ||
      !tensor.storage().resizable())
    return;
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  const int64_t part = tensor.nbytes() / tensor.size(0);
  const int64_t repeats = has_hook(storage) ? 1 : repeats_in(static_cast<const char*>(storage.data()), tensor.size(0), part);
  if (repeats == 1) return;
  c10::DataPtr& memory = storage._mutable_data_ptr_no_checks();
  keep_when_freed(memory, storage.nbytes());
  memory = new_share(std::shared_ptr<Block>(new Block{std::move(memory), storage.nbytes(), storage.nbytes(), repeats, part}));
  set_hook(storage, separate);
}

// How many neighbours along the first dimension are known to be equal.
extern "C" int64_t stoker_repeats_of(const at::Tensor* tensor) {
  const auto block = repeating(*tensor);
  return block ? block->repeats : 1;
}

#pragma GCC visibility pop
