// New tensors, for the kernels and for generated code.
#pragma once
#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

namespace stoker {

// malloc gives large blocks back to the system between calls. In small pages, the faults of their
// next use then take longer than most kernels that fill them. numpy asks for huge ones likewise.
inline AOTITorchError empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                                    int32_t device, int32_t index, AtenTensorHandle* out) {
  constexpr int64_t kLarge = 4 << 20, kPage = 2 << 20;
  if (const AOTITorchError error = aoti_torch_empty_strided(rank, sizes, strides, dtype, device, index, out)) return error;
  int64_t bytes = 0;
  aoti_torch_get_storage_size(*out, &bytes);
  if (void* data; bytes >= kLarge && device == aoti_torch_device_type_cpu() && !aoti_torch_get_data_ptr(*out, &data)) {
    const uintptr_t first = (uintptr_t(data) + kPage - 1) / kPage * kPage;
    madvise((void*)first, (uintptr_t(data) + bytes - first) / kPage * kPage, MADV_HUGEPAGE);
  }
  return AOTI_TORCH_SUCCESS;
}

}  // namespace stoker
