// One matrix product with a fused epilogue. Most other kernels are built on it.
#pragma once
#include "formats/table.h"
#include "ops/epilogue.h"
#include "ops/threads.h"

namespace stoker {

// How the weight lies in memory. table.py has the same numbers.
enum Layout : int64_t {
  kByOutput,  // [n][depth], as nn.Linear and nn.Conv2d keep it
  kByInput,   // [depth][n]
  kPacked,    // [n / kPanel][depth][kPanel], padded with zeros
  kWinograd,  // 16 packed matrices, one for each point of a transformed 4x4 patch
  kMirrored,  // [channels][n][taps] in float32, with the last tap first: a transposed convolution's
};

inline constexpr int64_t kOneRun[] = {0};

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
  Format format = kFloat32;
  // Whether nothing in x is negative.
  bool has_no_sign = false;
  // For a convolution, row i is `runs` equal pieces, each at x's row rows[i] + run_starts[piece].
  const int64_t *rows = nullptr, *run_starts = kOneRun;
  int64_t runs = 1;
  // How many rows x then has.
  int64_t pixels = 0;
  // A filter's taps. It keeps them innermost, and x keeps its channels innermost.
  int64_t taps = 1;
  // Which row of the result each row is, and which row of a kByInput weight each term.
  const int64_t *places = nullptr, *w_rows = nullptr;
  // Whether the sums start from what the result holds. Only the float32 tiles can do so.
  bool accumulates = false;

  // Whether the float32 kernel can read the weight as it is.
  bool is_ready() const { return layout == kPacked && format == kFloat32; }
  bool is_rounded() const { return format != kFloat32 && kFormats[format].is_quicker(*this); }
  int64_t groups() const { return taps * ceil_div(depth / taps, kGroup); }
  // In floats, for a packed weight.
  int64_t panel_size() const {
    return format == kFloat32 ? depth * kPanel : groups() * kFormats[format].block;
  }
  // The scratch space that multiply_here needs.
  int64_t scratch_size() const {
    return is_ready() ? 0 : groups() * kGroup * (format == kFloat32 ? kPanel : m + 2 * kPanel);
  }
  int64_t panels() const { return ceil_div(n, kPanel); }
  int64_t packed_size() const { return panels() * depth * kPanel; }

  // Writes `count` rows of at most `wide` columns. The rows of `sums` are a panel long.
  void finish(const float* sums, int64_t row, int64_t count, int64_t column, int64_t wide = kPanel) const {
    epilogue.finish(sums, kPanel, {out, out_stride, row, count, places}, column, std::min(wide, n - column));
  }
};

// Writes one panel of any weight as packed float32.
void pack_panel(const Product& product, int64_t panel, float* to);

// Writes the columns of a matrix as rows.
void transposed(const float* from, int64_t stride, int64_t rows, int64_t columns, float* to, int64_t apart);

// Rewrites the whole weight so, into packed_size() floats, and points the product at them.
void pack(Product& product, float* to, int threads);

// Up to this many rows, reading the weight as it lies is cheaper than packing it.
constexpr int64_t kFewRows = 3;

// On this thread. A weight of fewer bits is packed, or has few rows to meet.
void multiply_here(const Product& product, float* scratch = nullptr);

void multiply(Product product);

}  // namespace stoker
