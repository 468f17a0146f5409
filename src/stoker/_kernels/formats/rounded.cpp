// Products with a weight of fewer bits, by the fastest of rounded.h that this host has.
#include "formats/rounded.h"

namespace stoker {
namespace {

// Panels that one row reads side by side.
constexpr int kStreams = kLanes == 16 ? 8 : 6;

// The first `count` terms of a block.
template <Format kFormat>
[[gnu::always_inline]] inline void widen_block(const float* block, int64_t count, float* to) {
  const Vec steps = load(block);
#pragma GCC unroll 32
  for (int64_t k = 0; k < count; k++)
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
      Vec terms;
      if constexpr (kFormat == kInt8) {
        const Bits quads = (Bits)load(block + kLanes + k / 4 * kPanel + half * kLanes);
        const Ints whole = (Ints)((quads ^ 0x80808080) << (24 - k % 4 * 8)) >> 24;
        terms = __builtin_convertvector(whole, Vec) * of_pairs(steps, half);
      } else {
        terms = of_pairs(load(block + k / 2 * kPanel + half * kLanes), k % 2);
      }
      store(to + k * kPanel + half * kLanes, terms);
    }
}

template <Format kFormat>
void widen(const Product& p, int64_t panel, float* to) {
  const float* block = p.w + panel * p.panel_size();
  const int64_t taps = p.taps, channels = p.depth / taps;
  for (int64_t tap = 0; tap < taps; tap++)
    for (int64_t left = channels; left > 0; left -= kGroup, block += kFormats[kFormat].block) {
      if (left >= kGroup) widen_block<kFormat>(block, kGroup, to);
      else widen_block<kFormat>(block, left, to);
      to += std::min(left, kGroup) * kPanel;
    }
}

template <typename Kernel>
class Rounded {
  using Group = typename Kernel::Group;
  static constexpr bool kPrepares = requires { Kernel::prepare; };

 public:
  explicit Rounded(const Product& p)
      : p_(p), channels_(p.depth / p.taps), each_(ceil_div(channels_, kGroup)),
        groups_(each_ * p.taps), size_(groups_ * Kernel::kBlock) {}

  void run_here(float* scratch) {
    x_ = (Group*)scratch;
    round({0, p_.m});
    block({0, p_.m}, {0, p_.panels()}, scratch + p_.m * groups_ * kGroup);
  }

  void run() {
    const int64_t pixels = p_.pixels ? p_.pixels : p_.m;
    const Scratch rounded(pixels * each_ * sizeof(Group) / sizeof(float));
    x_ = (Group*)rounded.get();
    const bool expands = kFormats[p_.format].expand;
    const Blocks blocks(p_, !kPrepares && !expands);
    // A block that has its rows to itself rounds them, and so finds them in its cache.
    const bool own_rows = blocks.across == 1 && !p_.rows;
    if (!own_rows) {
      const int parts = threads_for(pixels * channels_ * 8);
      share(parts, parts, 0, [&](int64_t part, float*) {
        round({pixels * part / parts, pixels * (part + 1) / parts});
      });
    }
    const int64_t floats = p_.layout != kPacked ? size_ + p_.depth * kPanel : (kPrepares + expands) * size_;
    blocks.run(p_, floats, [&](Range rows, Range panels, float* scratch) {
      if (own_rows) round(rows);
      block(rows, panels, scratch);
    });
  }

 private:
  void round(Range pixels) const {
    const Groups x{p_.x + pixels.begin * p_.x_stride, p_.x_stride, channels_, 0};
    Kernel::round(x, (pixels.end - pixels.begin) * each_, x_ + pixels.begin * each_);
  }

