// Extending a tensor without copying it.
//
// The dimension that grows lies outermost, and the memory has room past the storage's end. The
// longer tensor gets a storage of its own over the same block.
#include "abi.h"
#include "shares.h"

using namespace stoker;

namespace {

// Room is left for an eighth more positions, and for at least this many.
constexpr int64_t kLeastRoom = 32;

// The storage's block, if its room can be had for this many bytes in all.
std::shared_ptr<Block> take_room(const c10::StorageImpl& storage, size_t bytes) {
  const Locked locked;
  const Share* share = share_of(storage);
  if (!share) return {};
  Block& block = *share->block;
  if (block.used != storage.nbytes() || bytes > block.capacity) return {};
  block.used = bytes;
  return share->block;
}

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

  const c10::StorageImpl& old = *past.storage().unsafeGetStorageImpl();
  int64_t offset = past.storage_offset();
  bool ends_storage = offset * term + before * each == old.nbytes();
  for (int64_t other = 0; other < past.dim(); other++)
    ends_storage &= past.size(other) == 1 || past.stride(other) == strides[other];
  std::shared_ptr<Block> block = ends_storage ? take_room(old, offset * term + after * each) : nullptr;
  if (!block) {
    const size_t capacity = (after + kHasHooks * std::max(after / 8, kLeastRoom)) * each;
    block.reset(new Block{c10::GetCPUAllocator()->allocate(capacity), after * each, capacity});
    write(past, static_cast<char*>(block->memory.get()), strides);
    offset = 0;
  }
  char* memory = static_cast<char*>(block->memory.get());
  write(more, memory + offset * term + before * each, strides);
  at::Tensor result = tensor_over(std::move(block), offset * term + after * each, past.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  *out = reinterpret_cast<AtenTensorHandle>(new at::Tensor(std::move(result)));
}
