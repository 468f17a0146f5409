// Sharing work out among OpenMP's threads.
#pragma once
#include <omp.h>

#include <algorithm>
#include <exception>
#include <memory>

#include "arch/vector.h"

namespace stoker {

struct Range {
  int64_t begin, end;
};

// One of `parts` even shares of `count` things.
inline Range share_of(int64_t count, int64_t part, int64_t parts) {
  return {count * part / parts, count * (part + 1) / parts};
}

// Uninitialised floats, aligned to a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t count) : memory_(count ? new char[count * sizeof(float) + 64] : nullptr) {}
  float* get() const {
    return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory_.get()) + 63) / 64 * 64);
  }

 private:
  std::unique_ptr<char[]> memory_;
};

// How many threads this many multiplications are worth. A task that was shared out has one.
inline int threads_for(int64_t work) {
  return work >> 17 && !omp_in_parallel() ? std::min<int64_t>(work >> 16, omp_get_max_threads()) : 1;
}

// Calls task(index, scratch) for each index, with `floats` of scratch space for each thread.
template <typename Task>
void share(int64_t count, int threads, int64_t floats, const Task& task) {
  threads = std::clamp<int64_t>(count, 1, threads);
  floats = ceil_div(floats, 16) * 16;
  const Scratch scratch(threads * floats);
  const auto run = [&](int64_t me, int64_t team) __attribute__((noinline)) {
    const Range mine = share_of(count, me, team);
    for (int64_t index = mine.begin; index < mine.end; index++) task(index, scratch.get() + me * floats);
  };
  if (threads == 1) return run(0, 1);
  std::exception_ptr error;
  // The team keeps its size, because resizing it starts and ends threads.
#pragma omp parallel
  try {
    const int me = omp_get_thread_num(), team = std::min(threads, omp_get_num_threads());
    if (me < team) run(me, team);
  } catch (...) {
#pragma omp critical
    error = std::current_exception();
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace stoker
