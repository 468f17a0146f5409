// Images, and the windows that filters see of them.
#pragma once
#include <vector>

#include "ops/tensors.h"

namespace stoker {

struct Image {
  const float* data;
  int64_t batch, height, width, channels;

  int64_t pixels() const { return batch * height * width; }
};

inline Image image_of(Handle x) {
  const int64_t* sizes = sizes_of(x);
  return {data_of(x), sizes[0], sizes[1], sizes[2], sizes[3]};
}

inline int64_t span_of(Axis axis) { return axis.dilation * (axis.taps - 1) + 1; }

// How many places a filter takes along a dimension of this size.
inline int64_t steps_along(Axis axis, int64_t size) {
  const int64_t spare = size + axis.before + axis.after - span_of(axis);
  if (spare < 0) throw std::runtime_error("the filter is larger than its input");
  return spare / axis.stride + 1;
}

// An image with the window's zeros around it, so that no filter needs to know of edges. It is a
// copy only if there are any, or if there is an activation to apply first.
class Padded {
 public:
  Padded(Image in, Window window, Activation first = {});

  // The pixel at the corner of each of the window's places, for a result of this size.
  std::vector<int64_t> corners(int64_t height, int64_t width) const;

  // From a corner, where each run of a filter's terms starts. Neighbouring taps are one run if
  // they read `channels` that lie side by side.
  std::vector<int64_t> run_starts(int64_t channels) const;

  Image image;

 private:
  const Window window_;
  const Scratch copy_;
};

// winograd.cpp, for a 3x3 filter with stride 1. `in` is padded to whole patches, the product's x
// is its first channel to read, and there are whole vectors of those. Gives whether every sum was
// finite, since an infinity otherwise ends as a NaN.
bool winograd(Image in, const Product& product, int64_t height, int64_t width);

}  // namespace stoker
