/* Stands in for libcuda and libcudart. Its "device" is host memory, it takes only cubins, and any
   launch computes a 32x32x32 matmul. If the file $STAND_IN_FAULT exists, the next launch faults. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { N = 32, INVALID_IMAGE = 200, ILLEGAL_ADDRESS = 700 };
static int sticky_error;

int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Stand-in GPU", size); return 0; }
int cuModuleLoadData(void **module, const char *image) {
  *module = (void *)image;
  return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : 0;
}
int cuModuleGetFunction(void **function, void *module, const char *name) { *function = module; return 0; }
int cuGetErrorName(int error, const char **name) { *name = "STAND_IN_ILLEGAL_ADDRESS"; return 0; }
int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }
const char *cudaGetErrorName(int error) { return "STAND_IN_ILLEGAL_ADDRESS"; }
const char *cudaGetErrorString(int error) { return cudaGetErrorName(error); }

int cuLaunchKernelEx(void *config, void *function, float ***arguments, void **extra) {
  if (!unlink(getenv("STAND_IN_FAULT"))) sticky_error = ILLEGAL_ADDRESS;
  float *a = *arguments[0], *b = *arguments[1], *c = *arguments[2];
  for (int n = 0; n < N * N && !sticky_error; n++) {
    c[n] = 0;
    for (int k = 0; k < N; k++) c[n] += a[n / N * N + k] * b[k * N + n % N];
  }
  return sticky_error;
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  /* Threads, shared memory, warp size, multiprocessors and compute capability. */
  static const int values[256] = {[1] = 256, [8] = 16384, [10] = 32, [16] = 20, [75] = 8, [76] = 6};
  *value = values[attribute];
  return 0;
}
int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaMemGetInfo(size_t *free, size_t *all) { *free = *all = 1 << 30; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaMalloc(void **memory, size_t bytes) { return posix_memalign(memory, 256, bytes); }
int cudaFree(void *memory) { free(memory); return 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t bytes) {
  if (getenv("STAND_IN_TELLS_COPIES")) fprintf(stderr, "copied %zu\n", bytes);
  memcpy(to, from, bytes);
  return sticky_error;
}
int cudaStreamSynchronize(void) { return sticky_error; }

int cudaEventCreate(struct timespec **event) { *event = malloc(sizeof **event); return 0; }
int cudaEventDestroy(struct timespec *event) { free(event); return 0; }
int cudaEventRecord(struct timespec *event) { return clock_gettime(CLOCK_MONOTONIC, event); }
int cudaEventElapsedTime(float *ms, struct timespec *start, struct timespec *end) {
  *ms = (end->tv_sec - start->tv_sec) * 1e3 + (end->tv_nsec - start->tv_nsec) / 1e6;
  return 0;
}

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuModuleUnload) SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaPeekAtLastError) SUCCEEDS(cudaSetDevice)
SUCCEEDS(cudaStreamCreate) SUCCEEDS(cudaStreamCreateWithFlags) SUCCEEDS(cudaStreamDestroy)

#define UNUSED(name) int name(void) { fputs(#name "\n", stderr); abort(); }
UNUSED(cuTensorMapEncodeTiled) UNUSED(cudaFreeHost) UNUSED(cudaGetDeviceProperties)
UNUSED(cudaGraphDestroy) UNUSED(cudaGraphExecDestroy) UNUSED(cudaGraphInstantiate)
UNUSED(cudaGraphLaunch) UNUSED(cudaMallocHost) UNUSED(cudaMemcpyPeerAsync)
UNUSED(cudaStreamBeginCapture) UNUSED(cudaStreamEndCapture) UNUSED(cudaStreamWaitEvent)
