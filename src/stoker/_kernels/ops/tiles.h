// How a product is cut into blocks for threads and tiles for registers, whatever its format.
#pragma once
#include "ops/product.h"

namespace stoker {

// The cache lines in one row of a float32 panel.
constexpr int kLines = ceil_div(kPanel, 16);

// The next panel's weights, which are fetched from memory bit by bit during this one.
struct Ahead {
  const char* at;
  int64_t step;

  [[gnu::always_inline]] void fetch() {
    __builtin_prefetch(at, 0, 2);
    if (kLines > 1 && step > 64) [[unlikely]] __builtin_prefetch(at + 64, 0, 2);
    at += step;
  }

  [[gnu::always_inline]] void fetch_twice() {
    __builtin_prefetch(at, 0, 2);
    if (step > 32) [[unlikely]] __builtin_prefetch(at + step, 0, 2);
    at += 2 * step;
  }
};

// One row reads several panels side by side, since memory delivers several streams faster than
// one. Each stream goes on into the next panel, and the fewer they are, the further ahead it is fetched.
constexpr int reach_of(int streams) { return streams > 2 ? 160 : 768; }

template <int P>
[[gnu::always_inline]] inline void fetch_in_stream(const float* at) {
  for (int line = 0; line < kLines; line++) __builtin_prefetch(at + reach_of(P) + 16 * line);
}

// Calls task<P>(panel, apart) for P panels at a time. What is left over takes fewer streams.
template <int P, typename Task>
void in_streams(Range panels, const Task& task) {
  const int64_t apart = P > 2 && likes_few_streams() ? 0 : (panels.end - panels.begin) / P;
  for (int64_t at = 0; at < apart; at++) task.template operator()<P>(panels.begin + at, apart);
  if constexpr (P > 1) in_streams<P / 2>({panels.begin + apart * P, panels.end}, task);
}

// A block of rows meets every panel of its share.
struct Blocks {
  int threads;
  // Where the weight stays in cache the blocks are low, so that the output is written in order.
  bool are_low;
  int64_t down, across = 1;

  explicit Blocks(const Product& p, bool may_be_low = true)
      : threads(threads_for(std::max<int64_t>(p.m, 4) * p.n * p.depth)),
        are_low(may_be_low && p.packed_size() <= 64 << 10),
        down(p.m <= 256 ? 1 : ceil_div(p.m, are_low ? 24 : 144)) {
    const int64_t tiles = ceil_div(p.m, kRows);
    if (down >= threads) {
      down = std::min(tiles, ceil_div(down, threads) * threads);
    } else {
      across = std::min<int64_t>(threads, p.panels());
      down = std::min(tiles, std::max(down, threads / across));
    }
  }

  // Calls task(rows, panels, scratch) for each block.
  template <typename Task>
  void run(const Product& p, int64_t floats, const Task& task) const {
    const int64_t tiles = ceil_div(p.m, kRows), panels = p.panels();
    share(down * across, threads, floats, [&](int64_t index, float* scratch) {
      const int64_t b = index % down, g = index / down;
      const Range rows{tiles * b / down * kRows, std::min(p.m, tiles * (b + 1) / down * kRows)};
      task(rows, Range{panels * g / across, panels * (g + 1) / across}, scratch);
    });
  }
};

// Calls task(row, count, ahead) for each tile of a panel, which lies at `w`. Each tile is to call
// ahead.fetch() `turns` times.
template <typename Task>
[[gnu::always_inline]] inline void each_tile(const Product& p, Range rows, int64_t panel,
                                             int64_t turns, const float* w, const Task& task) {
  const int64_t tiles = ceil_div(rows.end - rows.begin, kRows), term = kFormats[p.format].term;
  const int64_t size = p.layout == kPacked ? p.panel_size() * 4 : kPanel * p.w_stride * term;
  const char* next = (const char*)p.w + (panel + 1) * (p.layout == kByInput ? kPanel * term : size);
  turns = std::max<int64_t>(turns, 1);
  int64_t step = std::min<int64_t>(64 * kLines, ceil_div(size, tiles * turns));
  if (p.layout == kByInput) step = p.w_stride * term;
  for (int64_t t = 0, row = rows.begin; t < tiles; t++) {
    Ahead ahead{next + t * turns * step, step};
    if (p.layout == kMirrored || p.w_rows || (p.layout == kByInput && t * turns >= p.depth))
      ahead = {(const char*)w, 0};
    // Tiles of even height, because a low one leaves the multipliers idle.
    const int64_t count = ceil_div(rows.end - row, tiles - t);
    task(row, count, ahead);
    row += count;
  }
}

// Asks for the memory of a tile's results, while they are summed.
[[gnu::always_inline]] inline void fetch_results(const Product& p, int64_t row, int count, int64_t column) {
  const Results results{p.out, p.out_stride, row, count, p.places};
#pragma GCC unroll 8
  for (int r = 0; r < count; r++)
    for (int line = 0; line < kLines; line++) {
      const int64_t at = results.start(r) + column + 16 * line;
      __builtin_prefetch(p.out + at, 1);
      if (p.epilogue.residual) __builtin_prefetch(p.epilogue.residual + at);
    }
}

}  // namespace stoker
