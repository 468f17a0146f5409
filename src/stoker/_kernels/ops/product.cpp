// The float32 kernels.
#include <array>
#include <utility>

#include "ops/tiles.h"

namespace stoker {
namespace {

// Terms are added in runs of this many, which keeps the rounding error as low as a BLAS's.
constexpr int64_t kChunk = 256;
// Panels that one row reads side by side.
constexpr int kStreams = kLanes / 2;
// Past this many terms, a panel and its rows no longer stay in the cache.
constexpr int64_t kSlice = 1024;

// A part of a tile's sums: `count` terms from `first` on, of each of some runs.
struct Terms {
  const int64_t* run_starts;
  int64_t runs, first, count;
  const float* w;
  // With kWidens the weights come from these bfloat16 values, and are left at `w` for the next tiles.
  const float* pairs;
  Ahead ahead;
  // Whether there are earlier totals to add to, and whether to write the results.
  bool continues, ends;
};

// R rows by V vectors. On its own, so that the compiler spills none of the sums.
template <int R, int V, bool kWidens>
[[gnu::noinline]] void add_terms(const Product& p, int64_t row, int64_t column, Terms& t, float* totals) {
  // One or two rows take turns between sets of sums, or each addition would wait for the last.
  constexpr int kSets = R > 2 ? 1 : 4 / R;
  Vec sets[kSets][V * R];
#pragma GCC unroll 16
  for (int i = 0; i < kSets * V * R; i++) sets[i / (V * R)][i % (V * R)] = Vec{};
  const float *x[R], *w = t.w, *pairs = t.pairs;
#pragma GCC unroll 8
  for (int r = 0; r < R; r++) x[r] = p.x + (p.rows ? p.rows[row + r] : row + r) * p.x_stride + t.first;
  const auto step = [&](int64_t at, Vec* sum, int odd) __attribute__((always_inline)) {
    Vec weights[V];
#pragma GCC unroll 2
    for (int v = 0; v < V; v++) {
      weights[v] = load((kWidens ? pairs : w) + v * kLanes);
      if (kWidens) store(const_cast<float*>(w) + v * kLanes, weights[v] = of_pairs(weights[v], odd));
    }
    w += kPanel, pairs += kWidens * odd * kPanel;
#pragma GCC unroll 8
    for (int r = 0; r < R; r++) {
      const Vec value = splat(x[r][at]);
#pragma GCC unroll 2
      for (int v = 0; v < V; v++) add_product(sum[V * r + v], value, weights[v]);
    }
  };
  Ahead ahead = t.ahead;
  for (int64_t run = 0; run < t.runs; run++) {
    int64_t k = t.run_starts[run] * p.x_stride;
    const int64_t end = k + t.count;
    for (; k + 4 <= end; k += 4) {
      ahead.fetch();
      step(k, sets[0], 0), step(k + 1, sets[1 % kSets], 1);
      step(k + 2, sets[2 % kSets], 0), step(k + 3, sets[3 % kSets], 1);
    }
#pragma GCC unroll 1
    for (; !kWidens && k < end; k++) step(k, sets[0], 0);
  }
  t.w = w, t.pairs = pairs, t.ahead.at = ahead.at;
  const auto each = [&](const auto& task) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int i = 0; i < V * R; i++) task(sets[0][i], i / V, i % V * kLanes);
  };
#pragma GCC unroll 16
  for (int i = V * R; i < kSets * V * R; i++) sets[0][i % (V * R)] += sets[i / (V * R)][i % (V * R)];
  if (t.continues) each([&](Vec& sum, int r, int at) { sum += load(totals + r * kPanel + at); });
  if (!t.ends) return each([&](Vec& sum, int r, int at) { store(totals + r * kPanel + at, sum); });
  const Epilogue& e = p.epilogue;
  const int64_t stride = p.out_stride, start = row * stride + column;
  if (const float* by = e.scale) each([&](Vec& sum, int, int at) { sum *= load(by + column + at); });
  if (const float* by = e.shift) each([&](Vec& sum, int, int at) { sum += load(by + column + at); });
  if (const float* by = e.residual) each([&](Vec& sum, int r, int at) { sum += load(by + start + r * stride + at); });
  if (e.activation.function) {
    const Vec low = splat(e.activation.low), high = splat(e.activation.high);
    each([&](Vec& sum, int, int) { sum = at_most(at_least(sum, low), high); });
  }
  each([out = p.out + start, stride](Vec& sum, int r, int at) { store(out + r * stride + at, sum); });
}

using Adder = decltype(add_terms<1, 1, false>)*;

// For tiles of 1 to kRows rows.
template <int V, bool kWidens, int... kLess>
constexpr auto adders(std::integer_sequence<int, kLess...>) {
  return std::array<Adder, kRows>{add_terms<kLess + 1, V, kWidens>...};
}
constexpr auto kHeights = std::make_integer_sequence<int, kRows>();
constexpr auto kNarrow = adders<1, false>(kHeights), kWide = adders<2, false>(kHeights);

// One panel's sums, in runs of at most kChunk terms.
class Panel {
 public:
  Panel(const Product& p, int64_t column)
      : p_(p), column_(column), left_(p.n - column), length_(p.runs == 1 ? p.depth : p.depth / p.runs),
        together_(p.runs == 1 ? 1 : std::max<int64_t>(kChunk / length_, 1)),
        writes_((left_ >= kPanel || left_ == kLanes) && p.epilogue.is_simple() && !p.places) {}

