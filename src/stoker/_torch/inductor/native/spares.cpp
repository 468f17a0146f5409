// Memory for the caches of beams, kept from one search to the next.
//
// Faulting fresh memory in for an encoder's keys, once for each beam, can take longer than the whole
// search. So large blocks of the size of the latest such cache come back here when they are freed.
// There are never more than were in use at once, and Linux takes them when memory is short.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <utility>
#include <vector>

#include "ops/memory.h"
#include "shares.h"

using namespace stoker;

namespace {

struct Lent {
  c10::DataPtr memory;
  size_t bytes;
};

std::atomic<size_t> spare_bytes = 0;
// Never freed, since a daemon thread may drop a tensor during exit.
auto& spares = *new std::vector<c10::DataPtr>;

void take_back(void* context) {
  const std::unique_ptr<Lent> lent(static_cast<Lent*>(context));
  if (lent->bytes != spare_bytes) return;
  const uintptr_t page = getpagesize(), start = uintptr_t(lent->memory.get()), first = (start + page - 1) / page * page;
  if (madvise((void*)first, (start + lent->bytes - first) / page * page, MADV_FREE)) return;
  const Locked locked;
  if (lent->bytes == spare_bytes) spares.push_back(std::move(lent->memory));
}

void lend(c10::DataPtr& memory, size_t bytes) {
  void* const address = memory.get();
  if (memory.get_deleter() != take_back) memory = {address, new Lent{std::move(memory), bytes}, take_back, c10::kCPU};
}

// Those of another size are freed once the lock is open.
void keep_only(size_t bytes) {
  std::vector<c10::DataPtr> others;
  const Locked locked;
  if (spare_bytes.exchange(bytes) != bytes) others.swap(spares);
}

}  // namespace

void stoker::keep_when_freed(c10::DataPtr& memory, size_t bytes) {
  if (bytes >= kLargeBytes) keep_only(bytes), lend(memory, bytes);
}

#pragma GCC visibility push(default)

// Takes a new tensor, whose memory has not been touched.
extern "C" void stoker_use_spare(AtenTensorHandle tensor) {
  c10::StorageImpl& storage = *reinterpret_cast<at::Tensor*>(tensor)->storage().unsafeGetStorageImpl();
  if (storage.nbytes() != spare_bytes) return;
  c10::DataPtr &memory = storage._mutable_data_ptr_no_checks(), fresh;
  {
    const Locked locked;
    if (storage.nbytes() == spare_bytes && !spares.empty())
      fresh = std::exchange(memory, std::move(spares.back())), spares.pop_back();
  }
  lend(memory, storage.nbytes());
}

extern "C" void stoker_drop_spares() { keep_only(0); }

#pragma GCC visibility pop
