// Convolutions whose groups are narrower than a vector, with the 1x1 ones around them. Together
// they go down the image in bands of rows, so that what lies between them stays in the cache.
#include <utility>

#include "ops/images.h"

namespace stoker {
namespace {

// The pixels of a row whose sums stay in registers.
constexpr int kPixels = 7;

// Some neighbouring taps of one row of the filter. They read the pixels `step` apart from `x` on.
// A pixel whose bit in `inside` is not set is padding.
struct Piece {
  const float* x;
  uint32_t inside;
};

struct Strip {
  const Piece* pieces;
  int64_t count, step, channels, mixes;
  const float* filter;
  Epilogue simple;
  float* out;
  int64_t out_step, pixels;
};

// Pieces have K taps, and a result's are S pixels after its neighbour's. With kMixes, each channel
// reads all of its group.
template <int K, int S, bool kMixes>
void add_strip(const Strip& given) {
  constexpr int kSpan = (kPixels - 1) * S + K;
  const Strip s = given;
  const int64_t mixes = kMixes ? s.mixes : 1, tap = mixes * s.channels;
  const Bits first_of_group = lane_numbers() & uint32_t(-mixes);
  for (int64_t next = 0; next < s.channels; next += kLanes) {
    // The last vector overlaps the one before it.
    const int64_t k = std::min(next, s.channels - kLanes);
    Vec sums[kPixels];
#pragma GCC unroll 8
    for (Vec& sum : sums) sum = Vec{};
    for (int64_t at = 0; at < s.count; at++)
      for (int64_t mix = 0; mix < mixes; mix++) {
        const Piece piece = s.pieces[at];
        Vec w[K];
#pragma GCC unroll 8
        for (int t = 0; t < K; t++) w[t] = load(s.filter + (at * K + t) * tap + mix * s.channels + k);
        const auto add = [&](uint32_t inside) __attribute__((always_inline)) {
          const float* x = piece.x + k;
#pragma GCC unroll 32
          for (int i = 0; i < kSpan; i++, x += s.step) {
            Vec value = {};
            if (inside >> i & 1) value = load(x);
            if (kMixes) value = __builtin_shuffle(value, first_of_group + uint32_t(mix));
#pragma GCC unroll 8
            for (int t = 0; t < K; t++)
              if (i >= t && (i - t) % S == 0 && (i - t) / S < kPixels) add_product(sums[(i - t) / S], value, w[t]);
            // Or GCC would keep an address for each pixel, and spill them.
            asm("" : "+r"(x));
          }
        };
        piece.inside == (1 << kSpan) - 1 ? add(-1) : add(piece.inside);
      }
    const Epilogue::Simple simple(s.simple, k);
#pragma GCC unroll 8
    for (int i = 0; i < kPixels; i++)
      if (i < s.pixels) store(s.out + i * s.out_step + k, simple.clamped(simple.scaled(sums[i])));
  }
}

struct Shape {
  int taps, stride;
  bool mixes;
  void (*add)(const Strip&);
};
template <int K, int S, bool kMixes = false>
constexpr Shape kShape{K, S, kMixes, add_strip<K, S, kMixes>};
// The first that fits is taken. Pieces of one tap fit any filter.
constexpr Shape kShapes[] = {kShape<7, 1>, kShape<5, 1>, kShape<5, 2>, kShape<4, 1>, kShape<3, 1>, kShape<3, 2>,
                             kShape<1, 1>, kShape<3, 1, true>, kShape<3, 2, true>, kShape<1, 1, true>};

class Filter {
 public:
  Filter(const Depthwise& call, Image in)
      : down_(call.window.down), across_(call.window.across), in_(in),
        mixes_(sizes_of(call.filter)[2]), filter_(data_of(call.filter)), rest_(epilogue_of(call.ending)),
        shape_(*std::find_if(std::begin(kShapes), std::end(kShapes), [&](Shape shape) {
          const bool fits = across_.taps % shape.taps == 0 && across_.stride == shape.stride &&
                            (across_.dilation == 1 || across_.stride == 1);
          return shape.mixes == (mixes_ > 1) && (fits || shape.taps == 1);
        })) {
    const bool clamps = rest_.activation.function == kClamp && !rest_.residual;
    simple_ = {std::exchange(rest_.scale, nullptr), std::exchange(rest_.shift, nullptr), nullptr,
               clamps ? std::exchange(rest_.activation, {}) : Activation{}};
  }

  // In floats.
  int64_t scratch_size() const { return down_.taps * across_.taps * sizeof(Piece) / sizeof(float); }

