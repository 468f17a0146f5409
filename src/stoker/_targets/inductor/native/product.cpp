#include "product.h"

#if defined(__AVX2__)
#include <xmmintrin.h>
#endif

namespace stoker {
namespace {

// Terms are added in runs of this many, which keeps the rounding error as low as a BLAS's.
constexpr int64_t kChunk = 256;
// The cache lines in one row of a panel.
constexpr int kLines = ceil_div(kPanel, 16);
// Panels that one row reads side by side.
constexpr int kStreams = 8;

struct Range {
  int64_t begin, end;
};

// The next panel's weights, which are fetched from memory bit by bit during this one.
struct Ahead {
  const char* at;
  int64_t step;
};

// Adds `count` terms to a tile's totals. On its own, so that the compiler spills none of the sums.
template <int R>
[[gnu::noinline]] void add_terms(const float* const* rows, int64_t first, int64_t count,
                                 const float* w, Ahead ahead, float* totals, int64_t stride,
                                 bool anew) {
  const float* x[R];
  // One or two rows take turns between sets of sums, or each addition would wait for the last.
  constexpr int kSets = R > 2 ? 1 : 4 / R;
  Vec sets[kSets][2 * R];
#pragma GCC unroll 16
  for (int i = 0; i < kSets * 2 * R; i++) sets[i / (2 * R)][i % (2 * R)] = Vec{};
#pragma GCC unroll 8
  for (int r = 0; r < R; r++) x[r] = rows[r] + first;
  const auto step = [&](int64_t at, Vec* sum) __attribute__((always_inline)) {
    const Vec left = load(w), right = load(w + kLanes);
    w += kPanel;
#pragma GCC unroll 8
    for (int r = 0; r < R; r++) {
      const Vec value = splat(x[r][at]);
      add_product(sum[2 * r], value, left);
      add_product(sum[2 * r + 1], value, right);
    }
  };
  int64_t k = 0;
  for (; k + 4 <= count; k += 4) {
    __builtin_prefetch(ahead.at, 0, 2);
    if (kLines > 1 && ahead.step > 64) __builtin_prefetch(ahead.at + 64, 0, 2);
    ahead.at += ahead.step;
    step(k, sets[0]), step(k + 1, sets[1 % kSets]);
    step(k + 2, sets[2 % kSets]), step(k + 3, sets[3 % kSets]);
  }
#pragma GCC unroll 1
  for (; k < count; k++) step(k, sets[0]);
#pragma GCC unroll 16
  for (int i = 0; i < 2 * R; i++) {
    float* at = totals + i / 2 * stride + i % 2 * kLanes;
    Vec sum = sets[0][i];
#pragma GCC unroll 4
    for (int set = 1; set < kSets; set++) sum += sets[set][i];
    store(at, anew ? sum : load(at) + sum);
  }
}

template <int R>
void tile(const Product& p, int64_t row, int64_t column, const float* w, Ahead ahead) {
  // Copies, since the compiler must assume that a store to `out` changes `p`.
  const Epilogue epilogue = p.epilogue;
  const int64_t stride = p.out_stride, left = p.n - column;
  float* const out = p.out;
  const float* x[R];
#pragma GCC unroll 8
  for (int r = 0; r < R; r++) {
    x[r] = p.x + (p.rows ? p.rows[row + r] : (row + r) * p.x_stride);
    for (int line = 0; line < kLines; line++) {
      const int64_t at = (row + r) * stride + column + 16 * line;
      __builtin_prefetch(out + at, 1);
      if (epilogue.residual) __builtin_prefetch(epilogue.residual + at);
    }
  }
  alignas(64) float totals[R * kPanel];
  const bool direct = left >= kPanel && p.depth <= kChunk && epilogue.is_empty();
  float* const sums = direct ? out + row * stride + column : totals;
  const int64_t length = p.runs == 1 ? p.depth : p.depth / p.runs;
  for (int64_t run = 0; run < p.runs; run++)
    for (int64_t k = 0; k < length; k += kChunk) {
      const int64_t count = std::min(kChunk, length - k);
      add_terms<R>(x, k + (p.rows ? p.run_starts[run] : 0), count, w, ahead, sums,
                   direct ? stride : kPanel, !run && !k);
      w += count * kPanel, ahead.at += count / 4 * ahead.step;
    }
  if (direct) return;
  for (int64_t half = 0; half < std::min<int64_t>(left, kPanel); half += kLanes) {
    Vec values[R];
#pragma GCC unroll 8
    for (int r = 0; r < R; r++) values[r] = load(totals + r * kPanel + half);
    if (left - half >= kLanes) {
      epilogue.finish(values, out, row * stride, stride, column + half, kLanes);
    } else {
#pragma GCC unroll 1
      for (int r = 0; r < R; r++)
        epilogue.finish(load(totals + r * kPanel + half), out, (row + r) * stride, column + half,
                        left - half);
    }
  }
}

template <int R = kRows>
void tile_of(int64_t rows, const Product& p, int64_t row, int64_t column, const float* w,
             Ahead ahead) {
  if constexpr (R > 1)
    if (rows < R) return tile_of<R - 1>(rows, p, row, column, w, ahead);
  tile<R>(p, row, column, w, ahead);
}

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

void pack_panel(const Product& p, int64_t panel, float* to) {
  const int64_t column = panel * kPanel, depth = p.depth, stride = p.w_stride, taps = p.taps;
  if (p.layout == kByInput) {
    const float* from = p.w + column;
    const int64_t count = p.n - column;
    for (int64_t k = 0; k < depth; k++, from += stride, to += kPanel) {
      store(to, load(from, count));
      store(to + kLanes, load(from + kLanes, count - kLanes));
    }
    return;
  }
  const int64_t channels = depth / taps;
  for (int64_t half = 0; half < kPanel; half += kLanes) {
    const float* from = p.w + (column + half) * stride;
    const int64_t count = p.n - column - half;
    int64_t k = 0, tap = 0, channel = 0;
    const auto put = [&](Vec terms) {
      store(to + (tap * channels + channel) * kPanel + half, terms);
      if (++tap == taps) tap = 0, channel++;
    };
    for (; count >= kLanes && k + 4 <= depth; k += 4) {
      Vec terms[4];
      transpose(from + k, stride, terms);
      put(terms[0]), put(terms[1]), put(terms[2]), put(terms[3]);
    }
    for (; k < depth; k++) {
      float terms[kLanes];
      for (int lane = 0; lane < kLanes; lane++)
        terms[lane] = lane < count ? from[lane * stride + k] : 0;
      put(load(terms));
    }
  }
}

// Few rows by a kByOutput weight: dot products, four weight rows at a time.
void dots(const Product& p, Range panels) {
  const int64_t end = std::min(p.n, panels.end * kPanel), depth = p.depth;
  for (int64_t column = panels.begin * kPanel; column < end; column += 4) {
    const int64_t count = std::min<int64_t>(4, end - column);
    const float* w[4];
    for (int c = 0; c < 4; c++) w[c] = p.w + (column + std::min<int64_t>(c, count - 1)) * p.w_stride;
    for (int64_t row = 0; row < p.m; row++) {
      const float* x = p.x + row * p.x_stride;
      Vec sum[4][2] = {}, results = {};
      int64_t k = 0;
      for (; k + kPanel <= depth; k += kPanel)
#pragma GCC unroll 4
        for (int c = 0; c < 4; c++) {
          __builtin_prefetch(w[c] + k + 4 * p.w_stride, 0, 2);
          sum[c][0] += load(x + k) * load(w[c] + k);
          sum[c][1] += load(x + k + kLanes) * load(w[c] + k + kLanes);
        }
#pragma GCC unroll 4
      for (int c = 0; c < 4; c++) {
        for (int64_t at = k; at < depth; at += kLanes)
          sum[c][0] += load(x + at, depth - at) * load(w[c] + at, depth - at);
        results[c] = total(sum[c][0] + sum[c][1]);
      }
      p.epilogue.finish(results, p.out, row * p.out_stride, column, count);
    }
  }
}

// Few rows by a kByInput weight: sums of scaled weight rows, eight at a time.
void scaled_rows(const Product& p, Range panels) {
  const int64_t begin = panels.begin * kPanel, end = std::min(p.n, panels.end * kPanel);
  const int64_t stride = p.w_stride;
  for (int64_t row = 0; row < p.m; row++)
    std::fill(p.out + row * p.out_stride + begin, p.out + row * p.out_stride + end, 0.f);
  for (int64_t k = 0; k < p.depth; k += 8)
    for (int64_t row = 0; row < p.m; row++) {
      const float *x = p.x + row * p.x_stride + k, *w = p.w + k * stride;
      float* out = p.out + row * p.out_stride;
      const int64_t terms = std::min<int64_t>(8, p.depth - k);
      int64_t at = begin;
      if (terms == 8) {
        Vec factors[8];
        for (int t = 0; t < 8; t++) factors[t] = splat(x[t]);
        for (; at + kLanes <= end; at += kLanes) {
          Vec sum = {};
#pragma GCC unroll 8
          for (int t = 0; t < 8; t++) sum += factors[t] * load(w + t * stride + at);
          store(out + at, load(out + at) + sum);
        }
      }
      for (; at < end; at += kLanes) {
        Vec sum = {};
        for (int t = 0; t < terms; t++) sum += x[t] * load(w + t * stride + at, end - at);
        store(out + at, load(out + at, end - at) + sum, end - at);
      }
    }
  for (int64_t start = 0; start < p.m * p.out_stride; start += p.out_stride)
    for (int64_t at = begin; at < end; at += kLanes)
      p.epilogue.finish(load(p.out + start + at, end - at), p.out, start, at, end - at);
}

// One row by kStreams packed panels. Memory delivers several streams faster than one.
void streams(const Product& p, int64_t panel) {
  const int64_t size = p.depth * kPanel, left = p.n - panel * kPanel;
  const float* w = p.w + panel * size;
  Vec totals[2 * kStreams] = {};
  for (int64_t first = 0; first < p.depth; first += kChunk) {
    Vec sums[2 * kStreams] = {};
    for (int64_t k = first; k < std::min(first + kChunk, p.depth); k++) {
      const Vec value = splat(p.x[k]);
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kStreams; i++)
        add_product(sums[i], value, load(w + i / 2 * size + k * kPanel + i % 2 * kLanes));
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kStreams; i++) totals[i] += sums[i];
  }
  for (int64_t at = 0; at < std::min<int64_t>(left, kStreams * kPanel); at += kLanes)
    p.epilogue.finish(totals[at / kLanes], p.out, 0, panel * kPanel + at, left - at);
}

void block(const Product& p, Range rows, Range panels, float* scratch) {
  if (p.m <= kFewRows && p.layout != kPacked && !p.rows)
    return p.layout == kByOutput ? dots(p, panels) : scaled_rows(p, panels);
  // Only AVX-512 has the registers for it.
  if (kLanes == 16 && p.m == 1 && p.layout == kPacked && !p.rows)
    for (; panels.end - panels.begin >= kStreams; panels.begin += kStreams)
      streams(p, panels.begin);
  const int64_t height = rows.end - rows.begin, tiles = ceil_div(height, kRows);
  const int64_t size = p.depth * kPanel, turns = std::max<int64_t>(p.depth / 4, 1);
  for (int64_t panel = panels.begin; panel < panels.end; panel++) {
    const float *w = p.w + panel * size, *next = w + size;
    int64_t step = std::min<int64_t>(64 * kLines, ceil_div(size * sizeof(float), tiles * turns));
    if (p.layout != kPacked) {
      pack_panel(p, panel, scratch);
      w = scratch;
      next = p.w + (panel + 1) * kPanel * (p.layout == kByOutput ? p.w_stride : 1);
      if (p.layout == kByInput) step = p.w_stride * sizeof(float);
    }
    for (int64_t t = 0, row = rows.begin; t < tiles; t++) {
      Ahead ahead{reinterpret_cast<const char*>(next) + t * turns * step, step};
      if (p.layout == kByInput && t >= 4) ahead = {reinterpret_cast<const char*>(w), 0};
      // Tiles of even height, because a low one leaves the multipliers idle.
      const int64_t count = ceil_div(rows.end - row, tiles - t);
      tile_of(count, p, row, panel * kPanel, w, ahead);
      row += count;
    }
  }
}

}  // namespace

