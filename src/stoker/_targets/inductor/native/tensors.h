// Tensors as the kernels see them, through torch's C interface.
#pragma once
#include <stdexcept>

#include "abi.h"
#include "kernels.h"
#include "product.h"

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

inline Format format_of(Handle weight) {
  int32_t dtype = aoti_torch_dtype_float32();
  if (weight) aoti_torch_get_dtype(weight, &dtype);
  return dtype == aoti_torch_dtype_float32() ? kFloat32
         : dtype == aoti_torch_dtype_uint8() ? kInt8
                                             : kBfloat16;
}

// A new contiguous float32 tensor.
template <size_t kRank>
float* allocate(const int64_t (&sizes)[kRank], Handle* out) {
  int64_t strides[kRank], stride = 1;
  for (size_t dim = kRank; dim-- > 0; stride *= std::max<int64_t>(sizes[dim], 1))
    strides[dim] = stride;
  if (aoti_torch_empty_strided(kRank, sizes, strides, aoti_torch_dtype_float32(),
                               aoti_torch_device_type_cpu(), -1, out))
    throw std::bad_alloc();
  return data_of(*out);
}

}  // namespace stoker
