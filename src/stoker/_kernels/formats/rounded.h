// One struct for each way to multiply by a weight of fewer bits. It says what a group of x becomes
// (Group), how to make those (round), and how to add a group's products to some sums (add).
//
// The sums are those of R rows by P panels, whose blocks lie `apart`. A group's weights take kBlock
// floats, and a struct with `prepare` reads them only after that has rewritten them.
#pragma once
#include "arch/functions.h"
#include "ops/tiles.h"

namespace stoker {

constexpr int kVectors = kGroup / kLanes;

// Reads rows of x group by group. The last group of a row is padded with zeros.
struct Groups {
  const float* row;
  int64_t stride, length, at;

  [[gnu::always_inline]] void next(Vec (&terms)[kVectors]) {
    if (length - at >= kGroup) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; v++) terms[v] = load(row + at + v * kLanes);
    } else {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; v++) terms[v] = load(row + at + v * kLanes, length - at - v * kLanes);
    }
    if ((at += kGroup) >= length) at = 0, row += stride;
  }
};

inline Bits spread(uint32_t word) { return Bits{} + word; }

// bfloat16 weights. With kPairs x is bfloat16 too, and otherwise the weights are widened.
template <bool kPairs>
struct Bfloat16 {
  static constexpr int kBlock = kFormats[kBfloat16].block;
  static constexpr int kWords = kPairs ? kGroup / 2 : kGroup, kTurns = kGroup / 2;
  struct Group {
    float words[kWords];
  };

  static void round(Groups x, int64_t count, Group* to) {
    for (Vec terms[kVectors]; count--; to++) {
      x.next(terms);
#pragma GCC unroll 4
      for (int v = 0; v < kWords / kLanes; v++)
        if constexpr (kPairs) store(to->words + v * kLanes, narrowed(terms[2 * v], terms[2 * v + 1]));
        else store(to->words + v * kLanes, terms[v]);
    }
  }

  template <int R, int P>
  [[gnu::noinline]] static void add(const Group* const* rows, int64_t first, int64_t count,
                                    const float* w, int64_t apart, Ahead ahead, float* totals) {
    Vec sums[P * R * 2];
    const float* x[R];
#pragma GCC unroll 16
    for (int i = 0; i < P * R * 2; i++) sums[i] = load(totals + i * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < R; r++) x[r] = rows[r][first].words;
#pragma GCC unroll 2
    for (int64_t k = 0; k < count * kTurns; k++, w += kPanel) {
      if (P == 1) ahead.fetch();
#pragma GCC unroll 8
      for (int p = 0; p < P; p++)
#pragma GCC unroll 2
        for (int which = 0; which < (kPairs ? 1 : 2); which++) {
          if (P > 1 && !which) fetch_in_stream<P>(w + p * apart);
          Vec left = load(w + p * apart), right = load(w + p * apart + kLanes);
          if (!kPairs) left = of_pairs(left, which), right = of_pairs(right, which);
#pragma GCC unroll 8
          for (int r = 0; r < R; r++) {
            uint32_t word;
            std::memcpy(&word, x[r] + (kPairs ? k : 2 * k + which), sizeof word);
            constexpr auto step = kPairs ? add_pairs : add_product;
            step(sums[2 * (p * R + r)], (Vec)spread(word), left);
            step(sums[2 * (p * R + r) + 1], (Vec)spread(word), right);
          }
        }
    }
#pragma GCC unroll 16
    for (int i = 0; i < P * R * 2; i++) store(totals + i * kLanes, sums[i]);
  }
};

// For floats without a sign. As integers, an infinity and a NaN are larger than any number.
constexpr auto larger = [](Bits a, Bits b) { return a > b ? a : b; };

