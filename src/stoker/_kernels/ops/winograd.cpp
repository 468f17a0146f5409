// A 3x3 filter with stride 1 as Winograd's F(2x2, 3x3): 16 products give 4 outputs, not 36.
#include <atomic>

#include "ops/images.h"

namespace stoker {
namespace {

// As passes/packing.py does it, for a filter that may have changed since the last call.
void transform_filter(const Product& p, float* to, int threads) {
  const int64_t each = p.depth / 9 * kPanel, apart = p.panels() * each;
  share(p.panels(), threads, 9 * each, [&](int64_t panel, float* taps) {
    pack_panel(p, panel, taps);
    const auto points = [](Vec a, Vec b, Vec c, const auto& put) __attribute__((always_inline)) {
      put(0, a), put(1, (a + c + b) * 0.5f), put(2, (a + c - b) * 0.5f), put(3, c);
    };
    for (int64_t at = 0; at < each; at += kLanes) {
      Vec rows[3][4];
#pragma GCC unroll 3
      for (int y = 0; y < 3; y++) {
        const float* row = taps + 3 * y * each + at;
        points(load(row), load(row + each), load(row + 2 * each), [&](int x, Vec v) { rows[y][x] = v; });
      }
#pragma GCC unroll 4
      for (int x = 0; x < 4; x++)
        points(rows[0][x], rows[1][x], rows[2][x],
               [&](int y, Vec v) { store(to + (4 * y + x) * apart + panel * each + at, v); });
    }
  });
}

// The 16 points of `channels` at one patch go to matrices that lie `apart`.
void transform_patch(const float* corner, int64_t row, int64_t pixel, int64_t channels, float* to,
                     int64_t apart) {
  for (int64_t k = 0; k < channels; k += kLanes) {
    Vec t[4][4];
#pragma GCC unroll 4
    for (int x = 0; x < 4; x++) {
      const auto d = [&](int y) { return load(corner + y * row + x * pixel + k); };
      t[0][x] = d(0) - d(2), t[1][x] = d(1) + d(2), t[2][x] = d(2) - d(1), t[3][x] = d(1) - d(3);
    }
#pragma GCC unroll 4
    for (int y = 0; y < 4; y++) {
      float* at = to + 4 * y * apart + k;
      store(at, t[y][0] - t[y][2]), store(at + apart, t[y][1] + t[y][2]);
      store(at + 2 * apart, t[y][2] - t[y][1]), store(at + 3 * apart, t[y][1] - t[y][3]);
    }
  }
}

// A patch's 16 sums become its 4 pixels, each `columns` long. Gives zeros if all are finite.
Vec transform_sums(const float* sums, int64_t apart, int64_t columns, float* to) {
  Vec zeros = {};
  for (int64_t k = 0; k < columns; k += kLanes) {
    Vec t[2][4], all = {};
#pragma GCC unroll 4
    for (int x = 0; x < 4; x++) {
      const auto s = [&](int y) { return load(sums + (4 * y + x) * apart + k); };
      t[0][x] = s(0) + s(1) + s(2), t[1][x] = s(1) - s(2) - s(3);
    }
#pragma GCC unroll 2
    for (int y = 0; y < 2; y++) {
      const Vec left = t[y][0] + t[y][1] + t[y][2], right = t[y][1] - t[y][2] - t[y][3];
      store(to + 2 * y * columns + k, left), store(to + (2 * y + 1) * columns + k, right);
      all += left + right;
    }
    zeros += all - all;
  }
  return zeros;
}

}  // namespace

bool winograd(Image in, const Product& whole, int64_t height, int64_t width) {
  const int64_t c = whole.depth / 9, n = whole.n, across = ceil_div(width, 2);
  const int64_t each = ceil_div(height, 2) * across, patches = in.batch * each;
  const int64_t panels = whole.panels(), threads = threads_for(patches * 16 * c * n);
  // Each block of patches reads the whole filter, so a large filter gets high blocks.
  const int64_t most = c * n <= 64 * 64 ? 24 : 64;
  int64_t blocks = ceil_div(patches, most);
  const int64_t groups = blocks >= threads ? 1 : std::min(threads, panels);
  if (groups == 1) blocks = std::min(patches, ceil_div(blocks, threads) * threads);
  // The extra line keeps the 16 matrices out of each other's cache sets.
  const int64_t high = ceil_div(patches, blocks), wide = ceil_div(panels, groups) * kPanel;
  const int64_t in_size = high * c + 16, out_size = high * wide + 16;
  Product filter{high, wide, c, nullptr, c, whole.w, 0, kPacked, nullptr, wide, {}, whole.format};
  const bool widens = !filter.is_ready() && !filter.is_rounded() && most == 24 && blocks > 4;
  filter.n = 16 * panels * kPanel;
  const Scratch prepared(widens || whole.layout != kWinograd ? filter.packed_size() : 0);
  if (widens) pack(filter, prepared.get(), threads);
  if (whole.layout != kWinograd) transform_filter(whole, prepared.get(), threads), filter.w = prepared.get();
  const int64_t floats = 16 * (in_size + out_size) + std::max(4 * wide, filter.scratch_size());
  std::atomic<bool> is_finite = true;

  share(blocks * groups, threads, floats, [&](int64_t index, float* inputs) {
    float *const sums = inputs + 16 * in_size, *const spare = sums + 16 * out_size;
    const Range own = share_of(patches, index % blocks, blocks), part = share_of(panels, index / blocks, groups);
    const int64_t begin = part.begin * kPanel, columns = std::min(n, part.end * kPanel) - begin;
    const int64_t padded = ceil_div(columns, kLanes) * kLanes;
    // Calls task(i, image, top, left) for the block's patches.
    const auto each_patch = [&](const auto& task) {
      int64_t image = own.begin / each, top = own.begin % each / across * 2, left = own.begin % across * 2;
      for (int64_t i = 0; i < own.end - own.begin; i++) {
        task(i, image, top, left);
        if ((left += 2) >= width && (left = 0, top += 2) >= height) top = 0, image++;
      }
    };
    each_patch([&](int64_t i, int64_t image, int64_t top, int64_t left) {
      const float* corner = whole.x + ((image * in.height + top) * in.width + left) * in.channels;
      transform_patch(corner, in.width * in.channels, in.channels, c, inputs + i * c, in_size);
    });
    for (int64_t point = 0; point < 16; point++) {
      Product p = filter;
      p.m = own.end - own.begin, p.n = padded;
      p.x = inputs + point * in_size, p.out = sums + point * out_size;
      p.w += (point * panels + part.begin) * p.panel_size();
      multiply_here(p, spare);
    }
    Vec zeros = {};
    each_patch([&](int64_t i, int64_t image, int64_t top, int64_t left) {
      zeros += transform_sums(sums + i * wide, out_size, padded, spare);
      const int64_t first = (image * height + top) * width + left;
      const int64_t places[] = {first, first + 1, first + width, first + width + 1};
      const int64_t rows = top + 1 < height ? 2 : 1;
      const auto finish = [&](int64_t from, int64_t count) {
        const Results to{whole.out, whole.out_stride, from, count, places};
        whole.epilogue.finish(spare + from * padded, padded, to, begin, columns);
      };
      if (left + 1 < width) return finish(0, 2 * rows);
      for (int64_t y = 0; y < rows; y++) finish(2 * y, 1);
    });
    if (total(zeros) != 0) is_finite = false;
  });
  return is_finite;
}

}  // namespace stoker
