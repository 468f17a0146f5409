// Products of matrices.
#include <vector>

#include "ops/tensors.h"

namespace stoker {
namespace {

Product of_rows(Product p, int64_t begin, int64_t end) {
  p.m = end - begin, p.x += begin * p.x_stride, p.out += begin * p.out_stride;
  return p;
}

// Beams start as copies of one sequence.
void multiply_distinct(const Product& p, int64_t length) {
  int64_t done = 0;
  for (int64_t row = length; row < p.m; row += length)
    if (!std::memcmp(p.x + (row - length) * p.depth, p.x + row * p.depth, length * p.depth * sizeof(float))) {
      multiply(of_rows(p, done, row));
      std::memcpy(p.out + row * p.n, p.out + (row - length) * p.n, length * p.n * sizeof(float));
      done = row + length;
    }
  multiply(of_rows(p, done, p.m));
}

}  // namespace

void linear(const Linear& call, Handle* out) {
  const int64_t m = sizes_of(call.x)[0], depth = sizes_of(call.x)[1], n = call.layer.n;
  Product p = product_of(call.layer, m, depth, data_of(call.x), allocate({m, n}, out));
  std::vector<int64_t> rows;
  if (const uint8_t* live = data_of<uint8_t>(call.live)) {
    for (int64_t row = 0; row < m; row++)
      if (live[row]) rows.push_back(row);
    if (int64_t(rows.size()) < m) {
      share(m, threads_for((m - rows.size()) * n * 4), 0, [&](int64_t row, float*) {
        if (!live[row]) std::fill_n(p.out + row * n, n, 0.f);
      });
      p.m = rows.size(), p.pixels = m, p.rows = p.places = rows.data();
    }
  }
  call.length && !p.rows && !p.epilogue.residual ? multiply_distinct(p, call.length) : multiply(p);
}

void experts(const Experts& call, Handle* out) {
  const int64_t m = sizes_of(call.x)[0], depth = sizes_of(call.x)[1], n = call.layer.n;
  Product p = product_of(call.layer, m, depth, data_of(call.x), allocate({m, n}, out));
  const int64_t bytes = p.layout == kPacked ? 4 * p.panels() * p.panel_size() : n * depth * kFormats[p.format].term;
  const int32_t* ends = data_of<int32_t>(call.ends);
  int64_t done = 0;
  for (int64_t left = sizes_of(call.ends)[0]; left--; done = *ends++, p.w = (const float*)((const char*)p.w + bytes)) {
    if (*ends < done || *ends > m) throw std::runtime_error("the offsets of a grouped product are out of order");
    multiply(of_rows(p, done, *ends));
  }
  std::fill(p.out + done * n, p.out + m * n, 0.f);
}

void batched(const Batched& call, Handle* out) {
  const int64_t *sizes = sizes_of(call.x), *xs = strides_of(call.x), *ws = strides_of(call.weight);
  const int64_t batch = sizes[0], m = sizes[1], depth = sizes[2];
  const int64_t n = sizes_of(call.weight)[call.layout == kByInput ? 2 : 1];
  const Product first{m, n, depth, data_of(call.x), xs[1], data_of(call.weight), ws[1],
                      Layout(call.layout), allocate({batch, m, n}, out), n};
  const int threads = threads_for(batch * m * n * depth);
  // Few products are shared out one by one.
  const bool together = batch >= 4 * threads || batch % threads == 0;
  share(batch, together ? threads : 1, first.scratch_size(), [&](int64_t b, float* scratch) {
    Product p = first;
    p.x += b * xs[0], p.w += b * ws[0], p.out += b * m * n;
    together && m <= 256 ? multiply_here(p, scratch) : multiply(p);
  });
}

}  // namespace stoker