void pack(Product& p, float* to, int threads) {
  share(p.panels(), threads, 0,
        [&](int64_t panel, float*) { pack_panel(p, panel, to + panel * p.depth * kPanel); });
  p.w = to, p.layout = kPacked;
}

void multiply_here(const Product& p) {
  if (p.m > 0) block(p, {0, p.m}, {0, p.panels()}, nullptr);
}

void multiply(Product p) {
  if (p.m == 0 || p.n == 0) return;
  const int threads = threads_for(std::max<int64_t>(p.m, 4) * p.n * p.depth);
  // A block of rows meets every panel. Where the weight stays in cache the block is low, so that
  // the output is written in order.
  const bool small = p.packed_size() <= 64 << 10;
  const int64_t tiles = ceil_div(p.m, kRows);
  int64_t blocks = p.m <= 256 ? 1 : ceil_div(p.m, small ? 24 : 144), groups = 1;
  if (blocks >= threads) {
    blocks = std::min(tiles, ceil_div(blocks, threads) * threads);
  } else {
    groups = std::min<int64_t>(threads, p.panels());
    blocks = std::min(tiles, std::max(blocks, threads / groups));
  }
  const bool at_once = blocks > 1 && p.layout != kPacked;
  const Scratch packed(at_once ? p.packed_size() : 0);
  if (at_once) pack(p, packed.get(), threads);
  const int64_t floats = p.layout == kPacked ? 0 : p.depth * kPanel;
  share(blocks * groups, threads, floats, [&](int64_t index, float* scratch) {
    const int64_t b = index % blocks, g = index / blocks;
    const Range rows{tiles * b / blocks * kRows, std::min(p.m, tiles * (b + 1) / blocks * kRows)};
    block(p, rows, {p.panels() * g / groups, p.panels() * (g + 1) / groups}, scratch);
  });
}

}  // namespace stoker

// For the worker, which times this against the BLAS.
extern "C" __attribute__((visibility("default"))) void stoker_multiply(
    int64_t m, int64_t n, int64_t depth, const float* x, const float* w, stoker::Layout layout,
    float* out) {
  stoker::multiply({m, n, depth, x, depth, w, layout == stoker::kByInput ? n : depth, layout, out, n});
}
