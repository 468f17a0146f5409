// A loop of each format's instruction alone. Each gives the multiplications that it has done, or 0
// if the kernels do not use that instruction on this host.
#include <omp.h>

#include "arch/vector.h"

using namespace stoker;

template <typename Sum, void add(Sum&, Sum, Sum)>
int loop(int in_a_lane) {
  constexpr int kTurns = 100000;
  Sum sums[12] = {}, zero = {};
  for (int turn = 0; turn < kTurns; turn++)
#pragma GCC unroll 12
    for (Sum& sum : sums) {
      asm volatile("" : "+v"(sum));
      add(sum, zero, zero);
    }
  return kTurns * 12 * kLanes * in_a_lane;
}

extern "C" {
int loop_float32() { return loop<Vec, add_product>(1); }
int loop_bfloat16() { return has_pairs() ? loop<Vec, add_pairs>(2) : 0; }
int loop_int16() { return loop<Bits, add_words>(2); }
int loop_int8() { return has_bytes() ? loop<Bits, add_bytes>(4) : 0; }

// Reads each cache line once. Each thread takes its share as so many streams, side by side.
void read_memory(const float* memory, int64_t count, int streams) {
#pragma omp parallel
  {
    // Not a power of two, or the streams would meet in the cache's sets.
    const int64_t length = count / omp_get_num_threads() / streams - 1040;
    const float* first = memory + omp_get_thread_num() * streams * length;
    for (int64_t at = 0; at < length; at += 16)
      for (int stream = 0; stream < streams; stream++)
        asm volatile("" : : "v"(load(first + stream * length + at)));
  }
}
}