// int8 weights. A group of x is whole multiples of a step of its own, in 8 bits with kBytes and
// otherwise in 16. A group's sum is below 2^29, and is then added to a float. With kUnsigned,
// x has no sign and so gains a bit, and the weights get their sign back instead. With kSmall, the
// step is so large that two neighbours together fit a byte too, as add_small_bytes needs.
template <bool kBytes, bool kUnsigned = false, bool kSmall = false>
struct Int8 {
  static constexpr int kBlock = kFormats[kInt8].block;
  static constexpr int kWords = kBytes ? kGroup / 4 : kGroup / 2, kTurns = kGroup / 2;
  typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));
  struct Group {
    uint32_t words[kWords];
    // What takes out the 128 that each weight has too much.
    uint32_t offset;
    float step;
  };

  // kLanes groups at a time, so that their steps are found in one vector. kSpan of them share one.
  template <int kSpan = 1>
  static void round(Groups x, int64_t count, Group* to) {
    constexpr float kMost = kUnsigned ? 255 : kBytes ? 127 : 32768 / kSpan - 1;
    for (; count > 0; count -= kLanes, to += kLanes) {
      const int64_t here = std::min<int64_t>(count, kLanes);
      Vec terms[kLanes][kVectors];
      Bits each[kLanes];
      for (int g = here; g < kLanes; g++) each[g] = Bits{};
      for (int g = 0; g < here; g++) {
        x.next(terms[g]);
        Bits most = {};
#pragma GCC unroll 4
        for (const Vec term : terms[g]) {
          most = larger(most, (Bits)magnitude(term));
          if (kSmall) most = larger(most, (Bits)magnitude(term + __builtin_shuffle(term, lane_numbers() ^ 1)));
        }
        each[g] = most;
      }
      Bits largest = larger(fold_each(each, larger), (Bits)splat(1e-33f));
#pragma GCC unroll 2
      for (int apart = 1; apart < kSpan; apart *= 2)
        largest = larger(largest, __builtin_shuffle(largest, lane_numbers() ^ apart));
      const Vec most = (Vec)largest;
      // The difference is NaN for an infinity too, so that no result with it is finite.
      const Vec steps = most * (1 / kMost) + (most - most), inverses = kMost / most;
      for (int g = 0; g < here; g++) {
        Bits whole[kVectors], sum = {};
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; v++)
          sum += whole[v] = (Bits)fma(terms[g][v], splat(inverses[g]), splat(kRound));
        each[g] = sum;
        narrow(whole, to[g].words);
      }
      const Bits sums = fold_each(each, [](Bits a, Bits b) { return a + b; });
      const Bits offsets = ((Bits)splat(kRound) * uint32_t{kGroup} - sums) * (kUnsigned ? 0 : 128);
      for (int g = 0; g < here; g++) to[g].offset = offsets[g], to[g].step = steps[g];
    }
  }

  [[gnu::always_inline]] static void narrow(const Bits (&whole)[kVectors], uint32_t* words) {
    if constexpr (kBytes && kLanes == 8) {
      // AVX2 cannot narrow a vector to a quarter, and GCC would do that lane by lane.
      typedef uint8_t Bytes __attribute__((vector_size(32)));
      Bytes even;
#pragma GCC unroll 32
      for (int at = 0; at < 32; at++) even[at] = 2 * at;
      const auto halve = [&](Bits a, Bits b) { return (Bits)__builtin_shuffle((Bytes)a, (Bytes)b, even); };
      store((float*)words, (Vec)halve(halve(whole[0], whole[1]), halve(whole[2], whole[3])));
    } else if constexpr (kBytes) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; v++) {
        const Quarters bytes = low_bytes(whole[v]);
        std::memcpy(words + v * kLanes / 4, &bytes, sizeof bytes);
      }
    } else {
      // Of each four terms the even two come first, as the bytes of a weight's word come apart.
      Shorts order;
#pragma GCC unroll 32
      for (int at = 0; at < 2 * kLanes; at++) order[at] = 2 * (at / 4 * 4 + at % 2 * 2 + at / 2 % 2);
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; v += 2) {
        const Shorts shorts = __builtin_shuffle((Shorts)whole[v], (Shorts)whole[v + 1], order);
        std::memcpy(words + v * kLanes / 2, &shorts, sizeof shorts);
      }
    }
  }

  template <int R, int P>
  [[gnu::noinline]] static void add(const Group* const* rows, int64_t first, int64_t count,
                                    const float* w, int64_t apart, Ahead ahead, float* totals) {
    const Group* x[R];
#pragma GCC unroll 8
    for (int r = 0; r < R; r++) x[r] = rows[r] + first;
    for (int64_t g = 0; g < count; g++, w += kBlock) {
      Bits sums[P * R * 2];
#pragma GCC unroll 16
      for (int i = 0; i < P * R * 2; i++) sums[i] = spread(x[i / 2 % R][g].offset);
#pragma GCC unroll 16
      for (int k = 0; k < kWords; k++) {
        if (P == 1) kBytes ? ahead.fetch_twice() : ahead.fetch();
#pragma GCC unroll 8
        for (int p = 0; p < P; p++) {
          const float* quads = w + p * apart + kLanes + (kBytes ? k : k / 2) * kPanel;
          if (P > 1 && (kBytes || k % 2 == 0)) fetch_in_stream<P>(quads);
          if (P > 1 && k == 0) fetch_in_stream<P>(quads - kLanes);
          Bits left = (Bits)load(quads), right = (Bits)load(quads + kLanes);
          if (!kBytes) left = of_bytes(left, k % 2), right = of_bytes(right, k % 2);
          if (kUnsigned) left ^= 0x80808080, right ^= 0x80808080;
#pragma GCC unroll 8
          for (int r = 0; r < R; r++) {
            add_terms(sums[2 * (p * R + r)], left, spread(x[r][g].words[k]));
            add_terms(sums[2 * (p * R + r) + 1], right, spread(x[r][g].words[k]));
          }
        }
        // Or GCC would keep what it has loaded for the next word, and spill sums instead.
        if (R > 4) asm volatile("" ::: "memory");
      }
#pragma GCC unroll 8
      for (int p = 0; p < P; p++) {
        const Vec pairs = load(w + p * apart), steps[] = {of_pairs(pairs, 0), of_pairs(pairs, 1)};
#pragma GCC unroll 16
        for (int i = 2 * R * p; i < 2 * R * (p + 1); i++) {
          const Vec sum = __builtin_convertvector((Ints)sums[i], Vec), step = steps[i % 2] * x[i / 2 % R][g].step;
          store(totals + i * kLanes, fma(sum, step, load(totals + i * kLanes)));
        }
      }
    }
  }

  [[gnu::always_inline]] static void add_terms(Bits& sum, Bits w, Bits x) {
    constexpr auto step = kSmall ? add_small_bytes : kBytes ? add_bytes : add_words;
    kUnsigned ? step(sum, x, w) : step(sum, w, x);
  }

  // The even or the odd bytes, in 16 bits each.
  static Bits of_bytes(Bits quads, int which) {
    return (Bits)(which ? (Shorts)quads >> 8 : (Shorts)quads & 0xFF);
  }
};

