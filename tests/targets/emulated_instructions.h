// native/instructions.h in plain C++, after Intel's manual, for CPUs that lack the instructions.
#pragma once
#include <cstdlib>

#include "vector.h"

namespace stoker {

// The signed integer of `width` bits that starts at bit `shift` of each lane.
inline Bits field(Bits lanes, int shift, int width) {
  return (Bits)((Ints)(lanes << (32 - width - shift)) >> (32 - width));
}

[[gnu::noinline]] inline void add_bytes(Bits& sum, Bits unsigned_bytes, Bits signed_bytes) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += (unsigned_bytes >> shift & 0xFF) * field(signed_bytes, shift, 8);
}

[[gnu::noinline]] inline void add_small_bytes(Bits& sum, Bits unsigned_bytes, Bits signed_bytes) {
  const auto product = [&](int shift) {
    return (Ints)((unsigned_bytes >> shift & 0xFF) * field(signed_bytes, shift, 8));
  };
  for (int shift = 0; shift < 32; shift += 16) {
    const Ints pair = product(shift) + product(shift + 8);
    sum += (Bits)(pair > 32767 ? Ints{} + 32767 : pair < -32768 ? Ints{} - 32768 : pair);
  }
}

[[gnu::noinline]] inline void add_words(Bits& sum, Bits a, Bits b) {
  sum += field(a, 0, 16) * field(b, 0, 16) + field(a, 16, 16) * field(b, 16, 16);
}

[[gnu::noinline]] inline Bits scaled_words(Bits a, Bits b) {
  const auto half = [&](int shift) {
    return (field(a, shift, 16) * field(b, shift, 16) + 0x4000) >> 15 & 0xFFFF;
  };
  return half(0) | half(16) << 16;
}

[[gnu::noinline]] inline void add_pairs(Vec& sum, Vec a, Vec b) {
  sum += of_pairs(a, 1) * of_pairs(b, 1);
  sum += of_pairs(a, 0) * of_pairs(b, 0);
}

[[gnu::noinline]] inline Vec narrowed(Vec first, Vec second) {
  uint16_t both[2 * kLanes];
  for (int at = 0; at < 2 * kLanes; at++) {
    const float value = at < kLanes ? first[at] : second[at - kLanes];
    const uint32_t bits = __builtin_bit_cast(uint32_t, value);
    both[at] = value != value ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return __builtin_bit_cast(Vec, both);
}

inline bool has_bytes() { return std::getenv("EMULATE_VNNI_AND_BF16"); }
inline bool has_pairs() { return has_bytes(); }

}  // namespace stoker
