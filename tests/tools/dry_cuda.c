/* A stand-in for NVIDIA's libraries, on which the real CUDA backends run their host code with no GPU. They place nodes,
   choose kernels and capture graphs as they would on one, but no kernel runs, so the answers are wrong.
   scripts/devtools/trials/dry_cuda.py builds it, and adds a function that does nothing for each that is missing here.

   DRY_CUDA_CAPABILITY   the compute capability, as in 75. The default is 90.
   DRY_CUDA_LOG          a file that gets the name of each kernel launched, once for each process.
   DRY_CUDA_BREAK_GRAPHS if set, launching a CUDA graph fails with an illegal instruction. */
#include <driver_types.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MEMORY ((size_t)16 << 30)
#define SHARED_MEMORY (capability() >= 80 ? 227 << 10 : 64 << 10)
#define HANDLE(name) int name(void **handle) { *handle = calloc(1, 8); return 0; }
#define GIVES(name, value) int name(int *result) { *result = value; return 0; }

static int capability(void) {
  const char *text = getenv("DRY_CUDA_CAPABILITY");
  return text ? atoi(text) : 90;
}

static int is_hidden(void) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible;
}

static void log_line(const char *line) {
  const char *path = getenv("DRY_CUDA_LOG");
  FILE *log = path ? fopen(path, "a") : NULL;
  if (log) fprintf(log, "%s\n", line), fclose(log);
}

/* The device. The driver's attributes have the same numbers as the runtime's. */

int cudaDeviceGetAttribute(int *value, int attribute, int gpu) {
  switch (attribute) {
  case cudaDevAttrComputeCapabilityMajor: *value = capability() / 10; break;
  case cudaDevAttrComputeCapabilityMinor: *value = capability() % 10; break;
  case cudaDevAttrMultiProcessorCount: *value = 40; break;
  case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = SHARED_MEMORY; break;
  case cudaDevAttrMaxGridDimX: *value = INT32_MAX; break;
  default: *value = 0;
  }
  return 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int gpu) {
  *properties = (struct cudaDeviceProp){
      .name = "Dry run", .major = capability() / 10, .minor = capability() % 10, .totalGlobalMem = MEMORY,
      .multiProcessorCount = 40, .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535}, .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = SHARED_MEMORY, .sharedMemPerMultiprocessor = SHARED_MEMORY};
  return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int gpu) { return cudaDeviceGetAttribute(value, attribute, gpu); }
int cuDeviceGetName(char *name, int length, int gpu) { return !strcpy(name, "Dry run"); }
int cudaDeviceGetPCIBusId(char *id, int length, int gpu) { return !strcpy(id, "0000:01:00.0"); }
int cuInit(unsigned flags) { return is_hidden() ? cudaErrorNoDevice : 0; }
int cudaGetDeviceCount(int *count) { return (*count = !is_hidden()) ? 0 : cudaErrorNoDevice; }
GIVES(cuDeviceGetCount, !is_hidden())
GIVES(cuDeviceGet, 0)
GIVES(cudaGetDevice, 0)
GIVES(cuDriverGetVersion, 13000)
GIVES(cudaDriverGetVersion, 13000)
GIVES(cudaRuntimeGetVersion, 13000)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
HANDLE(cudaStreamCreate)
HANDLE(cudaStreamCreateWithFlags)
HANDLE(cudaEventCreate)
HANDLE(cudaEventCreateWithFlags)
HANDLE(cudaGraphInstantiate)
HANDLE(cublasCreate_v2)
HANDLE(cublasLtCreate)

const char *cudaGetErrorString(int error) {
  return error == cudaErrorIllegalInstruction ? "an illegal instruction was encountered" : "no CUDA-capable device is detected";
}

const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

/* Memory is the host's, and starts as zeros. A page in front of each block holds its size. */

