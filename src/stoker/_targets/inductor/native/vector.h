// The platform's widest float vector, and the little arithmetic that the kernels do with it.
#pragma once
#include <cstdint>
#include <cstring>
#include <initializer_list>

namespace stoker {

// kernels.py has the same widths, because it packs weights for them.
#if defined(STOKER_LANES)
constexpr int kLanes = STOKER_LANES;
#elif defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kRows = kLanes == 16 ? 8 : 6;
// A tile of kRows by kPanel results stays in registers.
constexpr int kPanel = 2 * kLanes;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
// The upper half of a float.
enum class BFloat : uint16_t {};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Subtracting zero keeps the sign of a zero, so the compiler makes a plain broadcast of it.
inline Vec splat(float value) { return value - Vec{}; }

// Lanes past `count` read as `rest`, and are not written.
inline Vec load(const float* from, int64_t count = kLanes, float rest = 0) {
  Vec value;
  if (count >= kLanes) {
    std::memcpy(&value, from, sizeof value);
    return value;
  }
  float part[kLanes];
  for (int lane = 0; lane < kLanes; lane++) part[lane] = lane < count ? from[lane] : rest;
  return load(part);
}

inline float widened(float value) { return value; }
inline float widened(BFloat value) { return __builtin_bit_cast(float, uint32_t(value) << 16); }

inline Vec load(const BFloat* from, int64_t count = kLanes) {
  if (count < kLanes) {
    BFloat part[kLanes];
    for (int lane = 0; lane < kLanes; lane++) part[lane] = lane < count ? from[lane] : BFloat{};
    return load(part);
  }
  uint16_t __attribute__((vector_size(2 * kLanes))) halves;
  std::memcpy(&halves, from, sizeof halves);
#if defined(__AVX2__)
  // GCC widens each half of the vector by itself.
  Bits wide;
  asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(halves));
  return (Vec)(wide << 16);
#else
  return (Vec)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

// Each lane of `pairs` holds two bfloat16 values. This gives the first or the second of each.
inline Vec of_pairs(Vec pairs, int which) {
  return (Vec)(which ? (Bits)pairs & 0xFFFF0000 : (Bits)pairs << 16);
}

inline void store(float* to, Vec value, int64_t count = kLanes) {
  if (count >= kLanes) {
    std::memcpy(to, &value, sizeof value);
  } else {
    float part[kLanes];
    store(part, value);
    for (int lane = 0; lane < count; lane++) to[lane] = part[lane];
  }
}

inline void add_product(Vec& sum, Vec a, Vec b) {
#if defined(__FMA__)
  // Left to itself, GCC moves the sums between registers and spills some.
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
}

[[gnu::always_inline]] inline Bits lane_numbers() {
  Bits numbers;
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; lane++) numbers[lane] = lane;
  return numbers;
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

inline Vec fma(Vec a, Vec b, Vec c) {
  add_product(c, a, b);
  return c;
}

inline Vec polynomial(Vec x, std::initializer_list<float> highest_first) {
  Vec sum = splat(*highest_first.begin());
#pragma GCC unroll 8
  for (size_t at = 1; at < highest_first.size(); at++)
    sum = fma(sum, x, splat(highest_first.begin()[at]));
  return sum;
}

// e^x is scale * (1 + rest). For -87 <= x <= 0, or NaN.
struct Power {
  Vec scale, rest;
};

inline Power power_of_e(Vec x) {
  constexpr float kRound = 12582912.f;
  const Vec shifted = fma(x, splat(1.44269504f), splat(kRound)), whole = shifted - kRound;
  const Vec r = fma(whole, splat(2.12194440e-4f), fma(whole, splat(-0.693359375f), x));
  const Vec series = polynomial(r, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2});
  return {(Vec)(((Ints)shifted + 127) << 23), fma(series, r * r, r)};
}

// For x <= 0, to about one unit in the last place. Results below 1e-37 are 0, and NaN stays NaN.
inline Vec exp_of_negative(Vec x) {
  const Power power = power_of_e(x);
  return x < -86 ? Vec{} : fma(power.rest, power.scale, power.scale);
}

inline Vec magnitude(Vec x) { return (Vec)((Ints)x & INT32_MAX); }

inline Vec with_sign_of(Vec x, Vec value) {
  return (Vec)((Ints)magnitude(value) | ((Ints)x & INT32_MIN));
}

// To three units in the last place.
inline Vec tanh(Vec x) {
  const Vec twice = -2 * magnitude(x);
  const Power power = power_of_e(twice < -40 ? splat(-40) : twice);
  const Vec less_one = fma(power.rest, power.scale, power.scale - 1);
  return with_sign_of(x, less_one / (less_one + 2));
}

// Abramowitz and Stegun's 7.1.26, which torch's vectorised erf uses too.
inline Vec erf(Vec x) {
  const Vec t = 1 / fma(magnitude(x), splat(0.3275911f), splat(1));
  const Vec series =
      polynomial(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f});
  return with_sign_of(x, fma(-exp_of_negative(-x * x) * t, series, splat(1)));
}

}  // namespace stoker
