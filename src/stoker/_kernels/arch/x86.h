// AVX2 and AVX-512. portable.h says what each function does. VNNI and BF16 are assembly, which needs
// no compiler flag, so one library serves every host of its level.
#pragma once
#include <algorithm>
#include <chrono>

namespace stoker {
// library.py has the same widths, because weights are packed for them.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kRows = 8;
#else
constexpr int kLanes = 8, kRows = 6;
#endif
}  // namespace stoker

#include "arch/types.h"

namespace stoker {

// Left to itself, GCC moves the sums between registers and spills some.
inline void add_product(Vec& sum, Vec a, Vec b) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

inline Vec square_root(Vec x) {
  asm("vsqrtps %0, %0" : "+v"(x));
  return x;
}

// GCC would compare and then blend.
inline Vec at_least(Vec x, Vec low) {
  asm("vmaxps %0, %1, %0" : "+v"(x) : "v"(low));
  return x;
}
inline Vec at_most(Vec x, Vec high) {
  asm("vminps %0, %1, %0" : "+v"(x) : "v"(high));
  return x;
}

#if defined(__AVX512F__)
inline Vec fma(Vec a, Vec b, Vec c) { return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4); }
inline uint16_t first_lanes(int64_t count) { return (1u << std::max<int64_t>(count, 0)) - 1; }
inline Vec load_part(const float* from, int64_t count) {
  return __builtin_ia32_loadups512_mask(from, Vec{}, first_lanes(count));
}
inline void store_part(float* to, Vec value, int64_t count) {
  __builtin_ia32_storeups512_mask(to, value, first_lanes(count));
}
#else
inline Vec fma(Vec a, Vec b, Vec c) { return __builtin_ia32_vfmaddps256(a, b, c); }
inline Ints first_lanes(int64_t count) { return (Ints)lane_numbers() < int32_t(count); }
inline Vec load_part(const float* from, int64_t count) {
  return __builtin_ia32_maskloadps256((const Vec*)from, first_lanes(count));
}
inline void store_part(float* to, Vec value, int64_t count) {
  __builtin_ia32_maskstoreps256((Vec*)to, first_lanes(count), value);
}
#endif

// GCC would convert these piece by piece.
inline Bits zero_extended(Halves halves) {
  Bits wide;
  asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(halves));
  return wide;
}
inline Bits zero_extended(Quarters bytes) {
  Bits wide;
  asm("vpmovzxbd %1, %0" : "=v"(wide) : "m"(bytes));
  return wide;
}
inline Quarters low_bytes(Bits wide) {
  Quarters bytes;
  asm("vpmovdb %1, %0" : "=v"(bytes) : "v"(wide));
  return bytes;
}

inline Vec load_fours(const float* from, int64_t stride) {
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  typedef float Eight __attribute__((vector_size(32)));
  const auto pair = [&](const float* first) {
    Eight both;
    asm("vinsertf128 $1, %2, %t1, %0"
        : "=x"(both)
        : "x"(*(const Four*)first), "m"(*(const Four*)(first + stride)));
    return both;
  };
#if defined(__AVX512F__)
  Vec all;
  asm("vinsertf32x8 $1, %2, %g1, %0" : "=v"(all) : "v"(pair(from)), "v"(pair(from + 2 * stride)));
  return all;
#else
  return pair(from);
#endif
}

inline void add_bytes(Bits& sum, Bits unsigned_bytes, Bits signed_bytes) {
#if defined(__AVX512F__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
}

inline void add_small_bytes(Bits& sum, Bits unsigned_bytes, Bits signed_bytes) {
  Bits products;
  asm("vpmaddubsw %3, %2, %1\n vpmaddwd %4, %1, %1\n vpaddd %1, %0, %0"
      : "+v"(sum), "=&v"(products)
      : "v"(unsigned_bytes), "v"(signed_bytes), "vm"(Bits{} + 0x10001));
}

inline void add_words(Bits& sum, Bits a, Bits b) {
  Bits products;
  asm("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
}

inline Bits scaled_words(Bits a, Bits b) {
  asm("vpmulhrsw %1, %0, %0" : "+v"(a) : "v"(b));
  return a;
}

inline void add_pairs(Vec& sum, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

inline Vec narrowed(Vec first, Vec second) {
  Vec both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}

// On a Zen 5, two streams read 1.5 times as fast as eight.
inline bool likes_few_streams() { return kLanes == 16 && __builtin_cpu_is("amd"); }

inline bool has_bytes() {
  return kLanes == 16 ? __builtin_cpu_supports("avx512vnni") : __builtin_cpu_supports("avxvnni");
}

template <void add(Vec&, Vec, Vec)>
auto time_of() {
  Vec sums[12] = {}, zero = {};
  const auto began = std::chrono::steady_clock::now();
  for (int turn = 0; turn < 500; turn++)
#pragma GCC unroll 12
    for (Vec& sum : sums) {
      asm volatile("" : "+v"(sum));
      add(sum, zero, zero);
    }
  return std::chrono::steady_clock::now() - began;
}

// Some CPUs have the instruction, but take as long for it as for two multiplications in float32.
inline bool has_pairs() {
  if (!__builtin_cpu_supports("avx512bf16")) return false;
  static const bool faster = [] {
    auto pairs = time_of<add_pairs>(), floats = time_of<add_product>();
    for (int round = 0; round < 30; round++) {
      pairs = std::min(pairs, time_of<add_pairs>());
      floats = std::min(floats, time_of<add_product>());
    }
    return 2 * pairs < 3 * floats;
  }();
  return faster;
}

}  // namespace stoker
