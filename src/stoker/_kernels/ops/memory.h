// New tensors, for the kernels and for generated code.
#pragma once
#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

// spares.cpp, which a process without caches may lack.
extern "C" [[gnu::weak, gnu::visibility("default")]] void stoker_use_spare(AtenTensorHandle);

namespace stoker {

constexpr int64_t kLargeBytes = 4 << 20;

// malloc gives large blocks back to the system between calls. In small pages, the faults of their
// next use then take longer than most kernels that fill them. numpy asks for huge ones likewise.
inline AOTITorchError empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                                    int32_t device, int32_t index, AtenTensorHandle* out) {
  constexpr int64_t kPage = 2 << 20;
  if (const AOTITorchError error = aoti_torch_empty_strided(rank, sizes, strides, dtype, device, index, out)) return error;
  int64_t bytes = 0;
  aoti_torch_get_storage_size(*out, &bytes);
  if (bytes < kLargeBytes || device != aoti_torch_device_type_cpu()) return AOTI_TORCH_SUCCESS;
  if (stoker_use_spare) stoker_use_spare(*out);
  if (void* data; !aoti_torch_get_data_ptr(*out, &data)) {
    const uintptr_t first = (uintptr_t(data) + kPage - 1) / kPage * kPage;
    madvise((void*)first, (uintptr_t(data) + bytes - first) / kPage * kPage, MADV_HUGEPAGE);
  }
  return AOTI_TORCH_SUCCESS;
}

}  // namespace stoker