// int8 weights for many rows, without VNNI. A panel is first widened to 12 bits, in which kSpan
// groups can share a step, so that sums go to floats less often. They stay below 2^31.
template <int kSpan>
struct Spans {
  using Narrow = Int8<false>;
  using Group = Narrow::Group;
  static constexpr int kTurns = kGroup / 2, kBlock = (1 + kTurns) * kPanel;

  static void round(Groups x, int64_t count, Group* to) { Narrow::round<kSpan>(x, count, to); }

  static void prepare(const float* from, int64_t groups, float* to) {
    for (; groups; groups -= kSpan, from += kSpan * Narrow::kBlock, to += kSpan * kBlock)
#pragma GCC unroll 2
      for (int half = 0; half < 2; half++) {
        const auto step = [&](int g) { return of_pairs(load(from + g * Narrow::kBlock), half); };
        Bits most = {};
        for (int g = 0; g < kSpan; g++) most = larger(most, (Bits)magnitude(step(g)));
        store(to + half * kLanes, (Vec)most * (128.f / 2047));
        for (int g = 0; g < kSpan; g++) {
          const Bits share = (Bits)fma(step(g) / (Vec)most, splat(2047), splat(kRound)) & 0xFFFF;
          const float* quads = from + g * Narrow::kBlock + kLanes + half * kLanes;
          float* words = to + g * kBlock + kPanel + half * kLanes;
#pragma GCC unroll 8
          for (int k = 0; k < kGroup / 4; k++) {
            const auto bytes = (Narrow::Shorts)load(quads + k * kPanel) ^ 0x8080;
            const Bits factor = share | share << 16;
            store(words + 2 * k * kPanel, (Vec)scaled_words((Bits)(bytes << 8), factor));
            store(words + (2 * k + 1) * kPanel, (Vec)scaled_words((Bits)(bytes & 0xFF00), factor));
          }
        }
      }
  }

  template <int R, int P>
  [[gnu::noinline]] static void add(const Group* const* rows, int64_t first, int64_t count,
                                    const float* w, int64_t, Ahead ahead, float* totals) {
    const Group* x[R];
#pragma GCC unroll 8
    for (int r = 0; r < R; r++) x[r] = rows[r] + first;
    for (int64_t span = 0; span < count; span += kSpan) {
      Bits sums[2 * R];
#pragma GCC unroll 16
      for (int i = 0; i < 2 * R; i++) sums[i] = Bits{};
#pragma GCC unroll 1
      for (int64_t g = span; g < span + kSpan; g++)
#pragma GCC unroll 1
        for (int k = 0; k < kTurns; k++) {
          ahead.fetch();
          const float* words = w + g * kBlock + (1 + k) * kPanel;
          const Bits left = (Bits)load(words), right = (Bits)load(words + kLanes);
#pragma GCC unroll 8
          for (int r = 0; r < R; r++) {
            add_words(sums[2 * r], left, spread(x[r][g].words[k]));
            add_words(sums[2 * r + 1], right, spread(x[r][g].words[k]));
          }
        }
#pragma GCC unroll 16
      for (int i = 0; i < 2 * R; i++) {
        const Vec step = load(w + span * kBlock + i % 2 * kLanes) * x[i / 2][span].step;
        const Vec sum = __builtin_convertvector((Ints)sums[i], Vec);
        store(totals + i * kLanes, fma(sum, step, load(totals + i * kLanes)));
      }
    }
  }
};

}  // namespace stoker
