#include "ops/images.h"

namespace stoker {

Padded::Padded(Image in, Window window, Activation first)
    : image{in.data, in.batch, in.height + window.down.before + window.down.after,
            in.width + window.across.before + window.across.after, in.channels},
      window_(window),
      copy_(image.pixels() != in.pixels() || first.function ? image.pixels() * in.channels : 0) {
  if (!copy_.get()) return;
  image.data = copy_.get();
  const int64_t c = in.channels, length = image.width * c, rows = image.batch * image.height;
  const int64_t left = window.across.before * c, right = left + in.width * c;
  const int threads = threads_for(rows * length * 4), parts = ceil_div(threads, rows);
  const Epilogue activation{.activation = first};
  share(rows * parts, threads, 0, [&](int64_t index, float*) {
    const int64_t row = index / parts, y = row % image.height - window.down.before;
    const auto [begin, end] = share_of(length, index % parts, parts);
    float* const line = copy_.get() + row * length;
    const bool is_inside = y >= 0 && y < in.height;
    const int64_t from = is_inside ? std::clamp(left, begin, end) : end, to = std::clamp(right, from, end);
    const float* const source = in.data + (row / image.height * in.height + y) * in.width * c + from - left;
    std::fill(line + begin, line + from, 0.f);
    if (first.function) activation.finish(source, 0, {line, 0, 0, 1}, from, to - from);
    else std::copy_n(source, to - from, line + from);
    std::fill(line + to, line + end, 0.f);
  });
}

std::vector<int64_t> Padded::corners(int64_t height, int64_t width) const {
  std::vector<int64_t> all(image.batch * height * width);
  int64_t* next = all.data();
  const int64_t stride = window_.across.stride;
  for (int64_t b = 0; b < image.batch; b++)
    for (int64_t y = 0; y < height; y++)
      for (int64_t x = 0, at = (b * image.height + y * window_.down.stride) * image.width; x < width; x++)
        *next++ = at + x * stride;
  return all;
}

std::vector<int64_t> Padded::run_starts(int64_t channels) const {
  const auto [down, across] = window_;
  const bool joins = across.dilation == 1 && channels == image.channels;
  std::vector<int64_t> all;
  for (int64_t y = 0; y < down.taps; y++)
    for (int64_t x = 0; x < (joins ? 1 : across.taps); x++)
      all.push_back(y * down.dilation * image.width + x * across.dilation);
  return all;
}

}  // namespace stoker