  Adder adder(int64_t count) const { return (left_ > kLanes ? kWide : kNarrow)[count - 1]; }

  [[gnu::always_inline]] void tile(Adder add, int64_t row, int64_t count, const float* w, Ahead ahead,
                                   const float* pairs = nullptr) const {
    const Product& p = p_;
    // A short sum is over before the memory would come, so it asks for a later tile's.
    fetch_results(p, p.depth >= 64 || p.places ? row : row + 2 * kRows, count, column_);
    alignas(64) float totals[kRows * kPanel];
    Terms terms{.w = w, .pairs = pairs, .ahead = ahead, .continues = p.accumulates};
    if (p.accumulates)
      for (int64_t r = 0; r < count; r++)
        for (int64_t at = 0; at < kPanel; at += kLanes)
          store(totals + r * kPanel + at, load(p.out + (row + r) * p.out_stride + column_ + at, left_ - at));
    for (int64_t run = 0; run < p.runs; run += together_) {
      terms.run_starts = p.run_starts + run, terms.runs = std::min(together_, p.runs - run);
      terms.first = 0;
      do {
        terms.count = std::min(kChunk, length_ - terms.first);
        terms.ends = writes_ && run + together_ >= p.runs && terms.first + kChunk >= length_;
        add(p, row, column_, terms, totals);
        terms.continues = true;
      } while ((terms.first += kChunk) < length_);
    }
    if (!writes_) p.finish(totals, row, count, column_);
  }

 private:
  const Product& p_;
  const int64_t column_, left_, length_, together_;
  // Whether the sums go from their registers to the result.
  const bool writes_;
};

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
      p.finish((const float*)&results, row, 1, column, count);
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
  p.epilogue.finish(p.out + begin, p.out_stride, {p.out, p.out_stride, 0, p.m}, begin, end - begin);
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
        if (i % 2 == 0) fetch_in_stream<P>(w + i / 2 * size + k * kPanel);
        add_product(sums[i], value, load(w + i / 2 * size + k * kPanel + i % 2 * kLanes));
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * P; i++) totals[i] += sums[i];
  }
  for (int i = 0; i < P; i++) p.finish((const float*)(totals + 2 * i), 0, 1, (panel + i * apart) * kPanel);
}

void block(const Product& p, Range rows, Range panels, float* scratch) {
  const bool is_plain = !p.rows && !p.w_rows && !p.accumulates;
  if (p.m <= kFewRows && p.layout <= kByInput && is_plain) {
    if (p.format == kBfloat16)
      return p.layout == kByOutput ? dots<BFloat>(p, panels) : scaled_rows<BFloat>(p, panels);
    return p.layout == kByOutput ? dots<float>(p, panels) : scaled_rows<float>(p, panels);
  }
  if (p.m == 1 && p.is_ready() && is_plain)
    return in_streams<kStreams>(panels, [&]<int P>(int64_t panel, int64_t apart) { streams<P>(p, panel, apart); });
  const bool has_whole_pairs =
      p.layout == kPacked && p.format == kBfloat16 && p.groups() * kGroup == p.depth;
  for (int64_t panel = panels.begin; panel < panels.end; panel++) {
    const float* w = p.is_ready() ? p.w + panel * p.depth * kPanel : scratch;
    const Panel sums(p, panel * kPanel);
    each_tile(p, rows, panel, p.depth / 4, w, [&](int64_t row, int64_t count, Ahead ahead) {
      if (row == rows.begin && !p.is_ready()) {
        // Widening costs next to nothing between the multiplications of a high tile.
        if (has_whole_pairs && count >= kRows - 1 && p.n - panel * kPanel != kLanes) {
          const Adder first = count == kRows ? add_terms<kRows, 2, true> : add_terms<kRows - 1, 2, true>;
          return sums.tile(first, row, count, w, ahead, p.w + panel * p.panel_size());
        }
        pack_panel(p, panel, scratch);
      }
      sums.tile(sums.adder(count), row, count, w, ahead);
    });
  }
}

void multiply_in_slices(const Product& whole) {
  for (int64_t k = 0; k < whole.depth; k += kSlice) {
    Product p = whole;
    p.depth = std::min(kSlice, whole.depth - k), p.x += k, p.accumulates |= k > 0;
    if (p.w_rows) p.w_rows += k;
    else p.w += p.layout == kByInput ? k * p.w_stride : k;
    if (k + kSlice < whole.depth) p.epilogue = {};
    multiply(p);
  }
}

}  // namespace

void multiply_here(const Product& p, float* scratch) {
  if (p.m <= 0) return;
  p.is_rounded() ? kFormats[p.format].multiply(p, scratch) : block(p, {0, p.m}, {0, p.panels()}, scratch);
}

void multiply(Product p) {
  if (p.m == 0 || p.n == 0) return;
  if (p.is_rounded()) return kFormats[p.format].multiply(p, nullptr);
  const bool is_matrix = p.layout <= kByInput && p.format == kFloat32 && p.taps == 1 && !p.places;
  if (is_matrix && p.m > kFewRows && p.depth > 4 * kSlice) return multiply_in_slices(p);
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
