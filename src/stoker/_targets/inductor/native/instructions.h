// The x86 instructions that multiply terms of fewer bits, and which of them this host has. As
// assembly they need no compiler flag, so one library serves every host of its level.
#pragma once
#include <algorithm>
#include <chrono>

#include "vector.h"

namespace stoker {

// Adds to each lane four products of an unsigned byte and a signed one. Nothing saturates.
inline void add_bytes(Bits& sum, Bits unsigned_bytes, Bits signed_bytes) {
#if defined(__AVX512F__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
}

// The same on every host, but each two neighbouring products must sum to less than 2^15.
inline void add_small_bytes(Bits& sum, Bits unsigned_bytes, Bits signed_bytes) {
  Bits products;
  asm("vpmaddubsw %3, %2, %1\n vpmaddwd %4, %1, %1\n vpaddd %1, %0, %0"
      : "+v"(sum), "=&v"(products)
      : "v"(unsigned_bytes), "v"(signed_bytes), "vm"(Bits{} + 0x10001));
}

// Adds to each lane two products of signed 16-bit integers. Every host has this.
inline void add_words(Bits& sum, Bits a, Bits b) {
  Bits products;
  asm("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
}

// The products of signed 16-bit integers, over 2^15 and rounded.
inline Bits scaled_words(Bits a, Bits b) {
  asm("vpmulhrsw %1, %0, %0" : "+v"(a) : "v"(b));
  return a;
}

// Adds to each lane two products of bfloat16 values.
inline void add_pairs(Vec& sum, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

// Both vectors as bfloat16, in order.
inline Vec narrowed(Vec first, Vec second) {
  Vec both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}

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
