// Attention for a few queries, which waits for memory. Each key and value is read once, where it
// lies, for all the heads that share it. Spans of keys are weighed apart, and then merged.
#include "ops/attention.h"

namespace stoker {
namespace {

// A span's result for one query is its weighted values, and after them its top score and its sum.
constexpr int64_t kExtra = kLanes;

// The keys and values that come next, which are fetched bit by bit during the work on these.
struct Ahead {
  const char *keys, *values;
  int64_t left;

  [[gnu::always_inline]] void fetch(int64_t lines) {
    for (; lines > 0 && left > 0; lines--, left -= 64, keys += 64, values += 64)
      __builtin_prefetch(keys, 0, 2), __builtin_prefetch(values, 0, 2);
  }
};

// The scores of R queries and kLanes keys, of which the last stands in for those past `count`.
template <int R, typename Term>
[[gnu::always_inline]] inline void match(const float* const* queries, const Term* first, int64_t stride,
                                         int64_t count, int64_t size, Ahead& ahead, float* scores,
                                         int64_t apart) {
  Bits all[R][kLanes];
  for (int from = 0; from < kLanes; from += 4) {
    const Term* keys[4];
    Vec sums[R * 4];
#pragma GCC unroll 4
    for (int j = 0; j < 4; j++) keys[j] = first + std::min<int64_t>(from + j, count - 1) * stride;
#pragma GCC unroll 16
    for (Vec& sum : sums) sum = Vec{};
    for (int64_t at = 0; at < size; at += kLanes) {
      Vec terms[R];
      ahead.fetch(ceil_div(kLanes, 8));
#pragma GCC unroll 4
      for (int r = 0; r < R; r++) terms[r] = load(queries[r] + at);
#pragma GCC unroll 4
      for (int j = 0; j < 4; j++) {
        const Vec key = load(keys[j] + at);
#pragma GCC unroll 4
        for (int r = 0; r < R; r++) add_product(sums[r * 4 + j], terms[r], key);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < R * 4; i++) all[i / 4][from + i % 4] = (Bits)sums[i];
  }
#pragma GCC unroll 4
  for (int r = 0; r < R; r++) store(scores + r * apart, totals_of(all[r]));
}

// R weighted sums of the values, N vectors of them at a time.
template <int R, int N, typename Term>
[[gnu::always_inline]] inline void blend(const float* weights, int64_t apart, const Term* values,
                                         int64_t stride, int64_t count, int64_t size, Ahead& ahead,
                                         float* to, int64_t to_stride) {
  for (; size >= N * kLanes; size -= N * kLanes, values += N * kLanes, to += N * kLanes) {
    Vec sums[R * N];
#pragma GCC unroll 16
    for (Vec& sum : sums) sum = Vec{};
    for (int64_t j = 0; j < count; j++) {
      Vec factors[R];
      ahead.fetch(ceil_div(N * kLanes, 32));
#pragma GCC unroll 4
      for (int r = 0; r < R; r++) factors[r] = splat(weights[r * apart + j]);
#pragma GCC unroll 4
      for (int n = 0; n < N; n++) {
        const Vec value = load(values + j * stride + n * kLanes);
#pragma GCC unroll 4
        for (int r = 0; r < R; r++) add_product(sums[r * N + n], factors[r], value);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < R * N; i++) store(to + i / N * to_stride + i % N * kLanes, sums[i]);
  }
  if constexpr (N > 1)
    if (size) blend<R, N / 2>(weights, apart, values, stride, count, size, ahead, to, to_stride);
}

template <typename Term>
class Decoding {
  struct Place {
    int64_t b, g, span;
  };

 public:
  explicit Decoding(const Attention& a)
      : a_(a), keys_(visible_keys(a)), groups_(a.batch * a.key_heads),
        span_(span()), spans_(ceil_div(keys_, span_)),
        rows_(a.group() * a.length), width_(a.size + kExtra), parts_(groups_ * spans_ * rows_ * width_) {}

  void run() const {
    const int threads = threads_for(2 * groups_ * std::max<int64_t>(rows_, 4) * keys_ * a_.size);
    share(groups_ * spans_, threads, 3 * span_,
          [&](int64_t index, float* scores) { weigh(place(index), after(index), scores); });
    share(groups_ * rows_, threads_for(groups_ * rows_ * spans_ * a_.size * 4), 0,
          [&](int64_t row, float*) { merge(row / rows_, row % rows_); });
  }

 private:
  // A cache of fixed size is mostly empty.
  static int64_t visible_keys(const Attention& a) {
    int64_t most = 0;
    for (int64_t b = 0; b < a.batch && most < a.keys; b++)
      for (int64_t h = 0; h < (a.ms && a.ms[1] ? a.heads : 1); h++)
        for (int64_t i = 0; i < a.length; i++) most = std::max(most, a.visible(b, h, i));
    return most;
  }

  // Whether positions lie outermost.
  bool by_position() const { return a_.ks[2] > a_.ks[1]; }

  // Short spans are shared out more evenly, and long ones leave less to merge. Where positions lie
  // outermost, a span of every group is fetched at once, and must stay in the core's cache.
  int64_t span() const {
    const int64_t fitting = (32 << 10) / (groups_ * a_.size * sizeof(Term));
    const int64_t even = std::clamp<int64_t>(keys_ / 256 * 32, 32, 128);
    return by_position() ? std::clamp<int64_t>(fitting / 16 * 16, 16, even) : even;
  }

  // In the order of memory.
  Place place(int64_t index) const {
    const int64_t group = by_position() ? index % groups_ : index / spans_;
    return {group / a_.key_heads, group % a_.key_heads, by_position() ? index / groups_ : index % spans_};
  }

  // Where positions lie outermost, each group fetches its share of the next span, in one piece.
  Ahead after(int64_t index) const {
    const Place next = by_position() ? Place{0, 0, index / groups_ + 1} : place(index + 1);
    const int64_t piece = span_ * a_.size, skipped = by_position() ? index % groups_ * piece : 0;
    return {(const char*)(start(a_.k, a_.ks, next) + skipped),
            (const char*)(start(a_.v, a_.vs, next) + skipped),
            next.span < spans_ ? piece * int64_t{sizeof(Term)} : 0};
  }

  const Term* start(const void* all, const int64_t* strides, Place at) const {
    return (const Term*)all + at.b * strides[0] + at.g * strides[1] + at.span * span_ * strides[2];
  }

  float* part(int64_t group, int64_t row, int64_t span) const {
    return parts_.get() + ((group * rows_ + row) * spans_ + span) * width_;
  }

  void weigh(Place at, Ahead ahead, float* scores) const {
    for (int64_t row = 0; row < rows_;) {
      const int64_t left = rows_ - row, count = left == 4 ? 2 : std::min<int64_t>(left, 3);
      if (count == 3) weigh_rows<3>(at, row, ahead, scores);
      else if (count == 2) weigh_rows<2>(at, row, ahead, scores);
      else weigh_rows<1>(at, row, ahead, scores);
      row += count;
    }
    ahead.fetch(ahead.left);
  }

  template <int R>
  void weigh_rows(Place at, int64_t row, Ahead& to_fetch, float* scores) const {
    const int64_t first = at.span * span_, count = std::min(span_, keys_ - first), size = a_.size;
    const int64_t apart = span_, key_stride = a_.ks[2], to_stride = spans_ * width_;
    float* const to = part(at.b * a_.key_heads + at.g, row, at.span);
    const auto head = [&](int r) { return at.g * a_.group() + (row + r) / a_.length; };
    const float* queries[R];
    for (int r = 0; r < R; r++) queries[r] = a_.query(at.b, head(r), (row + r) % a_.length);
    Ahead ahead = to_fetch;
    const Term* const keys = start(a_.k, a_.ks, at);
    for (int64_t j = 0; j < count; j += kLanes)
      match<R>(queries, keys + j * key_stride, key_stride, count - j, size, ahead, scores + j, apart);
    for (int r = 0; r < R; r++) {
      const int64_t i = (row + r) % a_.length;
      const int64_t seen = a_.causal ? std::clamp<int64_t>(i + 1 - first, 0, count) : count;
      float *const own = scores + r * apart, *const facts = to + r * to_stride + size;
      facts[0] = fold_lanes(a_.adjust(own, seen, a_.mask_row(at.b, head(r), i) + first), at_least);
      facts[1] = total(a_.raise(own, seen, facts[0]));
      std::fill(own + seen, own + count, 0.f);
    }
    blend<R, 4>(scores, apart, start(a_.v, a_.vs, at), a_.vs[2], count, size, ahead, to, to_stride);
    to_fetch = ahead;
  }

  void merge(int64_t group, int64_t row) const {
    const int64_t size = a_.size;
    float *const first = part(group, row, 0), *const end = first + spans_ * width_;
    float top = -INFINITY, sum = 0;
    for (float* each = first; each < end; each += width_) top = std::max(top, each[size]);
    // Each span's top becomes its factor. One that is hidden whole has only zeros and NaN.
    for (float* each = first; each < end; each += width_) {
      each[size] = each[size] == -INFINITY ? 1 : exp_of_negative(splat(each[size] - top))[0];
      sum += each[size] * each[size + 1];
    }
    const int64_t head = group % a_.key_heads * a_.group() + row / a_.length;
    float* const to = a_.result(group / a_.key_heads, head, row % a_.length);
    const float share = a_.inverse(sum);
    for (int64_t at = 0; at < size; at += kLanes) {
      Vec blended = {};
      for (float* each = first; each < end; each += width_) blended += each[size] * load(each + at);
      store(to + at, blended * share);
    }
  }

  const Attention& a_;
  const int64_t keys_, groups_, span_, spans_, rows_, width_;
  const Scratch parts_;
};

}  // namespace

void attend_to_cache(const Attention& a) {
  a.format == kFloat32 ? Decoding<float>(a).run() : Decoding<BFloat>(a).run();
}

}  // namespace stoker