  template <int R, int P = 1>
  void tile(int64_t count, int64_t row, int64_t panel, const float* w, Ahead ahead,
            int64_t apart = 0) const {
    if constexpr (R > 1)
      if (count < R) return tile<R - 1>(count, row, panel, w, ahead);
    fetch_results(p_, row, R, panel * kPanel);
    const Group* x[R];
#pragma GCC unroll 8
    for (int r = 0; r < R; r++) x[r] = x_ + (p_.rows ? p_.rows[row + r] : row + r) * each_;
    alignas(64) float totals[P * R * kPanel];
#pragma GCC unroll 16
    for (int i = 0; i < P * R * 2; i++) store(totals + i * kLanes, Vec{});
    const int64_t length = p_.runs == 1 ? groups_ : groups_ / p_.runs;
    for (int64_t run = 0; run < p_.runs; run++) {
      Kernel::template add<R, P>(x, p_.run_starts[run] * each_, length, w, apart * size_, ahead, totals);
      w += length * Kernel::kBlock, ahead.at += length * Kernel::kTurns * ahead.step;
    }
    for (int at = 0; at < P; at++) p_.finish(totals + at * R * kPanel, row, R, (panel + at * apart) * kPanel);
  }

  void block(Range rows, Range panels, float* scratch) const {
    const auto expand = kFormats[p_.format].expand;
    const bool is_ready = p_.layout == kPacked && !kPrepares && !expand;
    if constexpr (!kPrepares)
      if (p_.m == 1 && is_ready)
        return in_streams<kStreams>(panels, [&]<int P>(int64_t panel, int64_t apart) {
          tile<1, P>(1, 0, panel, p_.w + panel * size_, {(const char*)p_.w, 0}, apart);
        });
    for (int64_t panel = panels.begin; panel < panels.end; panel++) {
      const float* w = is_ready ? p_.w + panel * size_ : scratch;
      const float* stored = p_.w + panel * p_.panel_size();
      if (float* const wider = scratch + kPrepares * size_; expand) expand(stored, groups_, wider), stored = wider;
      if constexpr (kPrepares) {
        Kernel::prepare(stored, groups_, scratch);
      } else if (p_.layout != kPacked) {
        pack_panel(p_, panel, scratch + size_);
        round_panel(p_, scratch + size_, kBfloat16, scratch);
      }
      each_tile(p_, rows, panel, groups_ * Kernel::kTurns, w,
                [&](int64_t row, int64_t count, Ahead ahead) {
                  tile<kRows>(count, row, panel, w, ahead);
                });
    }
  }

  const Product& p_;
  // The terms and groups of one pixel, the groups of one row, and the floats of one panel.
  const int64_t channels_, each_, groups_, size_;
  Group* x_;
};

template <typename Kernel>
void multiply_by(const Product& p, float* scratch) {
  Rounded<Kernel> rounded(p);
  scratch ? rounded.run_here(scratch) : rounded.run();
}

}  // namespace

void widen_bfloat16(const Product& p, int64_t panel, float* to) { widen<kBfloat16>(p, panel, to); }
void widen_int8(const Product& p, int64_t panel, float* to) { widen<kInt8>(p, panel, to); }

// Few rows wait for memory, so reading fewer bits pays on any host.
bool bfloat16_is_quicker(const Product& p) {
  return p.layout != kPacked ? p.m > kFewRows && has_pairs() : p.m <= 2 * kRows || has_pairs();
}

bool int8_is_quicker(const Product& p) {
  // Without VNNI, integers gain too little to pay for rounding x for few columns.
  return p.m <= 2 * kRows || has_bytes() || p.n >= 128;
}

void multiply_bfloat16(const Product& p, float* scratch) {
  (has_pairs() ? multiply_by<Bfloat16<true>> : multiply_by<Bfloat16<false>>)(p, scratch);
}

void multiply_int8(const Product& p, float* scratch) {
  if (has_bytes())
    return (p.has_no_sign ? multiply_by<Int8<true, true>> : multiply_by<Int8<true>>)(p, scratch);
  if constexpr (kLanes < 16)
    if (const int64_t groups = ceil_div(p.depth / p.taps, kGroup); p.m > 4 * kRows && groups % 2 == 0)
      return (groups % 4 ? multiply_by<Spans<2>> : multiply_by<Spans<4>>)(p, scratch);
  // A batch of decode steps has too few rows to pay for widening. On AVX-512, 16-bit integers are
  // no faster than floats.
  const bool in_bytes = kLanes == 16 ? p.m > 2 * kRows || (p.m > kFewRows && !p.has_no_sign)
                                     : p.m > kFewRows && p.m <= 4 * kRows && !p.has_no_sign;
  (in_bytes ? multiply_by<Int8<true, false, true>> : multiply_by<Int8<false>>)(p, scratch);
}

}  // namespace stoker
