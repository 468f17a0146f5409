// A transposed convolution is a product that gives each pixel's patch, and then this sum of them.
#include "ops/images.h"

namespace stoker {
namespace {

struct Source {
  int64_t place, tap;
};

// For each place of the result, the places and taps of the patches that cover it.
struct Covers {
  std::vector<Source> sources;
  std::vector<int64_t> starts = {0};

  Covers(Axis axis, int64_t size, int64_t patches) {
    // The taps that reach a place repeat with the stride.
    std::vector<std::vector<Source>> phases(axis.stride);
    for (int64_t tap = 0; tap < axis.taps; tap++)
      phases[tap * axis.dilation % axis.stride].push_back({tap * axis.dilation / axis.stride, tap});
    int64_t whole = axis.before / axis.stride, phase = axis.before % axis.stride;
    for (int64_t at = 0; at < size; at++) {
      for (const auto [back, tap] : phases[phase])
        if (whole >= back && whole - back < patches) sources.push_back({whole - back, tap});
      starts.push_back(sources.size());
      if (++phase == axis.stride) phase = 0, whole++;
    }
  }
};

}  // namespace

void overlap(const Overlap& call, Handle* out) {
  const Image in = image_of(call.patches);
  const auto [down, across] = call.window;
  const int64_t height = call.height, width = call.width, taps = down.taps * across.taps;
  const int64_t n = in.channels / taps, each = n / call.groups, rows = in.batch * height;
  float* const result = allocate({in.batch, height, width, n}, out);
  const Covers ys(down, height, in.height), xs(across, width, in.width);
  const Epilogue epilogue = epilogue_of(call.ending);
  constexpr int64_t kAtOnce = 8;
  const int64_t blocks = ceil_div(width, kAtOnce);
  share(rows * blocks, threads_for(in.pixels() * in.channels * 8), 0, [&](int64_t index, float*) {
    const int64_t row = index / blocks, y = row % height, begin = index % blocks * kAtOnce;
    const int64_t count = std::min(kAtOnce, width - begin), first = row * width + begin;
    const float* image = in.data + row / height * in.height * in.width * in.channels;
    for (int64_t i = 0; i < count; i++)
      for (int64_t group = 0; group < call.groups; group++)
        for (int64_t k = 0; k < each; k += kLanes) {
          Vec sum = {};
          for (int64_t a = ys.starts[y]; a < ys.starts[y + 1]; a++)
            for (int64_t b = xs.starts[begin + i]; b < xs.starts[begin + i + 1]; b++) {
              const Source up = ys.sources[a], left = xs.sources[b];
              const float* patch = image + (up.place * in.width + left.place) * in.channels;
              sum += load(patch + (group * taps + up.tap * across.taps + left.tap) * each + k, each - k);
            }
          store(result + (first + i) * n + group * each + k, sum, each - k);
        }
    if (!epilogue.is_empty()) epilogue.finish(result + first * n, n, {result, n, first, count}, 0, n);
  });
}

}  // namespace stoker
