// Attention for many queries. The scores of a few at a time stay in cache.
#include "ops/attention.h"

#include <numeric>

// search.cpp, which a graph without caches may lack.
extern "C" [[gnu::weak, gnu::visibility("default")]] int64_t stoker_repeats_of(stoker::Handle);

namespace stoker {
namespace {

constexpr int64_t kQueries = 64;

// For the rare call that `keeps_tiny`. It divides by the sum at once, so nothing overflows later.
void weigh_exactly(const Attention& a, float* row, int64_t count, float top) {
  double sum = 0;
  for (int64_t at = 0; at < count; at++) sum += row[at] = std::exp(row[at] - top);
  for (int64_t at = 0; at < count; at++) row[at] *= a.inverse(sum);
}

bool are_finite(const float* values, int64_t count) {
  Vec zeros = {};
  for (int64_t at = 0; at < count; at += kLanes) zeros += load(values + at, count - at) * 0.f;
  return total(zeros) == 0;
}

// The scores of `count` queries, at most kLanes, become weights but for a factor, which it gives.
// Those from `visible` on become 0. Each step goes through all rows, so that none waits for a sum.
Vec weigh(const Attention& a, float* scores, int64_t apart, int64_t count, int64_t* visible,
          int64_t length, int64_t mask_row) {
  Bits each[kLanes] = {};
  for (int64_t i = 0; i < count; i++)
    each[i] = (Bits)a.adjust(scores + i * apart, visible[i], mask_row + (a.ms ? i * a.ms[2] : 0));
  const Vec tops = (Vec)fold_each(each, [](Bits x, Bits y) { return (Bits)at_least((Vec)x, (Vec)y); });
  for (int64_t i = 0; i < count; i++) {
    float* const row = scores + i * apart;
    // With less than a vector of keys and no mask, torch takes a row of NaN for a masked one.
    if (a.keys < kLanes && tops[i] == -INFINITY && !a.ms && !a.is_softmax) visible[i] = 0;
    if (a.keeps_tiny) weigh_exactly(a, row, visible[i], tops[i]);
    else each[i] = (Bits)a.raise(row, visible[i], tops[i]);
    if (visible[i] < length) std::fill(row + visible[i], row + length, 0.f);
  }
  const Vec sums = totals_of(each);
  return a.keeps_tiny ? splat(1) : sums != 0 ? 1 / sums : splat(a.inverse(0));
}

// Some queries of one head. `match` has the keys, and `blend` the values.
void attend_block(const Attention& a, int64_t b, int64_t h, Range rows, Product match, Product blend) {
  const int64_t row = rows.begin;
  match.m = blend.m = rows.end - row;
  int64_t visible[kQueries], needed = 0;
  for (int64_t i = 0; i < match.m; i++)
    needed = std::max(needed, visible[i] = a.visible(b, h, row + i));
  // A packed weight is padded, so whole vectors are the quickest to write.
  match.n = match.layout == kPacked ? ceil_div(needed, kLanes) * kLanes : needed;
  match.x = a.query(b, h, row);
  multiply_here(match);
  float factors[kQueries];
  for (int64_t i = 0; i < match.m; i += kLanes)
    store(factors + i, weigh(a, match.out + i * match.out_stride, match.out_stride, std::min<int64_t>(kLanes, match.m - i),
                             visible + i, needed, a.mask_row(b, h, row + i)));
  // A panel at a time, so that it can stop at the last key that these queries see.
  const int64_t step = blend.layout == kPacked ? kPanel : a.size;
  for (int64_t column = 0; column < a.size; column += step) {
    Product part = blend;
    part.n = std::min(step, a.size - column), part.depth = needed;
    part.w += column * a.keys, part.out = a.result(b, h, row) + column;
    multiply_here(part);
  }
  for (int64_t i = 0; i < match.m; i++) {
    float* const result = a.result(b, h, row + i);
    for (int64_t at = 0; at < a.size; at += kLanes) store(result + at, load(result + at, a.size - at) * factors[i], a.size - at);
  }
}

// The heads of a group share their packed keys and values.
void attend_in_blocks(const Attention& a) {
  const int64_t size = a.size, keys = a.keys, groups = a.batch * a.key_heads;
  const int64_t threads = threads_for(2 * a.batch * a.heads * std::max<int64_t>(a.length, 8) * keys * size);
  // Many keys get fewer queries at a time, whose scores then stay in the cache.
  const int64_t each = ceil_div(a.length, keys <= 256 ? kQueries : 48), blocks = each * a.group();
  const int64_t parts = groups >= 4 * threads ? 1 : std::min(blocks, threads / std::gcd(threads, groups));
  const int64_t wide = ceil_div(keys, kPanel) * kPanel, deep = ceil_div(size, kPanel) * kPanel;
  // The extra line keeps the rows of scores out of each other's cache sets.
  const int64_t apart = wide + 16, term = kFormats[a.format].term;
  share(groups * parts, threads, wide * (size + deep) + apart * kQueries, [&](int64_t index, float* scratch) {
    const int64_t b = index / parts / a.key_heads, g = index / parts % a.key_heads;
    const auto of_group = [&](const void* all, const int64_t* strides) {
      return (const float*)((const char*)all + (b * strides[0] + g * strides[1]) * term);
    };
    float* const scores = scratch + wide * (size + deep);
    Product match{0, keys, size, nullptr, a.qs[2], of_group(a.k, a.ks), a.ks[2], kByOutput, scores, apart};
    Product blend{0, size, keys, scores, apart, of_group(a.v, a.vs), a.vs[2], kByInput, nullptr, a.heads * size};
    match.format = blend.format = a.format;
    if (a.length > kFewRows || a.format != kFloat32)
      pack(match, scratch, 1), pack(blend, scratch + wide * size, 1);
    for (int64_t block = index % parts; block < blocks; block += parts)
      attend_block(a, b, g * a.group() + block % a.group(), share_of(a.length, block / a.group(), each), match, blend);
  });
}

// Rows of a batch that have one query each and equal keys become one row with several queries.
void join_rows(Attention& a, int64_t count, int64_t (&strides)[4][3]) {
  const auto join = [count](const int64_t*& given, int64_t* joined, bool has_queries) {
    if (!given) return;
    joined[0] = given[0] * count, joined[1] = given[1], joined[2] = given[has_queries ? 0 : 2];
    given = joined;
  };
  join(a.qs, strides[0], true), join(a.ms, strides[1], true);
  join(a.ks, strides[2], false), join(a.vs, strides[3], false);
  a.batch /= count, a.length = count;
}

}  // namespace

void attend(const Attend& call, Handle* out) {
  const int64_t *sizes = sizes_of(call.query), batch = sizes[0], heads = sizes[1], length = sizes[2];
  Attention a = attention_of(call, allocate({batch, length, heads, sizes[3]}, out));
  if (batch * heads * length * a.size == 0) return;
  const bool decodes = length <= kFewRows && a.keys >= kLanes && a.size % kLanes == 0;
  int64_t strides[4][3];
  if (decodes && length == 1 && batch > 1 && !a.causal && stoker_repeats_of)
    join_rows(a, std::gcd(stoker_repeats_of(call.key), stoker_repeats_of(call.value)), strides);
  const bool is_plain = !a.ms && !a.causal && !a.cap && a.format == kFloat32 && a.scale > 0;
  if (decodes) attend_to_cache(a);
  else if (is_plain && a.keys >= kLanes && length >= 2 * kPanel) attend_by_lanes(a);
  else attend_in_blocks(a);
  // A subnormal weight is slow, so it is taken for 0. That shows only on an infinite value.
  a.keeps_tiny = a.is_softmax && !are_finite(a.out, batch * heads * length * a.size);
  if (a.keeps_tiny) attend_in_blocks(a);
}

}  // namespace stoker
