// Attention with a query in each lane. No sum crosses lanes, a small head wastes none, and keys come
// in spans whose scores stay in the first cache.
#include "ops/attention.h"

namespace stoker {
namespace {

constexpr int64_t kSpan = 128;

// kPanel queries from `row` on. `values` is [size][apart].
void attend_panel(const Attention& a, int64_t b, int64_t h, int64_t row, const float* keys,
                  const float* values, int64_t apart, float* scratch) {
  const int64_t size = a.size, count = std::min<int64_t>(kPanel, a.length - row);
  const int64_t vectors = ceil_div(count, kLanes), n = vectors * kLanes;
  float *const queries = scratch, *const sums = queries + size * kPanel, *const scores = sums + size * kPanel;
  pack_panel({0, count, size, nullptr, 0, a.query(b, h, row), a.qs[2], kByOutput}, 0, queries);
  std::fill_n(sums, size * kPanel, 0.f);
  Vec tops[2] = {splat(-INFINITY), splat(-INFINITY)}, totals[2] = {};
  const int64_t spans = ceil_div(a.keys, kSpan);
  const float factor = a.scale * 1.44269504f;
  for (int64_t span = 0; span < spans; span++) {
    const auto [first, end] = share_of(a.keys, span, spans);
    multiply_here({end - first, n, size, keys + first * a.ks[2], a.ks[2], queries, 0, kPacked, scores, kPanel});
    for (int64_t v = 0; v < vectors; v++) {
      float *const own = scores + v * kLanes, *const last = own + (end - first - 1) * kPanel;
      Vec top = at_least(tops[v], load(last)), other = top, total = {};
      for (float* at = own; at < last; at += 2 * kPanel)
        top = at_least(top, load(at)), other = at_least(other, load(at + kPanel));
      top = at_least(top, other);
      const Vec base = top == -INFINITY ? Vec{} : top, kept = power_of_two((tops[v] - base) * factor);
#pragma GCC unroll 2
      for (float* at = own; at <= last; at += kPanel) {
        const Vec weight = power_of_two((load(at) - base) * factor);
        store(at, weight);
        total += weight;
      }
      totals[v] = totals[v] * kept + total, tops[v] = top;
      for (float* at = sums + v * kLanes; span && at < scores; at += kPanel) store(at, load(at) * kept);
    }
    Product blend{size, n, end - first, values + first, apart, scores, 0, kPacked, sums, kPanel};
    blend.accumulates = span > 0;
    multiply_here(blend);
  }
  for (int64_t v = 0; v < vectors; v++) {
    const Vec share = totals[v] != 0 ? 1 / totals[v] : splat(a.inverse(0));
    for (float* at = sums + v * kLanes; at < scores; at += kPanel) store(at, load(at) * share);
  }
  transposed(sums, kPanel, size, count, a.result(b, h, row), a.heads * size);
}

}  // namespace

void attend_by_lanes(const Attention& a) {
  const int64_t panels = ceil_div(a.length, kPanel), each = panels * a.group(), tasks = a.batch * a.key_heads * each;
  const int threads = std::min<int64_t>(threads_for(2 * a.batch * a.heads * a.length * a.keys * a.size), tasks);
  // The extra line keeps the rows of values out of each other's cache sets.
  const int64_t apart = ceil_div(a.keys, 16) * 16 + 16;
  share(threads, threads, a.size * (apart + 2 * kPanel) + kSpan * kPanel, [&](int64_t part, float* values) {
    const Range own = share_of(tasks, part, threads);
    for (int64_t task = own.begin; task < own.end; task++) {
      const int64_t b = task / each / a.key_heads, g = task / each % a.key_heads;
      if (task == own.begin || task % each == 0)
        transposed((const float*)a.v + b * a.vs[0] + g * a.vs[1], a.vs[2], a.keys, a.size, values, apart);
      attend_panel(a, b, g * a.group() + task % each / panels, task % panels * kPanel,
                   (const float*)a.k + b * a.ks[0] + g * a.ks[1], values, apart, values + a.size * apart);
    }
  });
}

}  // namespace stoker
