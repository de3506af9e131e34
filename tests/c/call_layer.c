/* Calls a library of two kernels as an application would. It is valid as C and as C++. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "layer.h"

enum { ROWS = 48, N = 64, K = 96, CALLERS = 4 };
#define REQUIRE(test) if (!(test)) printf("line %d failed\n", __LINE__), exit(1)

static float *w, *bias, *pack;

/* Only 4-byte aligned. */
static float* filled(int count, int seed) {
  float* data = (float*)malloc((count + 1) * sizeof(float)) + 1;
  for (int n = 0; n < count; n++) data[n] = (n * 7 + seed) % 5 - 2;
  return data;
}

static void* multiply_and_compare(void* seed) {
  float *x = filled(ROWS * K, (int)(size_t)seed), *y = filled(ROWS * N, 0);
  for (int repeat = 0; repeat < 50; repeat++) {
    REQUIRE(product(x, pack, bias, y) == LAYER_OK);
    for (int n = 0; n < ROWS * N; n++) {
      float total = bias[n % N];
      for (int k = 0; k < K; k++) total += x[n / N * K + k] * w[n % N * K + k];
      REQUIRE(y[n] == total);
      y[n] = NAN;
    }
  }
  return NULL;
}

static void backwards(void* calls, int count, void (*task)(void*, int), void* data) {
  for (*(int*)calls += count; count--;) task(data, count);
}

int main(void) {
  w = filled(N * K, 1), bias = filled(N, 2), pack = (float*)malloc(PRODUCT_PACK_W_BYTES);
  int status = product_pack_w(w, pack), tasks = 0;
  if (status == LAYER_UNSUPPORTED_CPU) return puts("unsupported CPU"), 0;
  REQUIRE(status == LAYER_OK);

  pthread_t callers[CALLERS];
  for (size_t n = 0; n < CALLERS; n++) pthread_create(&callers[n], NULL, multiply_and_compare, (void*)n);
  for (size_t n = 0; n < CALLERS; n++) pthread_join(callers[n], NULL);
  if (!fork()) multiply_and_compare(NULL), _exit(0);
  REQUIRE(wait(&status) > 0 && status == 0);

  layer_set_parallel_for(backwards, &tasks, 3);
  multiply_and_compare(NULL);
  REQUIRE(tasks > 0 && tasks % 3 == 0);
  layer_set_parallel_for(NULL, NULL, 0);

  float *x = filled(21 * 8, 3), *sums = filled(21, 0);
  REQUIRE(product(pack, pack, bias, pack) == LAYER_BAD_POINTER);
  REQUIRE(product(NULL, pack, bias, x) == LAYER_BAD_POINTER);
  REQUIRE(row_sums(x, sums, 0) == LAYER_BAD_SIZE && row_sums(x, sums, 21) == LAYER_BAD_SIZE);
  sums[7] = 99;
  REQUIRE(row_sums(x, sums, 7) == LAYER_OK && sums[7] == 99);
  for (int n = 0; n < 7 * 8; n++) sums[n / 8] -= x[n];
  for (int n = 0; n < 7; n++) REQUIRE(sums[n] == 0);
  return puts("all right"), 0;
}
