// Transposing. Inductor fuses it into a neighbouring loop, which it then fails to vectorise.
#include "ops/tensors.h"

namespace stoker {

void turn(const Turn& call, Handle* out) {
  const int64_t *sizes = sizes_of(call.x), batch = sizes[0], rows = sizes[1], columns = sizes[2];
  const float* const x = data_of(call.x);
  float* const result = allocate({batch, columns, rows}, out);
  // The lines that a block reads and writes stay in the first cache.
  constexpr int64_t kHigh = 64, kWide = 128;
  // So few rows, as an image has colours, would fill too little of a vector.
  constexpr int64_t kFewest = 4;
  const int64_t down = ceil_div(rows, kHigh), across = ceil_div(columns, kWide);
  share(batch * down * across, threads_for(batch * rows * columns * 8), 0, [&](int64_t index, float*) {
    const int64_t first = index / (down * across) * rows * columns;
    const int64_t row = index % down * kHigh, column = index / down % across * kWide;
    const float* const from = x + first + row * columns + column;
    float* const to = result + first + column * rows + row;
    const int64_t wide = std::min(kWide, columns - column);
    if (rows > kFewest) return transposed(from, columns, std::min(kHigh, rows - row), wide, to, rows);
    for (int64_t r = 0; r < rows; r++)
#pragma GCC unroll 4
      for (int64_t at = 0; at < wide; at++) to[at * rows + r] = from[r * columns + at];
  });
}

}  // namespace stoker
