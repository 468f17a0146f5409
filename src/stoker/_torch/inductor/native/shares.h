// Storages that lie in one block of memory, and behave as though each had its own.
//
// Before torch hands out an address to write to, it calls `separate`, so no storage ever sees a
// write to another.
#pragma once
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <memory>

#include "storages.h"

namespace stoker {

struct Block {
  c10::DataPtr memory;
  // Only a storage of `used` bytes may take the room, so a second continuation finds none.
  size_t used, capacity;
  // It is so many equal parts of `part` bytes, then as many of another, and so on.
  int64_t repeats = 1, part = 0;
};

// What a storage owns. It keeps the block beside its own copy, since a thread may be reading that.
struct Share {
  std::shared_ptr<Block> block;
  bool is_separate = !kHasHooks;
  c10::DataPtr copy;
};

// spares.cpp, for the memory of a cache whose rows repeat.
void keep_when_freed(c10::DataPtr& memory, size_t bytes);

inline void release(void* share) { delete static_cast<Share*>(share); }

// With the lock held. Null once the storage may have been written to, or has other memory.
inline Share* share_of(const c10::StorageImpl& storage) {
  Share* share = storage.data_ptr().cast_context<Share>(release);
  return share && !share->is_separate ? share : nullptr;
}

inline void separate(c10::StorageImpl* storage) {
  const Locked locked;
  Share* share = share_of(*storage);
  if (!share) return;
  if (share->block.use_count() > 1) {
    share->copy = c10::GetCPUAllocator()->allocate(storage->nbytes());
    std::memcpy(share->copy.get(), storage->data(), storage->nbytes());
    // Both addresses stay valid, and hold the same bytes, so a reader may see either.
    c10::DataPtr& memory = storage->_mutable_data_ptr_no_checks();
    memory.release_context();
    memory = {share->copy.get(), share, release, c10::kCPU};
  }
  share->is_separate = true;
}

inline c10::DataPtr new_share(std::shared_ptr<Block> block) {
  void* memory = block->memory.get();
  return {memory, new Share{std::move(block)}, release, c10::kCPU};
}

// A tensor without a layout yet, whose storage is the start of the block.
inline at::Tensor tensor_over(std::shared_ptr<Block> block, size_t bytes, caffe2::TypeMeta dtype) {
  auto storage = c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), bytes,
                                                       new_share(std::move(block)), c10::GetCPUAllocator(), true);
  set_hook(*storage, separate);
  return at::detail::make_tensor<c10::TensorImpl>(c10::Storage(std::move(storage)),
                                                  c10::DispatchKeySet(c10::DispatchKey::CPU), dtype);
}

}  // namespace stoker
