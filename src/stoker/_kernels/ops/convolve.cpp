// Convolutions, as a matrix product for each group.
#include "ops/images.h"

namespace stoker {
namespace {

// Transforming a filter at each call pays only for this many pixels and channels.
constexpr int64_t kLeastPixels = 192, kLeastChannels = 32;

bool may_transform(const Product& p, Window window) {
  const auto suits = [](Axis axis) { return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1; };
  const int64_t channels = p.depth / p.taps;
  return suits(window.down) && suits(window.across) && p.layout != kPacked && p.format == kFloat32 &&
         channels % kLanes == 0 && std::min(channels, p.n) >= kLeastChannels && p.m >= kLeastPixels;
}

// The product of one group, from that of the first.
Product of_group(Product p, int64_t group) {
  const int64_t channels = p.depth / p.taps;
  Product point = p;
  point.depth = channels, point.taps = 1;
  p.w += group * (p.layout == kWinograd ? 16 * p.panels() * point.panel_size()
                  : p.layout == kPacked ? p.panels() * p.panel_size()
                                        : p.n * p.depth);
  p.x += group * channels, p.out += group * p.n, p.epilogue = p.epilogue.from(group * p.n);
  return p;
}

}  // namespace

void convolve(const Convolve& call, Handle* out) {
  const Image in = image_of(call.x);
  Window window = call.window;
  const int64_t height = steps_along(window.down, in.height), width = steps_along(window.across, in.width);
  const int64_t groups = call.groups, channels = in.channels / groups, n = call.layer.n;
  const int64_t taps = window.down.taps * window.across.taps;
  Product p = product_of(call.layer, in.batch * height * width, taps * channels, nullptr,
                         allocate({in.batch, height, width, n}, out));
  if (p.m == 0) return;
  p.n /= groups, p.taps = taps, p.x_stride = in.channels;
  if (p.layout == kMirrored) p.w_stride = p.n * taps;

  const bool transforms = p.layout == kWinograd || may_transform(p, window);
  if (transforms) window.down.after += height % 2, window.across.after += width % 2;
  const Padded padded(in, window, call.first);
  p.x = padded.image.data;
  std::vector<int64_t> rows, runs;
  if (p.layout != kWinograd && (taps > 1 || p.m != padded.image.pixels())) {
    rows = padded.corners(height, width), runs = padded.run_starts(channels);
    p.rows = rows.data(), p.run_starts = runs.data(), p.runs = runs.size(), p.pixels = padded.image.pixels();
  }
  // Few groups are shared out one by one.
  const int threads = threads_for(p.m * n * p.depth);
  share(groups, groups >= 4 * threads || groups % threads == 0 ? threads : 1, 0, [&](int64_t group, float*) {
    const Product own = of_group(p, group);
    const bool is_done = transforms && (winograd(padded.image, own, height, width) || p.layout == kWinograd);
    if (!is_done) multiply(own);
  });
}

}  // namespace stoker
