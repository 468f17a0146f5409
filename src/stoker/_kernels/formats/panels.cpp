// Any weight as the float32 kernel reads it, a panel at a time.
#include "ops/product.h"

namespace stoker {
namespace {

template <typename Weight>
void pack_by_input(const Product& p, int64_t column, float* to) {
  const Weight* first = (const Weight*)p.w + column;
  const int64_t count = p.n - column, depth = p.depth, stride = p.w_stride;
  const int64_t* const rows = p.w_rows;
  for (int64_t k = 0; k < depth; k++, to += kPanel) {
    const Weight* from = first + (rows ? rows[k] : k) * stride;
    store(to, load(from, count));
    store(to + kLanes, load(from + kLanes, count - kLanes));
  }
}

// Calls put(terms) for each of the first `depth` terms of `count` rows, in order.
template <typename Weight, typename Put>
[[gnu::always_inline]] inline void each_term(const Weight* from, int64_t stride, int64_t count,
                                             int64_t depth, const Put& put) {
  // Pairs of bfloat16 values are moved as though they were floats.
  constexpr int kInFloat = sizeof(float) / sizeof(Weight);
  int64_t k = 0;
  if (count >= kLanes && stride % kInFloat == 0) {
    Vec terms[4];
    for (; k + 4 * kInFloat <= depth; k += 4 * kInFloat) {
      transpose((const float*)(from + k), stride / kInFloat, terms);
#pragma GCC unroll 4
      for (Vec each : terms) kInFloat == 1 ? put(each) : (put(of_pairs(each, 0)), put(of_pairs(each, 1)));
    }
    if (kInFloat == 1 && k && k < depth) {
      transpose((const float*)(from + depth - 4), stride, terms);
      for (; k < depth; k++) put(terms[k + 4 - depth]);
    }
  }
  if constexpr (kInFloat == 1)
    if (count > 0 && count < kLanes)
      for (; k + 4 <= depth; k += 4) {
        float rows[kLanes][4] = {};
        for (int lane = 0; lane < count; lane++) std::memcpy(rows[lane], from + lane * stride + k, sizeof rows[0]);
        Vec terms[4];
        transpose(rows[0], 4, terms);
#pragma GCC unroll 4
        for (Vec each : terms) put(each);
      }
  for (; k < depth; k++) {
    float terms[kLanes] = {};
    for (int lane = 0; lane < std::min<int64_t>(count, kLanes); lane++)
      terms[lane] = widened(from[lane * stride + k]);
    put(load(terms));
  }
}

template <typename Weight>
void pack_by_output(const Product& p, int64_t column, float* to) {
  const int64_t stride = p.w_stride, taps = p.taps, channels = p.depth / taps;
  for (int64_t half = 0; half < kPanel; half += kLanes) {
    int64_t tap = 0, channel = 0;
    const Weight* from = (const Weight*)p.w + (column + half) * stride;
    each_term(from, stride, p.n - column - half, p.depth, [&](Vec terms) {
      store(to + (tap * channels + channel) * kPanel + half, terms);
      if (++tap == taps) tap = 0, channel++;
    });
  }
}

void pack_mirrored(const Product& p, int64_t column, float* to) {
  const int64_t taps = p.taps, channels = p.depth / taps;
  for (int64_t channel = 0; channel < channels; channel++)
    for (int64_t half = 0; half < kPanel; half += kLanes) {
      int64_t tap = taps;
      each_term(p.w + channel * p.w_stride + (column + half) * taps, taps, p.n - column - half, taps,
                [&](Vec terms) { store(to + (--tap * channels + channel) * kPanel + half, terms); });
    }
}

}  // namespace

void pack_panel(const Product& p, int64_t panel, float* to) {
  if (p.layout == kPacked) return kFormats[p.format].widen(p, panel, to);
  if (p.layout == kMirrored) return pack_mirrored(p, panel * kPanel, to);
  const bool whole = p.format == kFloat32;
  if (p.layout == kByInput)
    return (whole ? pack_by_input<float> : pack_by_input<BFloat>)(p, panel * kPanel, to);
  (whole ? pack_by_output<float> : pack_by_output<BFloat>)(p, panel * kPanel, to);
}

void transposed(const float* from, int64_t stride, int64_t rows, int64_t columns, float* to, int64_t apart) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    float* at = to + row;
    each_term(from + row * stride, stride, rows - row, columns, [&](Vec terms) { store(at, terms, rows - row), at += apart; });
  }
}

void pack(Product& p, float* to, int threads) {
  share(p.panels(), threads, 0,
        [&](int64_t panel, float*) { pack_panel(p, panel, to + panel * p.depth * kPanel); });
  p.w = to, p.layout = kPacked, p.format = kFloat32;
}

}  // namespace stoker
