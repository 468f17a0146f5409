// Scaled dot-product attention: its operands, and how a row of scores becomes weights.
#pragma once
#include <cmath>

#include "arch/functions.h"
#include "ops/tensors.h"

namespace stoker {

struct Attention {
  int64_t batch, heads, key_heads, length, keys, size;
  // Keys and values are in `format`.
  const float* q;
  const void *k, *v;
  Format format;
  const int64_t *qs, *ks, *vs, *ms;
  // At most one is there. Where `shows` is 0, the score is `fill`. Any other byte is true.
  const float* adds;
  const uint8_t* shows;
  bool causal;
  float scale, cap, fill;
  // Whether it stands for a softmax, and not for torch's kernel. That adds `fill` to a hidden
  // score, and gives 0 for a row that is hidden whole, where a softmax gives NaN.
  bool is_softmax;
  float* out;
  bool keeps_tiny = false;

  int64_t group() const { return heads / key_heads; }
  const float* query(int64_t b, int64_t h, int64_t i) const {
    return q + b * qs[0] + h * qs[1] + i * qs[2];
  }
  float* result(int64_t b, int64_t h, int64_t i) const {
    return out + ((b * length + i) * heads + h) * size;
  }
  int64_t mask_row(int64_t b, int64_t h, int64_t i) const {
    return ms ? b * ms[0] + h * ms[1] + i * ms[2] : 0;
  }

  // The keys from this one on have no weight for the query, and need not be read.
  int64_t visible(int64_t b, int64_t h, int64_t i) const {
    const int64_t end = causal ? std::min(keys, i + 1) : keys;
    if (!shows || fill != -INFINITY || keys < 64) return end;
    const uint8_t* row = shows + mask_row(b, h, i);
    int64_t count = end;
    for (uint64_t word; count > 8 && (std::memcpy(&word, row + count - 8, 8), !word);) count -= 8;
    while (count > 1 && !row[count - 1]) count--;
    return count;
  }

  // Scales, caps and masks `count` scores, whose mask starts at `first`. Gives each lane's largest.
  // The rest of the last vector becomes minus infinity.
  [[gnu::always_inline]] Vec adjust(float* row, int64_t count, int64_t first) const {
    // Copies, since the compiler must assume that a store to the row changes this.
    const float scale = this->scale, cap = this->cap, fill = this->fill;
    const float* const adds = this->adds;
    const uint8_t* const shows = this->shows;
    Vec most = splat(-INFINITY);
    const auto step = [&](int64_t at, int64_t lanes, bool is_plain) __attribute__((always_inline)) {
      Vec score = load(row + at) * scale;
      if (!is_plain && cap) score = tanh(score) * cap;
      if (!is_plain && adds) score += load(adds + first + at, lanes);
      if (!is_plain && shows)
        score = truths(shows + first + at, lanes) ? score : is_softmax ? splat(fill) : score + fill;
      store(row + at, score = up_to(lanes, score, -INFINITY));
      most = at_least(most, score);
    };
    int64_t at = 0;
    if (!cap && !adds && !shows)
      for (; at + kLanes <= count; at += kLanes) step(at, kLanes, true);
    for (; at + kLanes <= count; at += kLanes) step(at, kLanes, false);
    if (at < count) step(at, count - at, false);
    return most;
  }

  // Each adjusted score becomes e to the power of its distance from the top. Gives each lane's sum.
  [[gnu::always_inline]] static Vec raise(float* row, int64_t count, float top) {
    if (top == -INFINITY) top = 0;
    Vec sum = {};
    for (int64_t at = 0; at < count; at += kLanes) {
      const Vec weight = exp_of_negative(load(row + at) - top);
      store(row + at, weight);
      sum += weight;
    }
    return sum;
  }

  float inverse(float sum) const { return sum != 0 ? 1 / sum : is_softmax ? NAN : 0; }

 private:
  static Ints truths(const uint8_t* from, int64_t count) {
    Quarters bytes = {};
    if (count >= kLanes) std::memcpy(&bytes, from, kLanes);
    else std::memcpy(&bytes, from, count);
    return zero_extended(bytes) != 0;
  }
};

inline Attention attention_of(const Attend& call, float* out) {
  const int64_t *sizes = sizes_of(call.query), *keys = sizes_of(call.key);
  const Handle mask = call.adds ? call.adds : call.shows;
  return {sizes[0], sizes[1], keys[1], sizes[2], keys[2], sizes[3],
          data_of(call.query), data_of<void>(call.key), data_of<void>(call.value), call.format,
          strides_of(call.query), strides_of(call.key), strides_of(call.value), mask ? strides_of(mask) : nullptr,
          data_of(call.adds), data_of<uint8_t>(call.shows),
          call.causal, float(call.scale), float(call.cap), float(call.fill), call.is_softmax, out};
}

// attention_lanes.cpp. For many queries in float32, with a positive scale and nothing else to adjust.
void attend_by_lanes(const Attention& attention);

// decoding.cpp. For at most kFewRows queries, whose size is whole vectors.
void attend_to_cache(const Attention& attention);

}  // namespace stoker
