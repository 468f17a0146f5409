// Exponentials and their kin, on whole vectors and without calls.
#pragma once
#include <initializer_list>

#include "arch/vector.h"

namespace stoker {

[[gnu::always_inline]] inline Vec polynomial(Vec x, std::initializer_list<float> highest_first) {
  Vec sum = splat(*highest_first.begin());
#pragma GCC unroll 8
  for (size_t at = 1; at < highest_first.size(); at++)
    sum = fma(sum, x, splat(highest_first.begin()[at]));
  return sum;
}

// Adding this leaves the nearest integer in the lowest bits.
constexpr float kRound = 12582912.f;

// 2^(x * factor), to about two units in the last place, where that is at most 1. Results below
// the least normal number are 0, as in eager's attention, and NaN stays NaN.
[[gnu::always_inline]] inline Vec power_of_two(Vec x, float factor = 1) {
  const Vec shifted = factor == 1 ? x + (kRound + 127) : fma(x, splat(factor), splat(kRound + 127));
  const Vec whole = shifted - (kRound + 127);
  // The product is not rounded before its whole part is taken off.
  const Vec rest = factor == 1 ? x - whole : fma(x, splat(factor), -whole);
  const Vec series =
      polynomial(rest, {1.32647424e-3f, 9.67151765e-3f, 5.55073358e-2f, 0.240222424f, 0.693147004f, 1});
  return x < -126 / factor ? Vec{} : series * (Vec)((Ints)shifted << 23);
}

[[gnu::always_inline]] inline Vec exp_of_negative(Vec x) { return power_of_two(x, 1.44269504f); }

inline Vec with_sign_of(Vec x, Vec value) {
  return (Vec)((Ints)magnitude(value) | ((Ints)x & INT32_MIN));
}

// For -87 <= x <= 0, or NaN.
inline Vec exp_less_one(Vec x) {
  const Vec shifted = fma(x, splat(1.44269504f), splat(kRound)), whole = shifted - kRound;
  const Vec r = fma(whole, splat(2.12194440e-4f), fma(whole, splat(-0.693359375f), x));
  const Vec series = polynomial(r, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2});
  const Vec scale = (Vec)(((Ints)shifted + 127) << 23);
  return fma(fma(series, r * r, r), scale, scale - 1);
}

// To three units in the last place.
inline Vec tanh(Vec x) {
  const Vec twice = -2 * magnitude(x);
  const Vec less_one = exp_less_one(twice < -40 ? splat(-40) : twice);
  return with_sign_of(x, less_one / (less_one + 2));
}

// Abramowitz and Stegun's 7.1.26, which torch's vectorised erf uses too.
inline Vec erf(Vec x) {
  const Vec t = 1 / fma(magnitude(x), splat(0.3275911f), splat(1));
  const Vec series =
      polynomial(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f});
  return with_sign_of(x, fma(-exp_of_negative(-x * x) * t, series, splat(1)));
}

[[gnu::always_inline]] inline Vec sigmoid(Vec x) {
  const Vec small = exp_of_negative(-magnitude(x));
  return (x < 0 ? small : splat(1)) / (small + 1);
}

// The normal distribution's integral, to 1e-7. The polynomial is a minimax fit to the logarithm of
// its tail, and falls for ever.
[[gnu::always_inline]] inline Vec normal_below(Vec x) {
  const Vec tail = power_of_two(polynomial(
      magnitude(x), {-2.33491935e-6f, 3.37374365e-5f, -1.61291897e-4f, -1.91708591e-4f,
                     7.12687229e-3f, -5.25336185e-2f, -0.45919828f, -1.15110604f, -1}));
  return x < 0 ? tail : 1 - tail;
}

}  // namespace stoker