  // Some pixels of row `y`, which is row `first` on of the matrix `out`. Row r of the input is row
  // r % ring of `x`.
  void run(const float* x, int64_t ring, int64_t y, Range pixels, float* out, int64_t first, float* scratch) const {
    const int64_t c = in_.channels, each = across_.taps / shape_.taps;
    // Results that are a dilation apart share their inputs.
    const int64_t phases = shape_.taps > 1 ? across_.dilation : 1;
    const int64_t step = shape_.taps > 1 ? across_.dilation : across_.stride;
    const int span = (kPixels - 1) * shape_.stride + shape_.taps;
    Piece* const pieces = (Piece*)scratch;
    Strip strip{pieces, down_.taps * each, step * c, c, mixes_, filter_, simple_, nullptr, phases * c};
    const int64_t top = y * down_.stride - down_.before, top_slot = (top % ring + ring) % ring;
    for (int64_t block = pixels.begin; block < pixels.end; block += kPixels * phases) {
      const int64_t end = std::min(pixels.end, block + kPixels * phases);
      for (int64_t at = block; at < std::min(end, block + phases); at++) {
        for (int64_t piece = 0; piece < each; piece++) {
          const int64_t left = at * across_.stride - across_.before + piece * shape_.taps * across_.dilation;
          uint32_t inside = (1 << span) - 1;
          if (left < 0 || left + (span - 1) * step >= in_.width)
            for (int i = 0; i < span; i++) inside &= ~(uint32_t(uint64_t(left + i * step) >= uint64_t(in_.width)) << i);
          for (int64_t tap = 0, slot = top_slot; tap < down_.taps; tap++, slot += down_.dilation) {
            while (slot >= ring) slot -= ring;
            const bool has_row = uint64_t(top + tap * down_.dilation) < uint64_t(in_.height);
            pieces[tap * each + piece] = {x + (slot * in_.width + left) * c, has_row ? inside : 0};
          }
        }
        strip.out = out + (first + at) * c, strip.pixels = phases == 1 ? end - at : ceil_div(end - at, phases);
        shape_.add(strip);
      }
      if (!rest_.is_empty()) rest_.finish(out + (first + block) * c, c, {out, c, first + block, end - block}, 0, c);
    }
  }

 private:
  const Axis down_, across_;
  const Image in_;
  const int64_t mixes_;
  const float* const filter_;
  // What is done in registers, and what afterwards.
  Epilogue simple_, rest_;
  const Shape shape_;
};

// `p`, packed if it is not, for bands of so many rows.
Scratch prepared(Product& p, int64_t rows, int threads) {
  p.m = rows;
  const bool stays = !p.w || p.is_ready() || (p.layout == kPacked && p.is_rounded());
  Scratch memory(stays ? 0 : p.packed_size());
  if (!stays) pack(p, memory.get(), threads);
  return memory;
}

// Multiplies `count` rows of `x`, which are the result's from `first` on.
void multiply_rows(Product p, const float* x, int64_t first, int64_t count, float* scratch) {
  p.m = count, p.x = x, p.out += first * p.n;
  if (p.epilogue.residual) p.epilogue.residual += first * p.n;
  multiply_here(p, scratch);
}

}  // namespace

void depthwise(const Depthwise& call, Handle* out) {
  const Image in = image_of(call.x);
  const auto [down, across] = call.window;
  const int64_t height = steps_along(down, in.height), width = steps_along(across, in.width);
  const int64_t c = sizes_of(call.filter)[3], n = call.project.weight ? call.project.n : c;
  float* const result = allocate({in.batch, height, width, n}, out);
  const int64_t rows = in.batch * height;
  if (rows == 0) return;
  const Filter filter(call, {nullptr, in.batch, in.height, in.width, c});
  Product expand = product_of(call.expand, 0, in.channels, nullptr, nullptr);
  Product project = product_of(call.project, 0, c, nullptr, result);
  const int threads = threads_for(rows * width * c * down.taps * across.taps * 2);

  if (!expand.w && !project.w) {
    const int64_t parts = rows >= 4 * threads ? 1 : threads;
    return share(rows * parts, threads, filter.scratch_size(), [&](int64_t index, float* scratch) {
      const int64_t row = index / parts;
      const float* image = in.data + row / height * in.height * in.width * c;
      filter.run(image, std::max<int64_t>(in.height, 1), row % height, share_of(width, index % parts, parts), result,
                 row * width, scratch);
    });
  }

  const int64_t band = std::min(height, ceil_div(6 * kRows, width));
  const int64_t ring = expand.w ? (band - 1) * down.stride + span_of(down) : std::max<int64_t>(in.height, 1);
  const Scratch packed[] = {prepared(expand, ring * in.width, threads), prepared(project, band * width, threads)};
  const auto in_lines = [](int64_t floats) { return ceil_div(floats, 16) * 16; };
  const int64_t wide_size = expand.w ? in_lines(ring * in.width * c) : 0;
  const int64_t filtered_size = project.w ? in_lines(band * width * c) : 0;
  const int64_t spare_size = std::max({expand.scratch_size(), project.scratch_size(), filter.scratch_size()});
  share(threads, threads, wide_size + filtered_size + spare_size, [&](int64_t part, float* wide) {
    float *const filtered = wide + wide_size, *const spare = filtered + filtered_size;
    const Range own = share_of(rows, part, threads);
    Product expands = expand;
    expands.out = wide;
    // The first row of the input that has not been expanded.
    int64_t next = 0;
    for (int64_t row = own.begin, count; row < own.end; row += count) {
      const int64_t y = row % height, top = y * down.stride - down.before;
      const float* image = in.data + row / height * in.height * in.width * in.channels;
      count = std::min({band, height - y, own.end - row});
      const int64_t bottom = std::min(in.height, top + (count - 1) * down.stride + span_of(down));
      next = std::max(y ? next : 0, top);
      for (int64_t lines; expand.w && next < bottom; next += lines) {
        lines = std::min(bottom - next, ring - next % ring);
        multiply_rows(expands, image + next * in.width * in.channels, next % ring * in.width, lines * in.width, spare);
      }
      for (int64_t line = 0; line < count; line++)
        filter.run(expand.w ? wide : image, ring, y + line, {0, width}, project.w ? filtered : result,
                   (project.w ? line : row + line) * width, spare);
      if (project.w) multiply_rows(project, filtered, row * width, count * width, spare);
    }
  });
}

}  // namespace stoker
