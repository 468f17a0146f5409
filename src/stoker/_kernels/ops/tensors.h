// Tensors as the kernels see them, through torch's C interface.
#pragma once
#include <stdexcept>

#include "ops/kernels.h"
#include "ops/memory.h"
#include "ops/product.h"

namespace stoker {

template <typename T = float>
T* data_of(Handle tensor) {
  void* data = nullptr;
  if (tensor) aoti_torch_get_data_ptr(tensor, &data);
  return static_cast<T*>(data);
}

inline const int64_t* sizes_of(Handle tensor) {
  int64_t* sizes;
  aoti_torch_get_sizes(tensor, &sizes);
  return sizes;
}

inline const int64_t* strides_of(Handle tensor) {
  int64_t* strides;
  aoti_torch_get_strides(tensor, &strides);
  return strides;
}

inline Epilogue epilogue_of(const Ending& e) {
  return {data_of(e.scale), data_of(e.shift), data_of(e.residual), e.activation, e.adds_last};
}

// The layer's product with m contiguous rows.
inline Product product_of(const Layer& layer, int64_t m, int64_t depth, const float* x, float* out) {
  const int64_t n = layer.n, stride = layer.layout == kByInput || layer.layout == kMirrored ? n : depth;
  return {m, n, depth, x, depth, data_of(layer.weight), stride, Layout(layer.layout), out, n,
          epilogue_of(layer.ending), layer.format, layer.has_no_sign};
}

// A new contiguous float32 tensor.
template <size_t kRank>
float* allocate(const int64_t (&sizes)[kRank], Handle* out) {
  int64_t strides[kRank], stride = 1;
  for (size_t dim = kRank; dim-- > 0; stride *= std::max<int64_t>(sizes[dim], 1))
    strides[dim] = stride;
  if (empty_strided(kRank, sizes, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), -1, out))
    throw std::bad_alloc();
  return data_of(*out);
}

}  // namespace stoker
