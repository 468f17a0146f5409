// One matrix product with a fused epilogue. Every other kernel is built on it.
#pragma once
#include <omp.h>

#include <algorithm>
#include <memory>
#include <new>

#include "vector.h"

namespace stoker {

// How the weight lies in memory. kernels.py has the same numbers.
enum Layout : int64_t {
  kByOutput,  // [n][depth], as nn.Linear and nn.Conv2d keep it
  kByInput,   // [depth][n]
  kPacked,    // [n / kPanel][depth][kPanel], padded with zeros
  kWinograd,  // 16 packed matrices, one for each point of a transformed 4x4 patch
};

// What a weight holds. Packed in fewer bits, each tap's terms are padded to whole groups, and a
// panel's group is a block of vectors. passes/rounding.py makes them.
enum Format : int64_t {
  kFloat32,
  kBfloat16,  // [kGroup / 2][kPanel][2]
  kInt8,      // the steps as bfloat16 [kLanes][2], then [kGroup / 4][kPanel][4], each plus 128
};
constexpr int64_t kGroup = 32;

// The floats that one panel's group has room for.
constexpr int64_t block_size(Format format) {
  return format == kInt8 ? kLanes + kGroup / 4 * kPanel : kGroup / 2 * kPanel;
}

// out = relu(sum * scale + shift + residual), with each part optional.
struct Epilogue {
  const float *scale = nullptr, *shift = nullptr, *residual = nullptr;
  bool relu = false;

  bool is_empty() const { return !scale && !shift && !residual && !relu; }

  // Writes `count` columns of R rows, the first of which is at out[start].
  template <int R>
  [[gnu::always_inline]] void finish(Vec (&sums)[R], float* out, int64_t start, int64_t stride,
                                     int64_t column, int64_t count) const {
    const auto each = [&](const auto& step) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int r = 0; r < R; r++) step(sums[r], start + r * stride + column);
    };
    if (scale) each([by = load(scale + column, count)](Vec& sum, int64_t) { sum *= by; });
    if (shift) each([by = load(shift + column, count)](Vec& sum, int64_t) { sum += by; });
    if (residual) each([&](Vec& sum, int64_t at) { sum += load(residual + at, count); });
    // This form keeps NaN, as eager does.
    if (relu) each([](Vec& sum, int64_t) { sum = sum < 0 ? Vec{} : sum; });
    each([&](Vec& sum, int64_t at) { store(out + at, sum, count); });
  }

  void finish(Vec sum, float* out, int64_t start, int64_t column, int64_t count) const {
    Vec one[1] = {sum};
    finish(one, out, start, 0, column, count);
  }
};

struct Product {
  int64_t m, n, depth;
  const float* x;
  int64_t x_stride;
  const float* w;
  int64_t w_stride;
  Layout layout;
  float* out;
  int64_t out_stride;
  Epilogue epilogue = {};
  // For a convolution, row i of x is `runs` equal pieces, each at rows[i] + run_starts[piece].
  const int64_t *rows = nullptr, *run_starts = nullptr;
  int64_t runs = 1;
  // A filter's taps. It keeps them innermost, and x keeps its channels innermost.
  int64_t taps = 1;
  // How many pixels a convolution's x has.
  int64_t pixels = 0;
  Format format = kFloat32;
  // Whether nothing in x is negative.
  bool has_no_sign = false;

  // Whether the float32 kernel can read the weight as it is.
  bool is_ready() const { return layout == kPacked && format == kFloat32; }
  int64_t groups() const { return taps * ceil_div(depth / taps, kGroup); }
  // In floats, for a packed weight.
  int64_t panel_size() const {
    return format == kFloat32 ? depth * kPanel : groups() * block_size(format);
  }
  // The scratch space that multiply_here needs for a packed weight.
  int64_t scratch_size() const {
    return format == kFloat32 ? 0 : groups() * kGroup * (m + kPanel);
  }
  int64_t panels() const { return ceil_div(n, kPanel); }
  int64_t packed_size() const { return panels() * depth * kPanel; }
};

// Uninitialised floats, aligned to a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t count) : memory_(new char[count * sizeof(float) + 64]) {}
  float* get() const {
    return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory_.get()) + 63) / 64 * 64);
  }

 private:
  std::unique_ptr<char[]> memory_;
};

// How many threads this many multiplications are worth.
inline int threads_for(int64_t work) {
  return std::clamp<int64_t>(work >> 16, 1, omp_get_max_threads());
}

// Calls task(index, scratch) for each index, with `floats` of scratch space for each thread.
template <typename Task>
void share(int64_t count, int threads, int64_t floats, const Task& task) {
  threads = std::clamp<int64_t>(count, 1, threads);
  floats = ceil_div(floats, 16) * 16;
  // Made out here, since an exception may not leave an OpenMP region.
  const Scratch scratch(threads * floats);
  if (threads == 1) {
    for (int64_t index = 0; index < count; index++) task(index, scratch.get());
    return;
  }
  // The team keeps its size, because resizing it starts and ends threads.
#pragma omp parallel
  {
    const int64_t me = omp_get_thread_num(), team = std::min(threads, omp_get_num_threads());
    if (me < team)
      for (int64_t index = count * me / team; index < count * (me + 1) / team; index++)
        task(index, scratch.get() + me * floats);
  }
}

// Writes one panel of any weight as packed float32.
void pack_panel(const Product& product, int64_t panel, float* to);

// Rewrites the whole weight so, into packed_size() floats, and points the product at them.
void pack(Product& product, float* to, int threads);

// Up to this many rows, reading the weight as it lies is cheaper than packing it.
constexpr int64_t kFewRows = 3;

// On this thread, for a packed weight or few rows.
void multiply_here(const Product& product, float* scratch = nullptr);

void multiply(Product product);

// rounded.cpp, which is linked only to graphs that have weights in fewer bits. Where this host has
// no kernel for them that is faster, they are widened for the float32 kernel.
[[gnu::weak]] bool has_rounded_kernel(const Product& product);
[[gnu::weak]] void multiply_rounded(const Product& product, float* scratch_for_this_thread);

inline bool is_rounded(const Product& p) { return p.format != kFloat32 && has_rounded_kernel(p); }

}  // namespace stoker
