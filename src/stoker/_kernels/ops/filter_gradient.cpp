// The gradient of a convolution's filter: a product whose terms are the pixels.
#include "ops/images.h"

namespace stoker {

void filter_gradient(const FilterGradient& call, Handle* out) {
  const Padded padded(image_of(call.x), call.window);
  const int64_t *sizes = sizes_of(call.gradient), n = sizes[1], area = sizes[2] * sizes[3], each = n / call.groups;
  const int64_t pitch = padded.image.channels, channels = pitch / call.groups;
  const int64_t depth = call.window.down.taps * call.window.across.taps * channels;
  const std::vector<int64_t> corners = padded.corners(sizes[2], sizes[3]), runs = padded.run_starts(channels);
  const int64_t pixels = corners.size(), length = depth / runs.size(), panels = ceil_div(length, kPanel);
  const float* const gradient = data_of(call.gradient);
  float* const result = allocate({n, depth}, out);
  if (pixels == 0) return (void)std::fill_n(result, n * depth, 0.f);

  // A slice of the gradient stays in the cache, and meets each of a thread's panels.
  const int64_t slice = std::clamp<int64_t>((32 << 10) / each, 128, 512);
  const int64_t tasks = call.groups * runs.size() * panels;
  const int threads = std::min<int64_t>(threads_for(n * depth * pixels), tasks);
  share(threads, threads, slice * kPanel + each * (slice + 16), [&](int64_t part, float* scratch) {
    const Range own = share_of(tasks, part, threads);
    float* const rows = scratch + slice * kPanel;
    for (int64_t first = 0; first < pixels; first += slice)
      for (int64_t task = own.begin, copied = -1; task < own.end; task++) {
        const int64_t column = task % panels * kPanel, run = task / panels % runs.size();
        const int64_t group = task / panels / runs.size(), count = std::min(slice, pixels - first);
        // The extra line keeps the rows out of each other's cache sets.
        for (int64_t at = first, part; copied != group && at < first + count; at += part) {
          const float* from = gradient + (at / area * n + group * each) * area + at % area;
          part = std::min(area - at % area, first + count - at);
          for (int64_t row = 0; row < each; row++)
            std::copy_n(from + row * area, part, rows + row * (slice + 16) + at - first);
        }
        copied = group;
        Product p{each, std::min<int64_t>(kPanel, length - column), count, rows, slice + 16,
                  padded.image.data + runs[run] * pitch + group * channels + column, pitch, kByInput,
                  result + group * each * depth + run * length + column, depth};
        p.w_rows = corners.data() + first, p.accumulates = first > 0;
        multiply_here(p, scratch);
      }
  });
}

}  // namespace stoker
