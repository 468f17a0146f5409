// Epilogues, once for all kernels.
#include "ops/epilogue.h"

#include "arch/functions.h"

namespace stoker {
namespace {

template <Function kFunction>
[[gnu::always_inline]] inline Vec activated(Vec x, Vec low, Vec high) {
  switch (kFunction) {
    case kClamp: return at_most(at_least(x, low), high);
    case kLeakyRelu: return x > 0 ? x : x * low;
    case kSigmoid: return sigmoid(x);
    case kSilu: return x * sigmoid(x);
    case kHardSwish: return x * at_most(at_least(x + 3, Vec{}), splat(6)) * (1.f / 6);
    case kGelu: return x * normal_below(x);
    // (1 + tanh(y)) / 2 is the sigmoid of 2y.
    case kTanhGelu: return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
    default: return x;
  }
}

template <Function kFunction>
void finish_with(const Epilogue& given, const float* sums, int64_t apart, const Results results,
                 int64_t column, int64_t count) {
  // A copy, since the compiler must assume that a store changes the epilogue.
  const Epilogue e = given;
  const Vec low = splat(e.activation.low), high = splat(e.activation.high);
  const auto write = [&](int64_t k, int64_t lanes, const float* residual) __attribute__((always_inline)) {
    const Epilogue::Simple simple(e, column + k, lanes);
    for (int64_t r = 0; r < results.count; r++) {
      const int64_t at = results.start(r) + column + k;
      Vec value = simple.scaled(load(sums + r * apart + k, lanes));
      if (residual && !e.adds_last) value += load(residual + at, lanes);
      value = activated<kFunction>(value, low, high);
      if (residual && e.adds_last) value += load(residual + at, lanes);
      store(results.matrix + at, value, lanes);
    }
  };
  int64_t k = 0;
  if (!e.residual)
    for (; k + kLanes <= count; k += kLanes) write(k, kLanes, nullptr);
  for (; k + kLanes <= count; k += kLanes) write(k, kLanes, e.residual);
  if (k < count) write(k, count - k, e.residual);
}

}  // namespace

void Epilogue::finish(const float* sums, int64_t apart, Results to, int64_t column, int64_t count) const {
  static constexpr decltype(finish_with<kNone>)* kEach[] = {
      finish_with<kNone>, finish_with<kClamp>,     finish_with<kLeakyRelu>, finish_with<kSigmoid>,
      finish_with<kSilu>, finish_with<kHardSwish>, finish_with<kGelu>,      finish_with<kTanhGelu>};
  kEach[activation.function](*this, sums, apart, to, column, count);
}

}  // namespace stoker
