/* Calls an exported N x N x N matmul with no TVM runtime, and prints how many elements are wrong. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { N = 64, TASKS = 2, TENSOR_POINTER = 7 };
typedef struct {
  void *data; int32_t device_type, device_id, ndim; uint8_t code, bits; uint16_t lanes;
  int64_t *shape, *strides; uint64_t byte_offset;
} Tensor;
typedef struct { int32_t type, padding; void *pointer; } Any;
typedef struct { void *barrier; int32_t tasks; } Group;

void TVMFFIErrorSetRaisedFromCStrParts(void) { abort(); }
static void *allocate(int type, int id, uint64_t bytes) { return aligned_alloc(64, (bytes + 63) / 64 * 64); }
static int release(int type, int id, void *memory) { free(memory); return 0; }
static int launch(int (*task)(int, Group *, void *), void *data) {
  Group group = {0, TASKS};
  for (int n = 0; n < TASKS; n++) task(n, &group, data);
  return 0;
}

int main(int count, char **words) {
  void *library = dlopen(words[1], RTLD_NOW);
  if (!library) return puts(dlerror()), 1;
  const char *names[] = {"__TVMBackendAllocWorkspace", "__TVMBackendFreeWorkspace", "__TVMBackendParallelLaunch"};
  void *functions[] = {allocate, release, launch};
  for (int n = 0; n < 3; n++)
    if (dlsym(library, names[n])) *(void **)dlsym(library, names[n]) = functions[n];

  static float data[3][N * N];
  int64_t shape[] = {N, N}, strides[] = {N, 1};
  Tensor tensors[3];
  Any arguments[3], result = {0};
  for (int t = 0; t < 3; t++) {
    for (int n = 0; n < N * N; n++) data[t][n] = rand() % 7 - 3;
    tensors[t] = (Tensor){data[t], 1, 0, 2, 2, 32, 1, shape, strides, 0};
    arguments[t] = (Any){TENSOR_POINTER, 0, &tensors[t]};
  }
  int (*kernel)(void *, Any *, int32_t, Any *) = dlsym(library, "__tvm_ffi_main");
  if (kernel(0, arguments, 3, &result)) return 1;

  int wrong = 0;
  for (int n = 0; n < N * N; n++) {
    float sum = 0;
    for (int k = 0; k < N; k++) sum += data[0][n / N * N + k] * data[1][k * N + n % N];
    wrong += sum != data[2][n];
  }
  printf("%d wrong\n", wrong);
}
