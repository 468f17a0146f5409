// Products of matrices.
#include <vector>

#include "ops/tensors.h"

namespace stoker {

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
  multiply(p);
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
