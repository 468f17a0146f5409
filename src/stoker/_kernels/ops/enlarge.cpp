// Bilinear upsampling.
#include "ops/images.h"

namespace stoker {
namespace {

// The two places that a result lies between, and the second one's weight.
struct Between {
  int64_t first, second;
  float weight;

  Between(int64_t place, int64_t factor, int64_t size) {
    const double exact = std::max((place + 0.5) / factor - 0.5, 0.);
    first = exact, second = std::min(first + 1, size - 1), weight = exact - first;
  }
};

}  // namespace

void enlarge(const Enlarge& call, Handle* out) {
  const Image in = image_of(call.x);
  const int64_t height = in.height * call.down, width = in.width * call.across, c = in.channels;
  float* const result = allocate({in.batch, height, width, c}, out);
  const Epilogue epilogue = epilogue_of(call.ending);
  constexpr int64_t kAtOnce = 8;
  share(in.batch * height, threads_for(in.batch * height * width * c * 8), 0, [&](int64_t row, float*) {
    const Between y(row % height, call.down, in.height);
    const float *image = in.data + row / height * in.height * in.width * c;
    const float *upper = image + y.first * in.width * c, *lower = image + y.second * in.width * c;
    for (int64_t begin = 0; begin < width; begin += kAtOnce) {
      const int64_t count = std::min(kAtOnce, width - begin), first = row * width + begin;
      for (int64_t i = 0; i < count; i++) {
        const Between x(begin + i, call.across, in.width);
        for (int64_t k = 0; k < c; k += kLanes) {
          const auto along = [&](const float* line) {
            return load(line + x.first * c + k, c - k) * (1 - x.weight) + load(line + x.second * c + k, c - k) * x.weight;
          };
          store(result + (first + i) * c + k, along(upper) * (1 - y.weight) + along(lower) * y.weight, c - k);
        }
      }
      if (!epilogue.is_empty()) epilogue.finish(result + first * c, c, {result, c, first, count}, 0, c);
    }
  });
}

}  // namespace stoker
