// Linear layers and convolutions, as matrix products.
#include <vector>

#include "tensors.h"

namespace stoker {
namespace {

struct Image {
  const float* data;
  int64_t batch, height, width, channels;
};

// A copy with a border of zeros, so that no filter needs to know of edges.
Image padded(Image in, int64_t top, int64_t left, int64_t height, int64_t width, float* to) {
  const int64_t c = in.channels, rows = in.batch * height;
  share(rows, threads_for(rows * width * c * 4), 0, [&](int64_t row, float*) {
    float* line = to + row * width * c;
    const int64_t y = row % height - top;
    if (y < 0 || y >= in.height) return (void)std::fill_n(line, width * c, 0.f);
    std::fill_n(line, left * c, 0.f);
    const float* from = in.data + (row / height * in.height + y) * in.width * c;
    std::fill(std::copy_n(from, in.width * c, line + left * c), line + width * c, 0.f);
  });
  return {to, in.batch, height, width, c};
}

// A 3x3 filter with stride 1 as Winograd's F(2x2, 3x3): 16 products give 4 outputs, not 36.
// `in` is padded to whole patches, and its channels are a multiple of kLanes.
void winograd(Image in, const Product& whole, int64_t height, int64_t width) {
  const int64_t c = in.channels, n = whole.n, across = ceil_div(width, 2);
  const int64_t each = ceil_div(height, 2) * across, patches = in.batch * each;
  const int64_t panels = whole.panels(), threads = threads_for(patches * 16 * c * n);
  // Each block of patches reads the whole filter, so a large filter gets high blocks.
  const int64_t most = c * n <= 64 * 64 ? 24 : 60;
  int64_t blocks = ceil_div(patches, most);
  const int64_t groups = blocks >= threads ? 1 : std::min(threads, panels);
  if (groups == 1) blocks = std::min(patches, ceil_div(blocks, threads) * threads);
  // The extra line keeps the 16 matrices out of each other's cache sets.
  const int64_t wide = ceil_div(panels, groups) * kPanel;
  const int64_t in_size = most * c + 16, out_size = most * wide + 16;
  const Epilogue epilogue = whole.epilogue;
  float* const result = whole.out;
  Product filter{ceil_div(patches, blocks), wide, c, nullptr, c, whole.w, 0, kPacked, nullptr, wide};
  filter.format = whole.format;
  const bool at_once = !filter.is_ready() && !is_rounded(filter) && most < 60 && blocks > 4;
  filter.n = 16 * panels * kPanel;
  const Scratch widened(at_once ? filter.packed_size() : 0);
  if (at_once) pack(filter, widened.get(), threads);
  const int64_t floats = 16 * (in_size + out_size) + filter.scratch_size();

  share(blocks * groups, threads, floats, [=](int64_t index, float* inputs) {
    float* const sums = inputs + 16 * in_size;
    const int64_t b = index % blocks, g = index / blocks;
    const int64_t first = patches * b / blocks, count = patches * (b + 1) / blocks - first;
    const int64_t begin = panels * g / groups * kPanel;
    const int64_t columns = std::min(n, panels * (g + 1) / groups * kPanel) - begin;
    for (int64_t i = 0; i < count; i++) {
      const int64_t image = (first + i) / each, at = (first + i) % each;
      const float* corner =
          in.data + ((image * in.height + at / across * 2) * in.width + at % across * 2) * c;
      for (int64_t k = 0; k < c; k += kLanes) {
        Vec t[4][4];
#pragma GCC unroll 4
        for (int x = 0; x < 4; x++) {
          const auto d = [&](int y) { return load(corner + (y * in.width + x) * c + k); };
          t[0][x] = d(0) - d(2), t[1][x] = d(1) + d(2), t[2][x] = d(2) - d(1), t[3][x] = d(1) - d(3);
        }
#pragma GCC unroll 4
        for (int y = 0; y < 4; y++) {
          float* to = inputs + 4 * y * in_size + i * c + k;
          store(to, t[y][0] - t[y][2]), store(to + in_size, t[y][1] + t[y][2]);
          store(to + 2 * in_size, t[y][2] - t[y][1]), store(to + 3 * in_size, t[y][1] - t[y][3]);
        }
      }
    }
    for (int64_t point = 0; point < 16; point++) {
      Product p = filter;
      p.m = count, p.n = ceil_div(columns, kPanel) * kPanel;
      p.x = inputs + point * in_size, p.out = sums + point * out_size;
      p.w += (point * panels + begin / kPanel) * p.panel_size();
      multiply_here(p, sums + 16 * out_size);
    }
    for (int64_t i = 0; i < count; i++) {
      const int64_t image = (first + i) / each, at = (first + i) % each;
      const int64_t top = at / across * 2, left = at % across * 2;
      for (int64_t k = 0; k < columns; k += kLanes) {
        Vec t[2][4];
#pragma GCC unroll 4
        for (int x = 0; x < 4; x++) {
          const auto s = [&](int y) { return load(sums + (4 * y + x) * out_size + i * wide + k); };
          t[0][x] = s(0) + s(1) + s(2), t[1][x] = s(1) - s(2) - s(3);
        }
#pragma GCC unroll 4
        for (int place = 0; place < 4; place++) {
          const int y = place / 2, x = place % 2;
          if (top + y >= height || left + x >= width) continue;
          const Vec sum = x ? t[y][1] - t[y][2] - t[y][3] : t[y][0] + t[y][1] + t[y][2];
          const int64_t start = ((image * height + top + y) * width + left + x) * n;
          epilogue.finish(sum, result, start, begin + k, columns - k);
        }
      }
    }
  });
}

}  // namespace

void linear(Handle x, Handle weight, int64_t layout, int64_t n, Handle scale, Handle shift,
            Handle residual, bool relu, bool has_no_sign, Handle* out) {
  const int64_t m = sizes_of(x)[0], depth = sizes_of(x)[1];
  Product p{m, n, depth, data_of(x), depth, data_of(weight), layout == kByInput ? n : depth,
            Layout(layout), allocate({m, n}, out), n,
            {data_of(scale), data_of(shift), data_of(residual), relu}};
  p.format = format_of(weight), p.has_no_sign = has_no_sign;
  multiply(p);
}

void convolve(Handle x, Handle weight, int64_t layout, int64_t n, Handle scale, Handle shift,
              Handle residual, bool relu, bool has_no_sign, int64_t kernel_h, int64_t kernel_w,
              int64_t stride_h, int64_t stride_w, int64_t pad_h, int64_t pad_w, int64_t dilation_h,
              int64_t dilation_w, Handle* out) {
  const int64_t* sizes = sizes_of(x);
  Image in{data_of(x), sizes[0], sizes[1], sizes[2], sizes[3]};
  int64_t full_h = in.height + 2 * pad_h, full_w = in.width + 2 * pad_w;
  const int64_t spare_h = full_h - dilation_h * (kernel_h - 1) - 1;
  const int64_t spare_w = full_w - dilation_w * (kernel_w - 1) - 1;
  if (spare_h < 0 || spare_w < 0) throw std::runtime_error("the filter is larger than its input");
  const int64_t height = spare_h / stride_h + 1, width = spare_w / stride_w + 1, c = in.channels;
  const int64_t taps = kernel_h * kernel_w, depth = taps * c;
  Product p{in.batch * height * width, n, depth, in.data, c, data_of(weight), depth, Layout(layout),
            allocate({in.batch, height, width, n}, out), n,
            {data_of(scale), data_of(shift), data_of(residual), relu}};
  p.format = format_of(weight), p.has_no_sign = has_no_sign;
  if (p.m == 0) return;

  if (layout == kWinograd) full_h += height % 2, full_w += width % 2;
  const bool pads = full_h != in.height || full_w != in.width;
  const Scratch border(pads ? in.batch * full_h * full_w * c : 0);
  if (pads) in = padded(in, pad_h, pad_w, full_h, full_w, border.get());
  if (layout == kWinograd) return winograd(in, p, height, width);

  std::vector<int64_t> rows, runs;
  rows.reserve(p.m);
  for (int64_t image = 0; image < in.batch; image++)
    for (int64_t y = 0; y < height; y++)
      for (int64_t x = 0; x < width; x++)
        rows.push_back(((image * full_h + y * stride_h) * full_w + x * stride_w) * c);
  // Without dilation, one row of the filter meets one run of memory.
  for (int64_t y = 0; y < kernel_h; y++)
    for (int64_t x = 0; x < (dilation_w == 1 ? 1 : kernel_w); x++)
      runs.push_back((y * dilation_h * full_w + x * dilation_w) * c);
  p.x = in.data, p.rows = rows.data(), p.run_starts = runs.data(), p.runs = runs.size();
  p.taps = taps, p.pixels = in.batch * full_h * full_w;
  multiply(p);
}

}  // namespace stoker