int cudaMalloc(char **memory, size_t size) {
  size_t *block = mmap(NULL, size + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (block == MAP_FAILED) return cudaErrorMemoryAllocation;
  *block = size + 4096;
  *memory = (char *)block + 4096;
  return 0;
}

int cudaFree(char *memory) { return memory ? munmap(memory - 4096, *(size_t *)(memory - 4096)) : 0; }
int cudaMallocHost(char **memory, size_t size) { return cudaMalloc(memory, size); }
int cudaHostAlloc(char **memory, size_t size) { return cudaMalloc(memory, size); }
int cudaFreeHost(char *memory) { return cudaFree(memory); }
int cudaMemGetInfo(size_t *available, size_t *total) { return !(*available = *total = MEMORY); }
int cudaMemset(void *to, int value, size_t size) { return memset(to, value, size), 0; }
int cudaMemsetAsync(void *to, int value, size_t size) { return cudaMemset(to, value, size); }
int cudaMemcpy(void *to, const void *from, size_t size) { return memmove(to, from, size), 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t size) { return cudaMemcpy(to, from, size); }

/* Kernels are only named. */

static struct kernel { const void *function; const char *name; int was_launched; } kernels[1 << 17];

static struct kernel *kernel_of(const void *function) {
  size_t slots = sizeof kernels / sizeof *kernels, slot = (uintptr_t)function / 16 % slots;
  while (kernels[slot].function && kernels[slot].function != function) slot = (slot + 1) % slots;
  return &kernels[slot];
}

void __cudaRegisterFunction(void **module, const void *function, char *symbol, const char *name) {
  *kernel_of(function) = (struct kernel){function, name};
}

int cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments) {
  struct kernel *kernel = kernel_of(function);
  if (!kernel->name) return 0;
  if (!kernel->was_launched) log_line(kernel->name), kernel->was_launched = 1;
  /* The self-test for ONNX Runtime negates its matmul's input and output. */
  if (strstr(kernel->name, "_UnaryElementWiseIffNS0_6OP_Neg"))
    for (int index = 0; index < *(int *)arguments[3]; index++)
      (*(float **)arguments[1])[index] = -(*(float **)arguments[0])[index];
  return 0;
}

int __cudaLaunchKernel(const void *, dim3, dim3, void **) __attribute__((alias("cudaLaunchKernel")));
int __cudaGetKernel(const void **kernel, const void *function) { return !(*kernel = function); }

int cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
  return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments);
}

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { return function(data), 0; }
int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) { return !memset(attributes, 0, sizeof *attributes); }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cudaStreamEndCapture(void *stream, void **graph) { return cudaStreamCreate(graph); }

int cudaGraphLaunch(void) {
  static int was_launched;
  if (!was_launched++) log_line("cudaGraphLaunch");
  return getenv("DRY_CUDA_BREAK_GRAPHS") ? cudaErrorIllegalInstruction : 0;
}

/* cuDNN always has one plan, whose every number is zero. */

enum { CUDNN_INT64 = 3, CUDNN_DESCRIPTOR = 15 };

HANDLE(cudnnCreate)
size_t cudnnGetVersion(void) { return 91300; }
int cudnnBackendCreateDescriptor(int type, void **descriptor) { return cudnnCreate(descriptor); }

int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t wanted, int64_t *count, void *values) {
  if (values && wanted && type != CUDNN_DESCRIPTOR) memset(values, 0, type == CUDNN_INT64 ? 8 : 4);
  if (count) *count = type == CUDNN_DESCRIPTOR;
  return 0;
}

/* cuBLAS computes driftgate's self-test alone, so that `exact` gets past it. It follows the rules for TF32. */

enum { TF32_MATH = 3, SELF_TEST_INNER = 256 };

int cublasSetMathMode(int *handle, int mode) { return *handle = mode, 0; }
int cublasGetMathMode(int *handle, int *mode) { return *mode = *handle, 0; }

static float operand(float value, int as_tf32) {
  union { float number; uint32_t bits; } it = {value};
  if (as_tf32) it.bits = (it.bits + 0x1000) & ~0x1fffu;
  return it.number;
}

int cublasSgemm_v2(int *handle, int transpose_a, int transpose_b, int m, int n, int k, const float *alpha, const float *a,
                   int a_stride, const float *b, int b_stride, const float *beta, float *c, int c_stride) {
  const char *override = getenv("NVIDIA_TF32_OVERRIDE");
  int as_tf32 = capability() >= 80 && (override ? *override != '0' : *handle == TF32_MATH);
  if (k != SELF_TEST_INNER || transpose_b) return 0;
  for (int column = 0; column < n; column++)
    for (int row = 0; row < m; row++) {
      double sum = 0;
      for (int inner = 0; inner < k; inner++)
        sum += (double)operand(transpose_a ? a[row * a_stride + inner] : a[inner * a_stride + row], as_tf32) *
               operand(b[column * b_stride + inner], as_tf32);
      c[column * c_stride + row] = *alpha * sum;
    }
  return 0;
}
