// Products with a weight of fewer bits, by the fastest of formats.h that this host has.
#include <vector>

#include "formats.h"

namespace stoker {
namespace {

// Panels that one row reads side by side.
constexpr int kStreams = kLanes == 16 ? 8 : 6;

// A float32 panel whose values are all bfloat16's, as a packed bfloat16 one.
void pair_up(const Product& p, const float* from, float* to) {
  const int64_t channels = p.depth / p.taps, padded = ceil_div(channels, kGroup) * kGroup;
  for (int64_t tap = 0; tap < p.taps; tap++, from += channels * kPanel)
    for (int64_t k = 0; k < padded; k += 2)
      for (int64_t half = 0; half < kPanel; half += kLanes, to += kLanes) {
        const auto term = [&](int64_t at) {
          return at < channels ? (Bits)load(from + at * kPanel + half) : Bits{};
        };
        store(to, (Vec)(term(k) >> 16 | term(k + 1)));
      }
}

template <typename Kernel>
class Rounded {
  using Group = typename Kernel::Group;
  static constexpr bool kPrepares = requires { Kernel::prepare; };

 public:
  explicit Rounded(const Product& p)
      : p_(p), channels_(p.depth / p.taps), each_(ceil_div(channels_, kGroup)),
        groups_(each_ * p.taps), size_(groups_ * Kernel::kBlock) {
    if (!p.rows) return;
    const auto in_groups = [&](int64_t at) {
      return channels_ % kGroup ? at / channels_ * each_ : at / kGroup;
    };
    rows_.resize(p.m), runs_.resize(p.runs);
    std::transform(p.rows, p.rows + p.m, rows_.begin(), in_groups);
    std::transform(p.run_starts, p.run_starts + p.runs, runs_.begin(), in_groups);
  }

  void run_here(float* scratch) {
    x_ = (Group*)scratch;
    round({0, p_.m});
    block({0, p_.m}, {0, p_.panels()}, scratch + p_.m * groups_ * kGroup);
  }

  void run() {
    const int64_t pixels = p_.rows ? p_.pixels : p_.m;
    const Scratch rounded(pixels * each_ * sizeof(Group) / sizeof(float));
    x_ = (Group*)rounded.get();
    const Blocks blocks(p_, !kPrepares);
    // A block that has its rows to itself rounds them, and so finds them in its cache.
    const bool own_rows = blocks.across == 1 && pixels == p_.m && p_.taps == 1;
    if (!own_rows) {
      const int parts = threads_for(pixels * channels_ * 8);
      share(parts, parts, 0, [&](int64_t part, float*) {
        round({pixels * part / parts, pixels * (part + 1) / parts});
      });
    }
    const int64_t floats = p_.layout != kPacked ? size_ + p_.depth * kPanel : kPrepares * size_;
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
    const Tile<R> results(p_, row, panel * kPanel);
    const Group* x[R];
#pragma GCC unroll 8
    for (int r = 0; r < R; r++) x[r] = x_ + (p_.rows ? rows_[row + r] : (row + r) * each_);
    alignas(64) float totals[P * R * kPanel];
#pragma GCC unroll 16
    for (int i = 0; i < P * R * 2; i++) store(totals + i * kLanes, Vec{});
    const int64_t length = p_.runs == 1 ? groups_ : groups_ / p_.runs;
    for (int64_t run = 0; run < p_.runs; run++) {
      Kernel::template add<R, P>(x, p_.rows ? runs_[run] : 0, length, w, apart * size_, ahead, totals);
      w += length * Kernel::kBlock, ahead.at += length * Kernel::kTurns * ahead.step;
    }
    results.write(totals);
    for (int more = 1; more < P; more++)
      Tile<R>(p_, row, (panel + more * apart) * kPanel).write(totals + more * R * kPanel);
  }

  void block(Range rows, Range panels, float* scratch) const {
    const bool is_ready = p_.layout == kPacked && !kPrepares;
    if constexpr (!kPrepares)
      if (p_.m == 1 && is_ready)
        return in_streams<kStreams>(panels, [&]<int P>(int64_t panel, int64_t apart) {
          tile<1, P>(1, 0, panel, p_.w + panel * size_, {(const char*)p_.w, 0}, apart);
        });
    for (int64_t panel = panels.begin; panel < panels.end; panel++) {
      const float* w = is_ready ? p_.w + panel * size_ : scratch;
      if constexpr (kPrepares) {
        Kernel::prepare(p_.w + panel * p_.panel_size(), groups_, scratch);
      } else if (!is_ready) {
        pack_panel(p_, panel, scratch + size_);
        pair_up(p_, scratch + size_, scratch);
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
  // As the product's rows and run_starts, in groups.
  std::vector<int64_t> rows_, runs_;
  Group* x_;
};

template <typename Kernel>
void multiply_by(const Product& p, float* scratch) {
  Rounded<Kernel> rounded(p);
  scratch ? rounded.run_here(scratch) : rounded.run();
}

}  // namespace

bool has_rounded_kernel(const Product& p) {
  if (p.layout != kPacked) return p.m > kFewRows && has_pairs();
  // Few rows wait for memory.
  if (p.m <= 2 * kRows) return true;
  // 16-bit integers gain too little to pay for rounding x for few columns, and nothing on AVX-512.
  return p.format == kInt8 ? has_bytes() || (kLanes < 16 && p.n >= 128) : has_pairs();
}

void multiply_rounded(const Product& p, float* scratch) {
  if constexpr (kLanes < 16)
    if (p.format == kInt8 && !has_bytes() && p.m > 4 * kRows) {
      const int64_t groups = ceil_div(p.depth / p.taps, kGroup);
      if (groups % 2 == 0)
        return (groups % 4 ? multiply_by<Spans<2>> : multiply_by<Spans<4>>)(p, scratch);
    }
  // A batch of decode steps is bound by arithmetic, and has too few rows to pay for widening.
  if (p.format == kInt8 && !has_bytes() && p.m > kFewRows && p.m <= 4 * kRows && !p.has_no_sign)
    return multiply_by<Int8<true, false, true>>(p, scratch);
  if (p.format == kInt8 && p.has_no_sign && has_bytes())
    return multiply_by<Int8<true, true>>(p, scratch);
  if (p.format == kInt8)
    return (has_bytes() ? multiply_by<Int8<true>> : multiply_by<Int8<false>>)(p, scratch);
  (has_pairs() ? multiply_by<Bfloat16<true>> : multiply_by<Bfloat16<false>>)(p, scratch);
}

}  // namespace stoker
