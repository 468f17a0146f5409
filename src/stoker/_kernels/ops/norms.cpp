// Layer norm and group norm. Each subtracts a mean before it squares, so nothing cancels.
#include "ops/tensors.h"

namespace stoker {

void layer_norm(const LayerNorm& call, Handle* out) {
  const int64_t m = sizes_of(call.x)[0], n = sizes_of(call.x)[1], whole = n / kLanes * kLanes;
  const float *const x = data_of(call.x), *const weight = data_of(call.weight), *const bias = data_of(call.bias);
  float* const result = allocate({m, n}, out);
  const float epsilon = call.epsilon;
  // Each lane is a row, so that their sums are folded and their roots taken together.
  share(ceil_div(m, kLanes), threads_for(m * n * 8), 0, [=](int64_t block, float*) {
    const int64_t first = block * kLanes * n, count = std::min<int64_t>(kLanes, m - block * kLanes);
    const auto each = [&](int r, const auto& task) __attribute__((always_inline)) {
      const float* row = x + first + r * n;
      for (int64_t k = 0; k < whole; k += kLanes) task(load(row + k), k, kLanes);
      if (whole < n) task(load(row + whole, n - whole), whole, n - whole);
    };
    Bits sums[kLanes] = {}, squares[kLanes] = {};
    for (int r = 0; r < count; r++) {
      Vec sum = {};
      each(r, [&](Vec value, int64_t, int64_t) { sum += value; });
      sums[r] = (Bits)sum;
    }
    const Vec means = totals_of(sums) / float(n);
    for (int r = 0; r < count; r++) {
      Vec sum = {}, square = {};
      each(r, [&, mean = means[r]](Vec value, int64_t, int64_t lanes) {
        const Vec off = up_to(lanes, value - mean, 0);
        sum += off, square = fma(off, off, square);
      });
      sums[r] = (Bits)sum, squares[r] = (Bits)square;
    }
    // What the mean was rounded by. Without it, a row of equal values would not become zeros.
    const Vec errors = totals_of(sums) / float(n);
    const Vec factors = 1 / square_root(at_least(totals_of(squares) / float(n) - errors * errors, Vec{}) + epsilon);
    for (int r = 0; r < count; r++)
      each(r, [&, mean = means[r], error = errors[r], factor = factors[r]](Vec value, int64_t k, int64_t lanes) {
        value = (value - mean - error) * factor * load(weight + k, lanes);
        store(result + first + r * n + k, bias ? value + load(bias + k, lanes) : value, lanes);
      });
  });
}

void group_norm(const GroupNorm& call, Handle* out) {
  const int64_t *sizes = sizes_of(call.x), batch = sizes[0], pixels = sizes[1], c = sizes[2];
  const float* const x = data_of(call.x);
  float* const result = allocate({batch, pixels, c}, out);
  const int threads = threads_for(batch * pixels * c * 8);
  // The mean and the sum of squares of each channel, in each block of pixels.
  constexpr int64_t kBlock = 64, kAtOnce = 8;
  const int64_t blocks = ceil_div(pixels, kBlock), each = c / call.groups;
  const auto count_of = [&](int64_t block) { return std::min(kBlock, pixels - block * kBlock); };
  const auto first_of = [&](int64_t index) { return index / blocks * pixels + index % blocks * kBlock; };
  const Scratch moments(batch * blocks * 2 * c), factors(batch * 2 * c);
  share(batch * blocks, threads, 0, [&](int64_t index, float*) {
    const int64_t count = count_of(index % blocks);
    const float* first = x + first_of(index) * c;
    float *const means = moments.get() + index * 2 * c, *const squares = means + c;
    const auto add_up = [&](float* to, const auto& term) __attribute__((always_inline)) {
      std::fill_n(to, c, 0.f);
      for (int64_t row = 0; row < count; row += kAtOnce)
        for (int64_t k = 0; k < c; k += kLanes) {
          const Vec mean = load(means + k, c - k);
          Vec sum = {};
          for (int64_t r = row; r < std::min(count, row + kAtOnce); r++) sum += term(load(first + r * c + k, c - k), mean);
          store(to + k, load(to + k, c - k) + sum, c - k);
        }
    };
    add_up(means, [](Vec value, Vec) { return value; });
    for (int64_t k = 0; k < c; k += kLanes) store(means + k, load(means + k, c - k) / float(count), c - k);
    add_up(squares, [](Vec value, Vec mean) { return (value - mean) * (value - mean); });
  });

  const Epilogue ending = epilogue_of(call.ending);
  share(batch * call.groups, threads_for(batch * blocks * c * 64), 0, [&](int64_t index, float*) {
    const int64_t b = index / call.groups, first = index % call.groups * each;
    const auto average = [&](const auto& term) {
      double sum = 0;
      for (int64_t block = 0; block < blocks; block++)
        for (int64_t k = first; k < first + each; k++) {
          const float* own = moments.get() + (b * blocks + block) * 2 * c + k;
          sum += term(double(own[0]), double(own[c]), count_of(block));
        }
      return sum / (pixels * each);
    };
    const double mean = average([](double own, double, int64_t count) { return own * count; });
    const double variance =
        average([&](double own, double squares, int64_t count) { return squares + (own - mean) * (own - mean) * count; });
    for (int64_t k = first; k < first + each; k++) {
      const float scale = (ending.scale ? ending.scale[k] : 1) / std::sqrt(variance + call.epsilon);
      factors.get()[b * 2 * c + k] = scale;
      factors.get()[b * 2 * c + c + k] = (ending.shift ? ending.shift[k] : 0) - scale * mean;
    }
  });

  share(batch * blocks, threads, 0, [&](int64_t index, float*) {
    Epilogue own = ending;
    own.scale = factors.get() + index / blocks * 2 * c, own.shift = own.scale + c;
    for (int64_t row = first_of(index), end = row + count_of(index % blocks); row < end; row += kAtOnce)
      own.finish(x + row * c, c, {result, c, row, std::min(kAtOnce, end - row)}, 0, c);
  });
}

}  // namespace stoker
