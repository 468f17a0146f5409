// Extending a tensor without copying it.
//
// The dimension that grows lies outermost, and the memory has room past the storage's end. The
// longer tensor gets a storage of its own, which shares that memory by torch's copy-on-write. So a
// write to either tensor copies it first, and so does taking its address.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/COW.h>
#include <pthread.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

#include "abi.h"

namespace {

using Storage = c10::intrusive_ptr<c10::StorageImpl>;

// Room is left for an eighth more positions, and for at least this many.
constexpr int64_t kLeastRoom = 32;

// The one storage of some memory that may take its room. A second continuation finds none.
struct Tip {
  // It keeps the storage's address from being reused, but not its memory.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  const void *memory, *sharing;
  size_t used, capacity;
};

class Tips {
 public:
  // The bytes that the storage's memory has, or 0 if it has no room to give.
  static size_t take(const c10::StorageImpl& storage) {
    const std::lock_guard held(lock_);
    const auto found = all_.extract(&storage);
    if (!found) return 0;
    const Tip& tip = found.mapped();
    // Once it has been written to, someone may hold its address.
    const c10::DataPtr& memory = storage.data_ptr();
    const bool is_untouched = c10::impl::cow::is_cow_data_ptr(memory) && memory.get() == tip.memory &&
                              memory.get_context() == tip.sharing && storage.nbytes() == tip.used;
    return is_untouched ? tip.capacity : 0;
  }

  static void add(const Storage& storage, size_t capacity) {
    [[maybe_unused]] static const int forks = pthread_atfork(
        [] { lock_.lock(); }, [] { lock_.unlock(); }, [] { lock_.unlock(); });
    const std::lock_guard held(lock_);
    if (all_.size() >= next_sweep_) {
      std::erase_if(all_, [](const auto& entry) { return entry.second.storage.expired(); });
      next_sweep_ = 2 * all_.size() + 64;
    }
    const c10::DataPtr& memory = storage->data_ptr();
    all_.emplace(storage.get(), Tip{c10::weak_intrusive_ptr(storage), memory.get(),
                                    memory.get_context(), storage->nbytes(), capacity});
  }

 private:
  static inline std::mutex lock_;
  static inline std::unordered_map<const c10::StorageImpl*, Tip> all_;
  static inline size_t next_sweep_ = 0;
};

// Copies `from` into memory with these strides, from the dimension `dim` on.
void write(const at::Tensor& from, const char* source, char* to, at::IntArrayRef strides, int64_t dim) {
  const int64_t size = from.sizes()[dim], term = from.element_size(), step = from.strides()[dim] * term;
  const bool is_last = dim == from.dim() - 1;
  if (is_last && step == term) return (void)std::memcpy(to, source, size * term);
  for (int64_t at = 0; at < size; at++, source += step, to += strides[dim] * term)
    if (is_last) std::memcpy(to, source, term);
    else write(from, source, to, strides, dim + 1);
}

void write(const at::Tensor& from, char* to, at::IntArrayRef strides) {
  if (from.numel()) write(from, static_cast<const char*>(from.const_data_ptr()), to, strides, 0);
}

at::Tensor& tensor_of(AtenTensorHandle handle) { return *reinterpret_cast<at::Tensor*>(handle); }

}  // namespace

void stoker::append(AtenTensorHandle start, AtenTensorHandle end, int64_t dim, AtenTensorHandle* out) {
  const at::Tensor &past = tensor_of(start), &more = tensor_of(end);
  c10::SmallVector<int64_t, 5> sizes(past.sizes().begin(), past.sizes().end()), strides(sizes);
  int64_t position = 1;
  for (int64_t other = past.dim(); other-- > 0;)
    if (other != dim) strides[other] = position, position *= std::max<int64_t>(sizes[other], 1);
  strides[dim] = position;
  const int64_t term = past.element_size(), before = sizes[dim], after = sizes[dim] += more.size(dim);
  const size_t each = position * term;

  c10::StorageImpl& old = *past.storage().unsafeGetStorageImpl();
  int64_t offset = past.storage_offset();
  bool ends_storage = offset * term + before * each == old.nbytes();
  for (int64_t other = 0; other < past.dim(); other++)
    ends_storage &= past.size(other) == 1 || past.stride(other) == strides[other];
  size_t capacity = ends_storage ? Tips::take(old) : 0;
  Storage storage;
  if (capacity && offset * term + after * each <= capacity) {
    storage = c10::impl::cow::lazy_clone_storage(old);
  } else {
    offset = 0, capacity = (after + std::max(after / 8, kLeastRoom)) * each;
    const auto fresh = c10::make_intrusive<c10::StorageImpl>(
        c10::StorageImpl::use_byte_size_t(), capacity, c10::GetCPUAllocator(), true);
    write(past, static_cast<char*>(fresh->mutable_data()), strides);
    // An allocator that has a context of its own cannot share.
    if (!(storage = c10::impl::cow::lazy_clone_storage(*fresh))) storage = fresh;
  }
  storage->set_nbytes(offset * term + after * each);
  write(more, static_cast<char*>(const_cast<void*>(storage->data())) + offset * term + before * each, strides);
  Tips::add(storage, capacity);

  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(std::move(storage)), c10::DispatchKeySet(c10::DispatchKey::CPU), past.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  *out = reinterpret_cast<AtenTensorHandle>(new at::Tensor(std::move(result)));
}
