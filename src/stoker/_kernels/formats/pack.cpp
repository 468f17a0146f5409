// Rounding a weight to each format. A lane is one output, so a vector holds as many groups.
#include <cmath>

#include "arch/functions.h"
#include "formats/narrow.h"
#include "ops/product.h"

namespace stoker {
namespace {

Vec nearest(Vec x) { return x + kRound - kRound; }
Vec clamped(Vec x, float low, float high) { return at_most(at_least(x, splat(low)), splat(high)); }

// The nearest bfloat16, as a float.
Bits upper_half(Vec x) {
  const Bits bits = (Bits)x;
  return (x != x ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
}

// The bytes of terms 4k to 4k + 3, from a function that gives a term as a float from 0 to 255.
template <typename Term>
[[gnu::always_inline]] inline Bits quad_of(int k, const Term& term) {
  Bits quad = {};
#pragma GCC unroll 4
  for (int at = 0; at < 4; at++) quad |= ((Bits)(term(4 * k + at) + kRound) & 0xFF) << 8 * at;
  return quad;
}

// Each of these takes the terms of half a block, which lie kPanel apart, and writes that half. It
// gives the 16 bits that the half has at the block's start, if any.
Bits as_bfloat16(const float* terms, float* half) {
  for (int k = 0; k < kGroup; k += 2)
    store(half + k / 2 * kPanel,
          (Vec)(upper_half(load(terms + k * kPanel)) >> 16 | upper_half(load(terms + (k + 1) * kPanel))));
  return Bits{};
}

// Each group is whole multiples of its own step. One that is not finite has such a step.
Bits as_int8(const float* terms, float* half) {
  Bits most = {};
  for (int k = 0; k < kGroup; k++) {
    const Bits size = (Bits)magnitude(load(terms + k * kPanel));
    most = size > most ? size : most;
  }
  const Bits step = upper_half(at_least((Vec)most / 127, splat(1e-36f)));
  const Vec inverse = 1 / (Vec)step;
  const auto term = [&](int k) { return clamped(nearest(load(terms + k * kPanel) * inverse) + 128, 0, 255); };
  for (int k = 0; k < 8; k++) store(half + kLanes + k * kPanel, (Vec)quad_of(k, term));
  return step >> 16;
}

// Tries the units and zeros around those that just span the group, and keeps the least squared error.
template <int kBits, int kSmaller, int kLarger>
Bits as_narrow(const float* terms, float* half) {
  constexpr float kApart = 64 >> kBits, kTop = (1 << kBits) - 1;
  Vec low = load(terms), high = low, poison = {};
  for (int k = 0; k < kGroup; k++) {
    const Vec term = load(terms + k * kPanel);
    low = at_most(low, term), high = at_least(high, term), poison += term - term;
  }
  Vec spanning = at_least((high - low) / (kApart * kTop), -low / float(kMostZero));
  spanning = at_least(spanning, high / (kApart * kTop - kLeastZero)) * kUnitBias + poison;
  constexpr uint32_t kNext = 1 << 18, kNone = 0x7F800000;
  Bits middle = (Bits)magnitude(spanning);
  middle = middle > kLeastUnit + kSmaller * kNext ? middle : Bits{} + (kLeastUnit + kSmaller * kNext);
  const Ints is_too_large = middle >= kNone - (kLarger + 1) * kNext;
  middle = (middle + kNext / 2) & -kNext;

  Vec least = splat(INFINITY), best_zero = splat(kLeastZero);
  Bits best_unit = middle;
  for (int tried = -kSmaller; tried <= kLarger; tried++) {
    const Bits unit = middle + uint32_t(tried) * kNext;
    const Vec step = (Vec)unit * (kApart / kUnitBias), inverse = 1 / step;
    const Vec centred = nearest((kTop - (high + low) * inverse) * (kApart / 2) - 0.5f);
    Vec zeros[2], errors[2] = {};
#pragma GCC unroll 2
    for (int at = 0; at < 2; at++) zeros[at] = clamped(centred + float(at), kLeastZero, kMostZero) / kApart;
#pragma GCC unroll 4
    for (int k = 0; k < kGroup; k++)
#pragma GCC unroll 2
      for (int at = 0; at < 2; at++) {
        const Vec exact = fma(load(terms + k * kPanel), inverse, zeros[at]);
        // As products, since the units that add are the busy ones.
        Vec raised = splat(kRound), level = splat(-kRound);
        add_product(raised, clamped(exact, 0, kTop), splat(1));
        add_product(level, raised, splat(1));
        const Vec off = level - exact;
        errors[at] = fma(off, off, errors[at]);
      }
#pragma GCC unroll 2
    for (int at = 0; at < 2; at++) {
      const Vec error = errors[at] * step * step;
      const Ints is_better = error < least;
      least = is_better ? error : least, best_unit = is_better ? unit : best_unit;
      best_zero = is_better ? zeros[at] * kApart : best_zero;
    }
  }

  const Vec inverse = (kUnitBias / kApart) / (Vec)best_unit, zero = best_zero / kApart;
  const auto term = [&](int k) { return clamped(fma(load(terms + k * kPanel), inverse, zero), 0, kTop); };
  for (int at = 0; at < kBits; at++) store(half + kLanes + at * kPanel, Vec{});
#pragma GCC unroll 8
  for (int k = 0; k < 8; k++) {
    const Bits levels = quad_of(k, term) << (6 - kBits);
    const auto write = [&](Field field) {
      store(half + field.at, (Vec)((Bits)load(half + field.at) | moved(levels & field.mask, field.up)));
    };
    write(upper_field(k));
    if (kBits > 4) write(lower_field(kBits, k));
  }
  const Bits unit = is_too_large ? Bits{} + kNone : best_unit;
  return (unit & kUnitBits) >> 13 | ((Bits)(best_zero + (kRound - kLeastZero)) & 31);
}

constexpr Bits (*kRounders[])(const float*, float*) = {
    nullptr, as_bfloat16, as_int8, as_narrow<6, 1, 1>, as_narrow<5, 2, 1>, as_narrow<4, 4, 1>};

}  // namespace

void round_panel(const Product& p, const float* from, Format format, float* to) {
  const int64_t channels = p.depth / p.taps;
  alignas(64) float padded[kGroup * kPanel];
  for (int64_t tap = 0; tap < p.taps; tap++)
    for (int64_t left = channels; left > 0; left -= kGroup, to += kFormats[format].block) {
      const float* terms = from;
      from += std::min(left, kGroup) * kPanel;
      if (left < kGroup) std::fill(std::copy(terms, from, padded), std::end(padded), 0.f), terms = padded;
      const Bits first = kRounders[format](terms, to), second = kRounders[format](terms + kLanes, to + kLanes);
      if (format != kBfloat16) store(to, (Vec)(first | second << 16));
    }
}

}  // namespace stoker

// For the client. Packs a matrix whose rows are `taps` runs of terms, and gives the bytes written,
// or -1 for lack of memory.
extern "C" __attribute__((visibility("default"))) int64_t stoker_pack(
    int64_t n, int64_t depth, int64_t taps, const float* w, int64_t stride, stoker::Layout layout,
    stoker::Format given, stoker::Format wanted, float* to) try {
  using namespace stoker;
  Product source{0, n, depth, nullptr, 0, w, stride, layout}, packed = source;
  source.format = given, packed.format = wanted, packed.taps = taps;
  const int64_t size = packed.panel_size();
  share(source.panels(), threads_for(4 * n * depth), depth * kPanel, [&](int64_t panel, float* scratch) {
    pack_panel(source, panel, wanted == kFloat32 ? to + panel * size : scratch);
    if (wanted != kFloat32) round_panel(packed, scratch, wanted, to + panel * size);
  });
  return source.panels() * size * sizeof(float);
} catch (const std::bad_alloc&) {
  return -1;
}
