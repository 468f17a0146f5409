// What a kernel does to its sums before it writes them.
#pragma once
#include <cmath>

#include "arch/vector.h"

namespace stoker {

enum Function : int64_t { kNone, kClamp, kLeakyRelu, kSigmoid, kSilu, kHardSwish, kGelu, kTanhGelu };

struct Activation {
  Function function = kNone;
  // The ends of a clamp. A leaky ReLU's slope is `low`.
  double low = 0, high = 0;
};

// Some rows of a result. With `places`, row r is the matrix's row places[r].
struct Results {
  float* matrix;
  int64_t stride, first, count;
  const int64_t* places = nullptr;

  int64_t start(int64_t r) const { return (places ? places[first + r] : first + r) * stride; }
};

// activation(sum * scale + shift + residual), with each part optional. The residual lies as the
// result does, and comes after the activation with `adds_last`.
struct Epilogue {
  const float *scale = nullptr, *shift = nullptr, *residual = nullptr;
  Activation activation = {};
  bool adds_last = false;

  bool is_empty() const { return !scale && !shift && !residual && !activation.function; }

  // For a result that begins so many columns further on.
  Epilogue from(int64_t column) const {
    const auto moved = [&](const float* part) { return part ? part + column : nullptr; };
    return {moved(scale), moved(shift), moved(residual), activation, adds_last};
  }

  // Writes `count` columns. The rows of `sums` lie `apart`, and may be the results' own memory.
  void finish(const float* sums, int64_t apart, Results to, int64_t column, int64_t count) const;

  // Whether a kernel can do all of it in registers, with `Simple`.
  bool is_simple() const { return activation.function <= kClamp && !adds_last; }

  // One vector of columns.
  struct Simple {
    Vec scale, shift, low, high;

    [[gnu::always_inline]] Simple(const Epilogue& e, int64_t column, int64_t count = kLanes)
        // Adding -0 keeps the sign of a zero.
        : scale(e.scale ? load(e.scale + column, count) : splat(1)),
          shift(e.shift ? load(e.shift + column, count) : splat(-0.f)),
          low(splat(e.activation.function == kClamp ? e.activation.low : -INFINITY)),
          high(splat(e.activation.function == kClamp ? e.activation.high : INFINITY)) {}

    Vec scaled(Vec sum) const { return fma(sum, scale, shift); }
    Vec clamped(Vec x) const { return at_most(at_least(x, low), high); }
  };
};

}  // namespace stoker
