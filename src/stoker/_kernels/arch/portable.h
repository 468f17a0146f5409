// All that the kernels need of an architecture, in plain C++. Another one is a header like this,
// named in vector.h. The tests run the kernels of every x86 CPU through it, at that CPU's width.
#pragma once
#if !defined(STOKER_LANES)
#define STOKER_LANES 4
#endif

namespace stoker {
// The floats of a vector, and the rows of two vectors each that stay in registers.
constexpr int kLanes = STOKER_LANES, kRows = kLanes == 16 ? 8 : 6;
}  // namespace stoker

#include "arch/types.h"

namespace stoker {

inline void add_product(Vec& sum, Vec a, Vec b) { sum += a * b; }
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

inline Vec square_root(Vec x) {
  for (int lane = 0; lane < kLanes; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// A NaN in `x` stays, as it does in eager.
inline Vec at_least(Vec x, Vec low) { return low > x ? low : x; }
inline Vec at_most(Vec x, Vec high) { return high < x ? high : x; }

// Fewer floats than a vector has, or none. The other lanes are 0, and their memory is not touched.
inline Vec load_part(const float* from, int64_t count) {
  Vec value = {};
  for (int lane = 0; lane < count; lane++) value[lane] = from[lane];
  return value;
}
inline void store_part(float* to, Vec value, int64_t count) {
  for (int lane = 0; lane < count; lane++) to[lane] = value[lane];
}

inline Bits zero_extended(Halves halves) { return __builtin_convertvector(halves, Bits); }
inline Bits zero_extended(Quarters bytes) { return __builtin_convertvector(bytes, Bits); }

inline Quarters low_bytes(Bits wide) { return __builtin_convertvector(wide, Quarters); }

// Each four lanes from a row of their own.
inline Vec load_fours(const float* from, int64_t stride) {
  Vec value;
  for (int lane = 0; lane < kLanes; lane += 4)
    std::memcpy((float*)&value + lane, from + lane / 4 * stride, 4 * sizeof(float));
  return value;
}

// The signed integer of `width` bits that starts at bit `shift` of each lane.
inline Bits field(Bits lanes, int shift, int width) {
  return (Bits)((Ints)(lanes << (32 - width - shift)) >> (32 - width));
}

// Adds to each lane four products of an unsigned byte and a signed one. Nothing saturates.
[[gnu::noinline]] inline void add_bytes(Bits& sum, Bits unsigned_bytes, Bits signed_bytes) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += (unsigned_bytes >> shift & 0xFF) * field(signed_bytes, shift, 8);
}

// The same without VNNI, but each two neighbouring products must sum to less than 2^15.
[[gnu::noinline]] inline void add_small_bytes(Bits& sum, Bits unsigned_bytes, Bits signed_bytes) {
  const auto product = [&](int shift) {
    return (Ints)((unsigned_bytes >> shift & 0xFF) * field(signed_bytes, shift, 8));
  };
  for (int shift = 0; shift < 32; shift += 16) {
    const Ints pair = product(shift) + product(shift + 8);
    sum += (Bits)(pair > 32767 ? Ints{} + 32767 : pair < -32768 ? Ints{} - 32768 : pair);
  }
}

// Adds to each lane two products of signed 16-bit integers.
[[gnu::noinline]] inline void add_words(Bits& sum, Bits a, Bits b) {
  sum += field(a, 0, 16) * field(b, 0, 16) + field(a, 16, 16) * field(b, 16, 16);
}

// The products of signed 16-bit integers, over 2^15 and rounded.
[[gnu::noinline]] inline Bits scaled_words(Bits a, Bits b) {
  const auto half = [&](int shift) {
    return (field(a, shift, 16) * field(b, shift, 16) + 0x4000) >> 15 & 0xFFFF;
  };
  return half(0) | half(16) << 16;
}

// Adds to each lane two products of bfloat16 values.
[[gnu::noinline]] inline void add_pairs(Vec& sum, Vec a, Vec b) {
  sum += of_pairs(a, 1) * of_pairs(b, 1);
  sum += of_pairs(a, 0) * of_pairs(b, 0);
}

// Both vectors as bfloat16, in order.
[[gnu::noinline]] inline Vec narrowed(Vec first, Vec second) {
  uint16_t both[2 * kLanes];
  for (int at = 0; at < 2 * kLanes; at++) {
    const float value = at < kLanes ? first[at] : second[at - kLanes];
    const uint32_t bits = __builtin_bit_cast(uint32_t, value);
    both[at] = value != value ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return __builtin_bit_cast(Vec, both);
}

// Whether memory delivers two streams that are fetched far ahead faster than many.
inline bool likes_few_streams() { return false; }

// Whether add_bytes and add_pairs are quick on this host.
inline bool has_bytes() { return false; }
inline bool has_pairs() { return has_bytes(); }

}  // namespace stoker
