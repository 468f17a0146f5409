// CUDA's runtime and driver for a GPU that is not there, so that a CUDA build of torch starts.
// Its memory is the host's. torch's own kernels do nothing, and Triton's go to `on_launch`.
// standin.py adds every function that is not defined here, as one that succeeds.
#include <cuda_runtime_api.h>
#include <library_types.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WITHIN(body) { if (getpid() != owner) abort(); body; return 0; }

static pid_t owner;
static int capability, processors, shared;
static __thread void* context;
long eager_launches;
int (*on_launch)(const void* image, const char* name, unsigned* sizes, void* stream, void** args);

// As CUDA does, it serves only the process that started it.
__attribute__((constructor)) static void start(void) {
  owner = getpid();
  sscanf(getenv("STANDIN_GPU"), "sm_%d processors=%d registers=%*d threads=%*d shared=%d",
         &capability, &processors, &shared);
}

static void describe(struct cudaDeviceProp* out) {
  *out = (struct cudaDeviceProp){
      .name = "stand-in", .major = capability / 10, .minor = capability % 10, .warpSize = 32,
      .multiProcessorCount = processors, .regsPerMultiprocessor = 65536, .regsPerBlock = 65536,
      .maxThreadsPerMultiProcessor = 2048, .maxThreadsPerBlock = 1024, .totalGlobalMem = 1ul << 36,
      .sharedMemPerBlockOptin = shared, .sharedMemPerMultiprocessor = shared + 1024,
      .sharedMemPerBlock = 49152, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535}};
}

#ifdef RUNTIME
cudaError_t cudaGetDeviceCount(int* out) WITHIN(*out = 1)
cudaError_t cudaGetDevice(int* out) WITHIN(*out = 0)
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* out, int index) WITHIN(describe(out))
cudaError_t cudaDriverGetVersion(int* out) WITHIN(*out = CUDART_VERSION)
cudaError_t cudaRuntimeGetVersion(int* out) WITHIN(*out = CUDART_VERSION)
cudaError_t cudaDeviceGetStreamPriorityRange(int* low, int* high) WITHIN(*low = 0; *high = -3)
cudaError_t cudaMalloc(void** out, size_t size) WITHIN(*out = aligned_alloc(512, size))
cudaError_t cudaHostAlloc(void** out, size_t size, unsigned flags) WITHIN(*out = malloc(size))
cudaError_t cudaFree(void* memory) WITHIN(free(memory))
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) WITHIN(memmove(to, from, size))
cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t stream)
    WITHIN(memset(to, byte, size))
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned flags, int priority)
    WITHIN(*out = malloc(1))
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* out)
    WITHIN(*out = cudaStreamCaptureStatusNone)
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus* out,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) WITHIN(*out = cudaStreamCaptureStatusNone)
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** args, size_t bytes,
                             cudaStream_t stream) WITHIN(eager_launches++)
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* out, const void* kernel)
    WITHIN(out->binaryVersion = capability)
int __cudaLaunchKernel(void) WITHIN(eager_launches++)
const char* cudaGetErrorString(cudaError_t error) { return "the stand-in failed"; }

// Matrices lie column by column. A letter of 1 says that one is transposed.
int cublasSgemm_v2(void* handle, int flip_a, int flip_b, int m, int n, int k, const float* alpha,
                   const float* a, int lda, const float* b, int ldb, const float* beta, float* c,
                   int ldc) {
  for (int i = 0; i < m; i++)
    for (int j = 0; j < n; j++) {
      double sum = 0;
      for (int l = 0; l < k; l++)
        sum += a[flip_a ? l + i * lda : i + l * lda] * (double)b[flip_b ? j + l * ldb : l + j * ldb];
      c[i + j * ldc] = *alpha * sum + (*beta ? *beta * c[i + j * ldc] : 0);
    }
  return 0;
}
int cublasGemmEx(void* handle, int flip_a, int flip_b, int m, int n, int k, const float* alpha,
                 const float* a, int type, int lda, const float* b, int type_b, int ldb,
                 const float* beta, float* c, int type_c, int ldc) {
  if (type != CUDA_R_32F) WITHIN(eager_launches++)
  return cublasSgemm_v2(handle, flip_a, flip_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}
int cublasSgemmEx(void* handle, int flip_a, int flip_b, int m, int n, int k, const float* alpha,
                  const float* a, int type, int lda, const float* b, int type_b, int ldb,
                  const float* beta, float* c, int type_c, int ldc)
    __attribute__((alias("cublasGemmEx")));
int cublasCreate_v2(void** out) WITHIN(*out = malloc(1))
int cublasLtCreate(void** out) WITHIN(*out = malloc(1))
#else
struct Kernel {
  const void* image;
  char* name;
};

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) WITHIN(*active = 1)
int cuDevicePrimaryCtxRetain(void** out, int device) WITHIN(*out = &owner)
int cuCtxGetCurrent(void** out) WITHIN(*out = context)
int cuCtxSetCurrent(void* given) WITHIN(context = given)
int cuGetErrorString(int error, const char** out) WITHIN(*out = "the stand-in failed")
int cuModuleLoadData(const void** out, const void* image) WITHIN(*out = image)
int cuModuleGetFunction(struct Kernel** out, const void* image, const char* name)
    WITHIN(**(*out = malloc(sizeof **out), out) = ((struct Kernel){image, strdup(name)}))

int cuLaunchKernel(struct Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned bytes, void* stream, void** args) {
  unsigned sizes[] = {x, y, z, threads * block_y * block_z, bytes};
  if (!context) return 201;
  return on_launch ? on_launch(kernel->image, kernel->name, sizes, stream, args) : 0;
}
#endif
