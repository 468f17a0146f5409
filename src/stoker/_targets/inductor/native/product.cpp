// The float32 kernels.
#include "tiles.h"

namespace stoker {
namespace {

// Terms are added in runs of this many, which keeps the rounding error as low as a BLAS's.
constexpr int64_t kChunk = 256;
// Panels that one row reads side by side.
constexpr int kStreams = kLanes / 2;

// Adds `count` terms to a tile's totals. On its own, so that the compiler spills none of the sums.
// With kWidens the weights come from bfloat16 `pairs`, and are left at `w` for the next tiles.
template <int R, bool kWidens>
[[gnu::noinline]] void add_terms(const float* const* rows, int64_t first, int64_t count,
                                 const float* w, const float* pairs, Ahead ahead, float* totals,
                                 int64_t stride, bool anew) {
  const float* x[R];
  // One or two rows take turns between sets of sums, or each addition would wait for the last.
  constexpr int kSets = R > 2 ? 1 : 4 / R;
  Vec sets[kSets][2 * R];
#pragma GCC unroll 16
  for (int i = 0; i < kSets * 2 * R; i++) sets[i / (2 * R)][i % (2 * R)] = Vec{};
#pragma GCC unroll 8
  for (int r = 0; r < R; r++) x[r] = rows[r] + first;
  const auto step = [&](int64_t at, Vec* sum, int odd) __attribute__((always_inline)) {
    Vec left = load(kWidens ? pairs : w), right = load((kWidens ? pairs : w) + kLanes);
    if constexpr (kWidens) {
      store(const_cast<float*>(w), left = of_pairs(left, odd));
      store(const_cast<float*>(w) + kLanes, right = of_pairs(right, odd));
      pairs += odd * kPanel;
    }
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
    ahead.fetch();
    step(k, sets[0], 0), step(k + 1, sets[1 % kSets], 1);
    step(k + 2, sets[2 % kSets], 0), step(k + 3, sets[3 % kSets], 1);
  }
#pragma GCC unroll 1
  for (; !kWidens && k < count; k++) step(k, sets[0], 0);
#pragma GCC unroll 16
  for (int i = 0; i < 2 * R; i++) {
    float* at = totals + i / 2 * stride + i % 2 * kLanes;
    Vec sum = sets[0][i];
#pragma GCC unroll 4
    for (int set = 1; set < kSets; set++) sum += sets[set][i];
    store(at, anew ? sum : load(at) + sum);
  }
}

template <int R, bool kWidens = false>
void tile(const Product& p, int64_t row, int64_t column, const float* w, Ahead ahead,
          const float* pairs = nullptr) {
  const Tile<R> results(p, row, column);
  const float* x[R];
#pragma GCC unroll 8
  for (int r = 0; r < R; r++) x[r] = p.x + (p.rows ? p.rows[row + r] : (row + r) * p.x_stride);
  alignas(64) float totals[R * kPanel];
  const bool direct = p.n - column >= kPanel && p.depth <= kChunk && p.epilogue.is_empty();
  float* const sums = direct ? p.out + row * p.out_stride + column : totals;
  const int64_t stride = direct ? p.out_stride : kPanel;
  const int64_t length = p.runs == 1 ? p.depth : p.depth / p.runs;
  for (int64_t run = 0; run < p.runs; run++)
    for (int64_t k = 0; k < length; k += kChunk) {
      const int64_t count = std::min(kChunk, length - k);
      add_terms<R, kWidens>(x, k + (p.rows ? p.run_starts[run] : 0), count, w, pairs, ahead, sums,
                            stride, !run && !k);
      if (kWidens) pairs += count / 2 * kPanel;
      w += count * kPanel, ahead.at += count / 4 * ahead.step;
    }
  if (!direct) results.write(totals);
}

template <int R = kRows>
void tile_of(int64_t rows, const Product& p, int64_t row, int64_t column, const float* w,
             Ahead ahead) {
  if constexpr (R > 1)
    if (rows < R) return tile_of<R - 1>(rows, p, row, column, w, ahead);
  tile<R>(p, row, column, w, ahead);
}

// Few rows by a kByOutput weight: dot products, four weight rows at a time.
template <typename Weight>
void dots(const Product& p, Range panels) {
  const int64_t end = std::min(p.n, panels.end * kPanel), depth = p.depth;
  for (int64_t column = panels.begin * kPanel; column < end; column += 4) {
    const int64_t count = std::min<int64_t>(4, end - column);
    const Weight* w[4];
    for (int c = 0; c < 4; c++)
      w[c] = (const Weight*)p.w + (column + std::min<int64_t>(c, count - 1)) * p.w_stride;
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
template <typename Weight>
void scaled_rows(const Product& p, Range panels) {
  const int64_t begin = panels.begin * kPanel, end = std::min(p.n, panels.end * kPanel);
  const int64_t stride = p.w_stride;
  for (int64_t row = 0; row < p.m; row++)
    std::fill(p.out + row * p.out_stride + begin, p.out + row * p.out_stride + end, 0.f);
  for (int64_t k = 0; k < p.depth; k += 8)
    for (int64_t row = 0; row < p.m; row++) {
      const float* x = p.x + row * p.x_stride + k;
      const Weight* w = (const Weight*)p.w + k * stride;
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

// One row by P packed panels, which lie `apart` panels from each other.
template <int P>
void streams(const Product& p, int64_t panel, int64_t apart) {
  const int64_t size = apart * p.depth * kPanel;
  const float* w = p.w + panel * p.depth * kPanel;
  Vec totals[2 * P] = {};
  for (int64_t first = 0; first < p.depth; first += kChunk) {
    Vec sums[2 * P] = {};
    for (int64_t k = first; k < std::min(first + kChunk, p.depth); k++) {
      const Vec value = splat(p.x[k]);
#pragma GCC unroll 16
      for (int i = 0; i < 2 * P; i++) {
        if (i % 2 == 0) fetch_in_stream(w + i / 2 * size + k * kPanel);
        add_product(sums[i], value, load(w + i / 2 * size + k * kPanel + i % 2 * kLanes));
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * P; i++) totals[i] += sums[i];
  }
  for (int i = 0; i < 2 * P; i++)
    if (const int64_t column = (panel + i / 2 * apart) * kPanel + i % 2 * kLanes; column < p.n)
      p.epilogue.finish(totals[i], p.out, 0, column, p.n - column);
}

void block(const Product& p, Range rows, Range panels, float* scratch) {
  if (p.m <= kFewRows && p.layout != kPacked && !p.rows) {
    if (p.format == kBfloat16)
      return p.layout == kByOutput ? dots<BFloat>(p, panels) : scaled_rows<BFloat>(p, panels);
    return p.layout == kByOutput ? dots<float>(p, panels) : scaled_rows<float>(p, panels);
  }
  if (p.m == 1 && p.is_ready() && !p.rows)
    return in_streams<kStreams>(panels, [&]<int P>(int64_t panel, int64_t apart) { streams<P>(p, panel, apart); });
  const bool has_whole_pairs =
      p.layout == kPacked && p.format == kBfloat16 && p.groups() * kGroup == p.depth;
  for (int64_t panel = panels.begin; panel < panels.end; panel++) {
    const float* w = p.is_ready() ? p.w + panel * p.depth * kPanel : scratch;
    each_tile(p, rows, panel, p.depth / 4, w, [&](int64_t row, int64_t count, Ahead ahead) {
      if (row == rows.begin && !p.is_ready()) {
        // Widening costs next to nothing between the multiplications of a high tile.
        if (has_whole_pairs && count >= kRows - 1) {
          const auto first = count == kRows ? tile<kRows, true> : tile<kRows - 1, true>;
          return first(p, row, panel * kPanel, w, ahead, p.w + panel * p.panel_size());
        }
        pack_panel(p, panel, scratch);
      }
      tile_of(count, p, row, panel * kPanel, w, ahead);
    });
  }
}

}  // namespace

void multiply_here(const Product& p, float* scratch) {
  if (p.m <= 0) return;
  is_rounded(p) ? multiply_rounded(p, scratch) : block(p, {0, p.m}, {0, p.panels()}, scratch);
}

void multiply(Product p) {
  if (p.m == 0 || p.n == 0) return;
  if (is_rounded(p)) return multiply_rounded(p, nullptr);
  const Blocks blocks(p);
  // Widening a panel again for each block costs less than a large weight's trip through memory.
  const bool at_once = blocks.down > 1 && !p.is_ready() && (p.layout != kPacked || blocks.are_low);
  const Scratch packed(at_once ? p.packed_size() : 0);
  if (at_once) pack(p, packed.get(), blocks.threads);
  blocks.run(p, p.is_ready() ? 0 : p.depth * kPanel,
             [&](Range rows, Range panels, float* scratch) { block(p, rows, panels, scratch); });
}

}  // namespace stoker

// For the worker, which times this against the BLAS.
extern "C" __attribute__((visibility("default"))) void stoker_multiply(
    int64_t m, int64_t n, int64_t depth, const float* x, const float* w, stoker::Layout layout,
    stoker::Format format, float* out) {
  stoker::Product p{m, n, depth, x, depth, w, layout == stoker::kByInput ? n : depth, layout, out, n};
  p.format = format;
  stoker::multiply(p);
}
