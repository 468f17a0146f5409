// The vectors of an architecture, whose header has defined kLanes.
#pragma once
#include <cstdint>
#include <cstring>

namespace stoker {

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
// As many lanes, of fewer bits.
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Quarters __attribute__((vector_size(kLanes)));
// The upper half of a float.
enum class BFloat : uint16_t {};

[[gnu::always_inline]] inline Bits lane_numbers() {
  Bits numbers;
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; lane++) numbers[lane] = lane;
  return numbers;
}

// Each lane of `pairs` holds two bfloat16 values. This gives the first or the second of each.
inline Vec of_pairs(Vec pairs, int which) {
  return (Vec)(which ? (Bits)pairs & 0xFFFF0000 : (Bits)pairs << 16);
}

}  // namespace stoker
