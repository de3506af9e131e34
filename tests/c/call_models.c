/* Calls a library of three programs and a kernel. tests/common/executables.py defines them. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "models.h"

enum { ROWS = 64, WIDTH = 512, CALLERS = 3, CALLS = 200 };
#define REQUIRE(test) if (!(test)) printf("line %d failed\n", __LINE__), exit(1)

static void* look_up_and_compare(void* unused) {
  float *x = calloc(ROWS * WIDTH, sizeof *x), *y = calloc(ROWS * WIDTH, sizeof *y);
  int32_t ids[ROWS];
  for (int n = 0; n < ROWS; n++) ids[n] = n % 6;
  REQUIRE(lookup(ids, x, y) == MODELS_OK);
  for (int n = 0; n < ROWS * WIDTH; n++) REQUIRE(y[n] == n % (6 * WIDTH));
  /* The same kernels with other weights undo it. */
  REQUIRE(negated(ids, y, x) == MODELS_OK);
  for (int n = 0; n < ROWS * WIDTH; n++) REQUIRE(x[n] == 0);
  REQUIRE(lookup(ids, x, x) == MODELS_BAD_POINTER && lookup(NULL, x, y) == MODELS_BAD_POINTER);
  ids[ROWS - 1] = 6;
  REQUIRE(lookup(ids, x, y) == MODELS_BAD_INDEX);
  return NULL;
}

static float add_ones(void) {
  float x[4] = {1, 1, 1, 1}, total;
  REQUIRE(count(x, (int32_t[]){2}, &total) == MODELS_OK && x[3] == 2);
  return total;
}

static void* call_everything(void* unused) {
  for (int n = 0; n < CALLS; n++) add_ones();
  return look_up_and_compare(NULL);
}

/* Each handle counts for itself, and leaves the function's own state alone. */
static void* count_apart(void* unused) {
  count_state *state, *copy;
  float x[4] = {0}, total;
  REQUIRE(count_state_create(&state) == MODELS_OK);
  for (int n = 1; n <= CALLS; n++) {
    x[2] = 1;
    REQUIRE(count_state_run(state, x, (int32_t[]){4}, &total) == MODELS_BAD_INDEX);
    REQUIRE(count_state_run(state, x, (int32_t[]){2}, &total) == MODELS_OK && total == 10 + n);
  }
  REQUIRE(count_state_copy(state, &copy) == MODELS_OK && count_state_reset(state) == MODELS_OK);
  x[2] = 0;
  REQUIRE(count_state_run(state, x, (int32_t[]){2}, &total) == MODELS_OK && total == 10);
  count_state_free(state);
  REQUIRE(count_state_run(copy, x, (int32_t[]){2}, &total) == MODELS_OK && total == 10 + CALLS);
  count_state_free(copy);
  return NULL;
}

int main(void) {
  if (count_reset() == MODELS_UNSUPPORTED_CPU) return puts("unsupported CPU"), 0;
  REQUIRE(add_ones() == 11 && add_ones() == 12);

  float x[4] = {1, 1, 1, 1}, total;
  REQUIRE(count(x, (int32_t[]){4}, &total) == MODELS_BAD_INDEX && x[0] == 1);
  REQUIRE(count(x, (int32_t*)x, &total) == MODELS_BAD_POINTER);
  REQUIRE(add_ones() == 13);
  REQUIRE(count_reset() == MODELS_OK);

  pthread_t callers[CALLERS];
  for (int n = 0; n < CALLERS; n++) pthread_create(&callers[n], NULL, call_everything, NULL);
  for (int n = 0; n < CALLERS; n++) pthread_join(callers[n], NULL);
  for (int n = 0; n < CALLERS; n++) pthread_create(&callers[n], NULL, count_apart, NULL);
  for (int n = 0; n < CALLERS; n++) pthread_join(callers[n], NULL);
  REQUIRE(add_ones() == 11 + CALLERS * CALLS);

  REQUIRE(doubled((float[]){1, 2, 3, 4}, x) == MODELS_OK && x[3] == 8);
  return puts("all right"), 0;
}
