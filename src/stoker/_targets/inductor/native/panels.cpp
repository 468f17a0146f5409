// Any weight as the float32 kernel reads it, a panel at a time.
#include "product.h"

#if defined(__AVX2__)
#include <xmmintrin.h>
#endif

namespace stoker {
namespace {

// Four terms of kLanes rows, as four vectors.
inline void transpose(const float* from, int64_t stride, Vec (&terms)[4]) {
#if defined(__AVX2__)
  Vec in[4];
  Ints low, high, first, second;
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; lane++) {
    const int quad = lane / 4 * 4, at = lane % 4;
    low[lane] = quad + at / 2 + at % 2 * kLanes, high[lane] = low[lane] + 2;
    first[lane] = quad + at % 2 + at / 2 * kLanes, second[lane] = first[lane] + 2;
  }
#pragma GCC unroll 4
  for (int r = 0; r < 4; r++) {
    const auto pair = [&](int row) {
      const __m128 a = _mm_loadu_ps(from + row * stride);
      const __m128 b = _mm_loadu_ps(from + (row + 4) * stride);
      typedef float Eight __attribute__((vector_size(32)));
      Eight both;
      asm("vinsertf128 $1, %2, %t1, %0" : "=x"(both) : "x"(a), "xm"(b));
      return both;
    };
#if defined(__AVX512F__)
    asm("vinsertf32x8 $1, %2, %g1, %0" : "=v"(in[r]) : "v"(pair(r)), "v"(pair(r + 8)));
#else
    in[r] = pair(r);
#endif
  }
  const Vec a = __builtin_shuffle(in[0], in[1], low), b = __builtin_shuffle(in[0], in[1], high);
  const Vec c = __builtin_shuffle(in[2], in[3], low), d = __builtin_shuffle(in[2], in[3], high);
  terms[0] = __builtin_shuffle(a, c, first), terms[1] = __builtin_shuffle(a, c, second);
  terms[2] = __builtin_shuffle(b, d, first), terms[3] = __builtin_shuffle(b, d, second);
#else
  for (int k = 0; k < 4; k++)
    for (int lane = 0; lane < kLanes; lane++) terms[k][lane] = from[lane * stride + k];
#endif
}

template <typename Weight>
void pack_by_input(const Product& p, int64_t column, float* to) {
  const Weight* from = (const Weight*)p.w + column;
  const int64_t count = p.n - column, depth = p.depth, stride = p.w_stride;
  for (int64_t k = 0; k < depth; k++, from += stride, to += kPanel) {
    store(to, load(from, count));
    store(to + kLanes, load(from + kLanes, count - kLanes));
  }
}

template <typename Weight>
void pack_by_output(const Product& p, int64_t column, float* to) {
  // Pairs of bfloat16 values are moved as though they were floats.
  constexpr int kInFloat = sizeof(float) / sizeof(Weight);
  const int64_t depth = p.depth, stride = p.w_stride, taps = p.taps, channels = depth / taps;
  for (int64_t half = 0; half < kPanel; half += kLanes) {
    const Weight* from = (const Weight*)p.w + (column + half) * stride;
    const int64_t count = p.n - column - half;
    int64_t k = 0, tap = 0, channel = 0;
    const auto put = [&](Vec terms) {
      store(to + (tap * channels + channel) * kPanel + half, terms);
      if (++tap == taps) tap = 0, channel++;
    };
    if (count >= kLanes && stride % kInFloat == 0)
      for (; k + 4 * kInFloat <= depth; k += 4 * kInFloat) {
        Vec terms[4];
        transpose((const float*)(from + k), stride / kInFloat, terms);
#pragma GCC unroll 4
        for (Vec each : terms)
          kInFloat == 1 ? put(each) : (put(of_pairs(each, 0)), put(of_pairs(each, 1)));
      }
    for (; k < depth; k++) {
      float terms[kLanes];
      for (int lane = 0; lane < kLanes; lane++)
        terms[lane] = lane < count ? widened(from[lane * stride + k]) : 0;
      put(load(terms));
    }
  }
}

// The first `count` terms of a block.
template <Format kFormat>
[[gnu::always_inline]] inline void widen_block(const float* block, int64_t count, float* to) {
  const Vec steps = load(block);
#pragma GCC unroll 32
  for (int64_t k = 0; k < count; k++)
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
      Vec terms;
      if constexpr (kFormat == kInt8) {
        const Bits quads = (Bits)load(block + kLanes + k / 4 * kPanel + half * kLanes);
        const Ints whole = (Ints)((quads ^ 0x80808080) << (24 - k % 4 * 8)) >> 24;
        terms = __builtin_convertvector(whole, Vec) * of_pairs(steps, half);
      } else {
        terms = of_pairs(load(block + k / 2 * kPanel + half * kLanes), k % 2);
      }
      store(to + k * kPanel + half * kLanes, terms);
    }
}

template <Format kFormat>
void widen(const Product& p, int64_t panel, float* to) {
  const float* block = p.w + panel * p.panel_size();
  const int64_t taps = p.taps, channels = p.depth / taps;
  for (int64_t tap = 0; tap < taps; tap++)
    for (int64_t left = channels; left > 0; left -= kGroup, block += block_size(kFormat)) {
      if (left >= kGroup) widen_block<kFormat>(block, kGroup, to);
      else widen_block<kFormat>(block, left, to);
      to += std::min(left, kGroup) * kPanel;
    }
}

}  // namespace

void pack_panel(const Product& p, int64_t panel, float* to) {
  if (p.layout == kPacked) return (p.format == kInt8 ? widen<kInt8> : widen<kBfloat16>)(p, panel, to);
  const bool whole = p.format == kFloat32;
  if (p.layout == kByInput)
    return (whole ? pack_by_input<float> : pack_by_input<BFloat>)(p, panel * kPanel, to);
  (whole ? pack_by_output<float> : pack_by_output<BFloat>)(p, panel * kPanel, to);
}

void pack(Product& p, float* to, int threads) {
  share(p.panels(), threads, 0,
        [&](int64_t panel, float*) { pack_panel(p, panel, to + panel * p.depth * kPanel); });
  p.w = to, p.layout = kPacked, p.format = kFloat32;
}

}  // namespace stoker
