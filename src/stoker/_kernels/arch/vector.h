// The platform's widest float vector: loading, storing and folding it.
#pragma once
#if defined(__AVX2__) && !defined(STOKER_LANES)
#include "arch/x86.h"
#else
#include "arch/portable.h"
#endif

namespace stoker {

// A tile of kRows by kPanel results stays in registers.
constexpr int kPanel = 2 * kLanes;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Subtracting zero keeps the sign of a zero, so the compiler makes a plain broadcast of it.
inline Vec splat(float value) { return value - Vec{}; }

// Lanes past `count` read as 0, and are not written.
[[gnu::always_inline]] inline Vec load(const float* from, int64_t count = kLanes) {
  if (count < kLanes) return load_part(from, count);
  Vec value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

[[gnu::always_inline]] inline void store(float* to, Vec value, int64_t count = kLanes) {
  if (count < kLanes) return store_part(to, value, count);
  std::memcpy(to, &value, sizeof value);
}

// The first `count` lanes of `value`, and then `rest`.
inline Vec up_to(int64_t count, Vec value, float rest) {
  return count >= kLanes ? value : (Ints)lane_numbers() < int32_t(count) ? value : splat(rest);
}

inline float widened(float value) { return value; }
inline float widened(BFloat value) { return __builtin_bit_cast(float, uint32_t(value) << 16); }

inline Vec load(const BFloat* from, int64_t count = kLanes) {
  if (count < kLanes) {
    BFloat part[kLanes];
    for (int lane = 0; lane < kLanes; lane++) part[lane] = lane < count ? from[lane] : BFloat{};
    return load(part);
  }
  Halves halves;
  std::memcpy(&halves, from, sizeof halves);
  return (Vec)(zero_extended(halves) << 16);
}

// Four terms of kLanes rows, as four vectors.
[[gnu::always_inline]] inline void transpose(const float* from, int64_t stride, Vec (&terms)[4]) {
  const Bits lane = lane_numbers(), four = lane / 4 * 4, at = lane % 4;
  const Bits low = four + at / 2 + at % 2 * kLanes, first = four + at % 2 + at / 2 * kLanes;
  Vec in[4];
#pragma GCC unroll 4
  for (int r = 0; r < 4; r++) in[r] = load_fours(from + r * stride, 4 * stride);
  const Vec a = __builtin_shuffle(in[0], in[1], low), b = __builtin_shuffle(in[0], in[1], low + 2);
  const Vec c = __builtin_shuffle(in[2], in[3], low), d = __builtin_shuffle(in[2], in[3], low + 2);
  terms[0] = __builtin_shuffle(a, c, first), terms[1] = __builtin_shuffle(a, c, first + 2);
  terms[2] = __builtin_shuffle(b, d, first), terms[3] = __builtin_shuffle(b, d, first + 2);
}

// Lane i of the result is all lanes of values[i], folded into one. The values are used up.
template <typename Fold>
[[gnu::always_inline]] inline Bits fold_each(Bits (&values)[kLanes], const Fold& fold) {
  // First within each four lanes, where shuffles are cheap, and then whole fours at a time.
  const Bits lane = lane_numbers(), four = lane / 4 * 4;
  const Bits within = four + lane % 2 * 2 + lane / 2 % 2 * kLanes, across = 2 * four + lane % 4;
#pragma GCC unroll 4
  for (int count = kLanes / 2; count; count /= 2) {
    const bool is_within = count >= kLanes / 4;
    const Bits first = is_within ? within : across, second = first + (is_within ? 1 : 4);
#pragma GCC unroll 8
    for (int i = 0; i < count; i++)
      values[i] = fold(__builtin_shuffle(values[2 * i], values[2 * i + 1], first),
                       __builtin_shuffle(values[2 * i], values[2 * i + 1], second));
  }
  return values[0];
}

template <typename Fold>
[[gnu::always_inline]] inline float fold_lanes(Vec value, const Fold& fold) {
#pragma GCC unroll 4
  for (int apart = kLanes / 2; apart; apart /= 2)
    value = fold(value, __builtin_shuffle(value, lane_numbers() ^ apart));
  return value[0];
}

inline float total(Vec value) {
  return fold_lanes(value, [](Vec a, Vec b) { return a + b; });
}

// Lane i of the result is the total of values[i]. The values are used up.
[[gnu::always_inline]] inline Vec totals_of(Bits (&values)[kLanes]) {
  return (Vec)fold_each(values, [](Bits a, Bits b) { return (Bits)((Vec)a + (Vec)b); });
}

inline Vec magnitude(Vec x) { return (Vec)((Ints)x & INT32_MAX); }

}  // namespace stoker
