// Scaled dot-product attention. The scores of a few queries at a time stay in cache.
#include <cmath>

#include "tensors.h"

namespace stoker {
namespace {

constexpr int64_t kQueries = 48;

// Scores become weights, in place. Those from `visible` on become 0, and so does a row that is
// masked out whole, as in torch's kernel.
void softmax(float* row, int64_t visible, int64_t length, int64_t keys, float scale,
             const float* mask) {
  Vec most = splat(-INFINITY), sum = {};
  for (int64_t at = 0; at < visible; at += kLanes) {
    Vec score = load(row + at) * scale;
    if (mask) score += load(mask + at, visible - at);
    store(row + at, score);
    if (visible - at < kLanes) store(row + at, score = load(row + at, visible - at, -INFINITY));
    most = score > most ? score : most;
  }
  float top = -INFINITY;
  for (int lane = 0; lane < kLanes; lane++) top = std::max(top, most[lane]);
  // With less than a vector of keys and no mask, torch takes a row of NaN for a masked one.
  if (top == -INFINITY && keys < kLanes && !mask) visible = 0;
  if (top == -INFINITY) top = 0;
  for (int64_t at = 0; at < visible; at += kLanes) {
    const Vec weight = exp_of_negative(load(row + at) - top);
    store(row + at, weight);
    sum += weight;
  }
  const float all = total(sum), share = all == 0 ? 0 : 1 / all;
  for (int64_t at = 0; at < visible; at += kLanes) store(row + at, load(row + at) * share);
  std::fill(row + visible, row + length, 0.f);
}

}  // namespace

void attend(Handle query, Handle key, Handle value, Handle mask, bool causal, double scale,
            Handle* out) {
  const int64_t *sizes = sizes_of(query), batch = sizes[0], heads = sizes[1], length = sizes[2];
  const int64_t size = sizes[3], keys = sizes_of(key)[2], key_heads = sizes_of(key)[1];
  const int64_t *qs = strides_of(query), *ks = strides_of(key), *vs = strides_of(value);
  const int64_t* ms = mask ? strides_of(mask) : nullptr;
  const float *q = data_of(query), *k = data_of(key), *v = data_of(value), *m = data_of(mask);
  float* const result = allocate({batch, length, heads, size}, out);
  if (batch * heads * length * size == 0) return;

  const int threads = threads_for(2 * batch * heads * std::max<int64_t>(length, 8) * keys * size);
  const int64_t blocks = ceil_div(length, kQueries);
  const int64_t parts = std::min(blocks, ceil_div(threads, batch * heads));
  const int64_t wide = ceil_div(keys, kPanel) * kPanel, deep = ceil_div(size, kPanel) * kPanel;
  const int64_t floats = wide * (size + deep + kQueries);
  share(batch * heads * parts, threads, floats, [&](int64_t index, float* scratch) {
    const int64_t b = index / parts / heads, h = index / parts % heads, g = h / (heads / key_heads);
    float* const scores = scratch + wide * (size + deep);
    Product match{0, keys, size, nullptr, qs[2], k + b * ks[0] + g * ks[1], ks[2], kByOutput, scores, wide};
    Product blend{0, size, keys, scores, wide, v + b * vs[0] + g * vs[1], vs[2], kByInput, nullptr, heads * size};
    if (length > kFewRows) pack(match, scratch, 1), pack(blend, scratch + wide * size, 1);
    for (int64_t row = index % parts * kQueries; row < length; row += parts * kQueries) {
      match.m = blend.m = std::min(kQueries, length - row);
      match.x = q + b * qs[0] + h * qs[1] + row * qs[2];
      // A packed weight is padded, so whole panels are the quickest to write.
      const int64_t needed = causal ? std::min(keys, row + match.m) : keys;
      match.n = match.layout == kPacked ? ceil_div(needed, kPanel) * kPanel : needed;
      multiply_here(match);
      for (int64_t i = 0; i < match.m; i++)
        softmax(scores + i * wide, causal ? std::min(keys, row + i + 1) : keys, needed, keys,
                scale, m ? m + b * ms[0] + h * ms[1] + (row + i) * ms[2] : nullptr);
      blend.out = result + ((b * length + row) * heads + h) * size;
      // A panel at a time, so that it can stop at the last key that these queries see.
      const int64_t step = blend.layout == kPacked ? kPanel : size;
      for (int64_t column = 0; column < size; column += step) {
        Product part = blend;
        part.n = std::min(step, size - column), part.depth = needed;
        part.w += column * keys, part.out += column;
        multiply_here(part);
      }
    }
  });
}

}  // namespace stoker
