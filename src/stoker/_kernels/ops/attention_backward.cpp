// The gradients of attention. The weights of a few queries at a time are worked out again.
#include "ops/attention.h"

namespace stoker {
namespace {

constexpr int64_t kQueries = 48;

// Adds to `out`, which is [size][keys], what `count` rows give with these weights.
void add_by_keys(const float* rows, int64_t stride, int64_t count, int64_t size, const float* weights,
                 int64_t apart, int64_t needed, float* out, int64_t keys, float* scratch) {
  float* const turned = scratch + kQueries * kPanel;
  transposed(rows, stride, count, size, turned, kQueries);
  Product p{size, needed, count, turned, kQueries, weights, apart, kByInput, out, keys};
  p.accumulates = true;
  multiply_here(p, scratch);
}

}  // namespace

void attend_backward(const AttendBackward& call, Handle* of_query, Handle* of_key, Handle* of_value) {
  Attention a = attention_of(call.forward, nullptr);
  const int64_t size = a.size, keys = a.keys, groups = a.batch * a.key_heads;
  a.out = allocate({a.batch, a.length, a.heads, size}, of_query);
  float* const to_keys = allocate({a.batch, a.key_heads, size, keys}, of_key);
  float* const to_values = allocate({a.batch, a.key_heads, size, keys}, of_value);
  const float *const results = data_of(call.result), *const gradients = data_of(call.gradient), *const sums = data_of(call.sums);
  const int64_t *rs = strides_of(call.result), *gs = strides_of(call.gradient), *ss = strides_of(call.sums);
  const int64_t wide = ceil_div(keys, kPanel) * kPanel, deep = ceil_div(size, kPanel) * kPanel, apart = wide + 16;
  const int64_t floats = wide * (2 * size + deep) + kQueries * (2 * apart + kPanel + size);
  share(groups, threads_for(5 * a.batch * a.heads * a.length * keys * size), floats, [&](int64_t group, float* scratch) {
    const int64_t b = group / a.key_heads, g = group % a.key_heads;
    const float *k = (const float*)a.k + b * a.ks[0] + g * a.ks[1], *v = (const float*)a.v + b * a.vs[0] + g * a.vs[1];
    float *const weights = scratch + wide * (2 * size + deep), *const changes = weights + kQueries * apart;
    float *const spare = changes + kQueries * apart, *const own_keys = to_keys + group * size * keys;
    float* const own_values = to_values + group * size * keys;
    std::fill_n(own_keys, size * keys, 0.f), std::fill_n(own_values, size * keys, 0.f);
    Product match{0, keys, size, nullptr, a.qs[2], k, a.ks[2], kByOutput, weights, apart};
    Product unblend{0, keys, size, nullptr, gs[2], v, a.vs[2], kByOutput, changes, apart};
    Product unmatch{0, size, keys, changes, apart, k, a.ks[2], kByInput, nullptr, a.heads * size};
    pack(match, scratch, 1), pack(unblend, scratch + wide * size, 1), pack(unmatch, scratch + 2 * wide * size, 1);
    for (int64_t h = g * a.group(); h < (g + 1) * a.group(); h++)
      for (int64_t row = 0; row < a.length; row += kQueries) {
        const int64_t count = std::min(kQueries, a.length - row), needed = a.visible(b, h, row + count - 1);
        match.m = unblend.m = unmatch.m = count, match.n = unblend.n = ceil_div(needed, kLanes) * kLanes;
        match.x = a.query(b, h, row), unblend.x = gradients + b * gs[0] + h * gs[1] + row * gs[2];
        multiply_here(match), multiply_here(unblend);
        for (int64_t i = 0; i < count; i++) {
          const float *result = results + b * rs[0] + h * rs[1] + (row + i) * rs[2], *gradient = unblend.x + i * gs[2];
          Vec products = {};
          for (int64_t at = 0; at < size; at += kLanes) products += load(result + at, size - at) * load(gradient + at, size - at);
          const float mean = total(products), sum = sums[b * ss[0] + h * ss[1] + (row + i) * ss[2]];
          const int64_t visible = a.visible(b, h, row + i);
          float *const weight = weights + i * apart, *const change = changes + i * apart;
          a.adjust(weight, visible, a.mask_row(b, h, row + i));
          for (int64_t at = 0; at < needed; at += kLanes) {
            const Vec share = at < visible ? exp_of_negative(load(weight + at) - sum) : Vec{};
            store(weight + at, share), store(change + at, share * (load(change + at) - mean) * a.scale);
          }
        }
        // A panel at a time, so that it can stop at the last key that these queries see.
        for (int64_t column = 0; column < size; column += kPanel) {
          Product part = unmatch;
          part.n = std::min<int64_t>(kPanel, size - column), part.depth = needed;
          part.w += column * keys, part.out = a.result(b, h, row) + column;
          multiply_here(part);
        }
        add_by_keys(match.x, a.qs[2], count, size, changes, apart, needed, own_keys, keys, spare);
        add_by_keys(unblend.x, gs[2], count, size, weights, apart, needed, own_values, keys, spare);
      }
  });
}

}  // namespace stoker
