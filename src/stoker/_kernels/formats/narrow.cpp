// Products with a weight of under 8 bits. One row reads it as it lies. For more, each panel is
// first expanded to int8.
#include "formats/narrow.h"

#include "formats/rounded.h"

namespace stoker {
namespace {

using Bytes = Int8<true>;
constexpr int kStreams = 4;

template <int kBits>
void expand(const float* block, int64_t count, float* to) {
  for (; count--; block += kLanes + kBits * kPanel, to += Bytes::kBlock) {
    const Bits codes = (Bits)load(block);
    store(to, (Vec)((Bits)unit_of(codes, 0) >> 16 | (Bits)unit_of(codes, 1)));
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
      const Bits raise = (128 - zero_of(codes, half)) * 0x01010101;
#pragma GCC unroll 8
      for (int k = 0; k < 8; k++)
        store(to + kLanes + k * kPanel + half * kLanes, (Vec)(levels_of<kBits>(block + half * kLanes, k) + raise));
    }
  }
}

// One row by `streams` panels. Levels are so small that no sum of two products saturates.
template <int kBits, void add(Bits&, Bits, Bits)>
void add_streams(const Bytes::Group* x, int64_t groups, const float* w, int64_t apart, int streams, float* totals) {
  constexpr int kBlock = kLanes + kBits * kPanel;
  const int reach = reach_of(streams);
  for (; groups--; x++, w += kBlock) {
    // The offset is -128 times the sum of x's terms.
    const Vec less = splat(int32_t(x->offset) >> 7), step = splat(x->step);
    Bits words[8];
#pragma GCC unroll 8
    for (int k = 0; k < 8; k++) words[k] = spread(x->words[k]);
    for (int stream = 0; stream < streams; stream++) {
      const float* block = w + stream * apart;
#pragma GCC unroll 16
      for (int at = 0; at < kBlock; at += 16) __builtin_prefetch(block + at + reach);
      const Bits codes = (Bits)load(block);
#pragma GCC unroll 2
      for (int half = 0; half < 2; half++) {
        Bits sum = {};
#pragma GCC unroll 8
        for (int k = 0; k < 8; k++) add(sum, levels_of<kBits>(block + half * kLanes, k), words[k]);
        const Vec zero = __builtin_convertvector((Ints)zero_of(codes, half), Vec);
        const Vec whole = fma(zero, less, __builtin_convertvector((Ints)sum, Vec));
        float* const total = totals + stream * kPanel + half * kLanes;
        store(total, fma(whole, unit_of(codes, half) * step, load(total)));
      }
    }
  }
}

template <int kBits>
auto for_this_host() {
  return has_bytes() ? add_streams<kBits, add_bytes> : add_streams<kBits, add_small_bytes>;
}

}  // namespace

void expand_int6(const float* blocks, int64_t count, float* to) { expand<6>(blocks, count, to); }
void expand_int5(const float* blocks, int64_t count, float* to) { expand<5>(blocks, count, to); }
void expand_int4(const float* blocks, int64_t count, float* to) { expand<4>(blocks, count, to); }

void multiply_narrow(const Product& p, float* scratch) {
  if (p.m > 1 || p.rows || scratch) return multiply_int8(p, scratch);
  const auto add = p.format == kInt4 ? for_this_host<4>() : p.format == kInt5 ? for_this_host<5>() : for_this_host<6>();
  const int64_t groups = p.groups(), size = p.panel_size();
  const Scratch rounded(groups * sizeof(Bytes::Group) / sizeof(float));
  const auto x = (Bytes::Group*)rounded.get();
  Bytes::round({p.x, p.x_stride, p.depth, 0}, groups, x);
  Blocks(p).run(p, 0, [&](Range, Range panels, float*) {
    in_streams<kStreams>(panels, [&]<int P>(int64_t panel, int64_t apart) {
      alignas(64) float totals[P * kPanel] = {};
      add(x, groups, p.w + panel * size, apart * size, P, totals);
      for (int at = 0; at < P; at++) p.finish(totals + at * kPanel, 0, 1, (panel + at * apart) * kPanel);
    });
  });
}

}  // namespace stoker
