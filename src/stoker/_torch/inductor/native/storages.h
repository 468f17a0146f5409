// torch's hook on a storage, and the lock for what such hooks change.
#pragma once
#include <c10/core/StorageImpl.h>
#include <pthread.h>

#include <mutex>

namespace stoker {

// torch calls a storage's hook before it next hands out an address to write to, and then drops it.
// Older versions have only their own copy-on-write there, which two threads cannot enter safely.
#if __has_include(<c10/core/StorageMaterializer.h>)
constexpr bool kHasHooks = true;
inline bool has_hook(const c10::StorageImpl& storage) { return storage.has_materializer(); }
inline void set_hook(c10::StorageImpl& storage, c10::MaterializeFn hook) { storage.set_materializer(hook); }
#else
constexpr bool kHasHooks = false;
inline bool has_hook(const c10::StorageImpl&) { return false; }
inline void set_hook(c10::StorageImpl&, void (*)(c10::StorageImpl*)) {}
#endif

class Locked {
  static inline std::mutex lock_;
  static inline const int forks_ =
      pthread_atfork([] { lock_.lock(); }, [] { lock_.unlock(); }, [] { lock_.unlock(); });
  const std::lock_guard<std::mutex> held_{lock_};
};

}  // namespace stoker
