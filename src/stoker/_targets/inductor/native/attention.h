// Scaled dot-product attention: its operands, and how a row of scores becomes weights.
#pragma once
#include <cmath>

#include "tensors.h"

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

  // Scales, caps and masks `count` scores, whose mask starts at `first`. Gives the largest. The
  // rest of the last vector becomes minus infinity.
  float adjust(float* row, int64_t count, int64_t first) const {
    Vec most = splat(-INFINITY);
    for (int64_t at = 0; at < count; at += kLanes) {
      Vec score = load(row + at) * scale;
      if (cap) score = tanh(score) * cap;
      if (adds) score += load(adds + first + at, count - at);
      if (shows)
        score = truths(shows + first + at, count - at) ? score : is_softmax ? splat(fill) : score + fill;
      store(row + at, score);
      if (count - at < kLanes) store(row + at, score = load(row + at, count - at, -INFINITY));
      most = score > most ? score : most;
    }
    return fold_lanes(most, [](Vec a, Vec b) { return a > b ? a : b; });
  }

  // Each adjusted score becomes e to the power of its distance from the top. Gives their sum.
  static float raise(float* row, int64_t count, float top) {
    if (top == -INFINITY) top = 0;
    Vec sum = {};
    for (int64_t at = 0; at < count; at += kLanes) {
      const Vec weight = exp_of_negative(load(row + at) - top);
      store(row + at, weight);
      sum += weight;
    }
    return total(sum);
  }

  float inverse(float sum) const { return sum != 0 ? 1 / sum : is_softmax ? NAN : 0; }

 private:
  static Ints truths(const uint8_t* from, int64_t count) {
    int8_t __attribute__((vector_size(kLanes))) bytes = {};
    if (count >= kLanes) std::memcpy(&bytes, from, kLanes);
    else std::memcpy(&bytes, from, count);
#if defined(__AVX2__)
    // GCC widens the bytes one by one.
    Ints wide;
    asm("vpmovzxbd %1, %0" : "=v"(wide) : "m"(bytes));
    return wide != 0;
#else
    return __builtin_convertvector(bytes, Ints) != 0;
#endif
  }
};

// decoding.cpp. For at most kFewRows queries, whose size is whole vectors.
void attend_to_cache(const Attention& attention);

}  // namespace stoker
