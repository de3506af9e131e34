/* Calls the decoder of tests/common/sized_programs.py. It prints the outputs of two interleaved
   sequences, for the test to compare, and checks all else itself. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "decoder.h"

enum { WIDTH = 8, MOST = DECODER_B_MAX * DECODER_T_MAX, CALLERS = 3 };
#define REQUIRE(test) if (!(test)) printf("line %d failed\n", __LINE__), exit(1)

static _Thread_local float y[MOST * WIDTH], sums[DECODER_B_MAX * WIDTH];
static _Thread_local int64_t ids[MOST];

/* The token at each position of each row is made of the seed. */
static int feed(decoder_state* state, int seed, int64_t b, int64_t t) {
  int64_t p = decoder_state_length(state);
  for (int n = 0; n < b * t && n < MOST; n++) ids[n] = (seed + n / t + 3 * (p + n % t)) % 10;
  return decoder_state_run(state, ids, y, sums, b, t);
}

static void show(decoder_state* state, int seed, int b, int t) {
  REQUIRE(feed(state, seed, b, t) == DECODER_OK);
  printf("%d %d %d", seed, b, t);
  for (int n = 0; n < b * t * WIDTH; n++) printf(" %.9g", y[n]);
  puts("");
}

static decoder_state* prompted(int seed, int b, int t) {
  decoder_state* state;
  REQUIRE(decoder_state_create(&state) == DECODER_OK && decoder_state_length(state) == 0);
  REQUIRE(feed(state, seed, b, t) == DECODER_OK);
  return state;
}

static float next(decoder_state* state, int seed) {
  REQUIRE(feed(state, seed, 3, 1) == DECODER_OK);
  return y[3 * WIDTH - 1];
}

static void* generate(void* last) {
  decoder_state* state = prompted(1, 3, 5);
  while (decoder_state_length(state) <= DECODER_P_MAX) *(float*)last = next(state, 1);
  decoder_state_free(state);
  return NULL;
}

static void* keep_busy(void* state) {
  for (int n = 0; n < 2000; n++) {
    REQUIRE(feed(state, 1, 3, 20) == DECODER_OK);
    REQUIRE(decoder_state_reset(state) == DECODER_OK);
  }
  return NULL;
}

static void refuse_bad_calls(void) {
  decoder_state *state = prompted(1, 3, 20), *twin = prompted(1, 3, 20);
  REQUIRE(feed(state, 1, 3, 0) == DECODER_BAD_SIZE);
  REQUIRE(feed(state, 1, 3, DECODER_T_MAX + 1) == DECODER_BAD_SIZE);
  REQUIRE(decoder_state_run(state, ids, y, sums, 3, INT64_MAX) == DECODER_BAD_SIZE);
  REQUIRE(feed(state, 1, 2, 1) == DECODER_BAD_SIZE); /* Its batch is 3. */
  REQUIRE(decoder_state_run(NULL, ids, y, sums, 3, 1) == DECODER_BAD_POINTER);
  REQUIRE(decoder_state_run(state, NULL, y, sums, 3, 1) == DECODER_BAD_POINTER);
  REQUIRE(decoder_state_run(state, ids, y, y + 1, 3, 1) == DECODER_BAD_POINTER);
  REQUIRE(decoder_state_run(state, ids, (float*)((char*)y + 1), sums, 3, 1) == DECODER_BAD_POINTER);
  REQUIRE(decoder_state_run(state, (int64_t[]){0, 1, 10}, y, sums, 3, 1) == DECODER_BAD_INDEX);
  REQUIRE(decoder_state_truncate(state, 21) == DECODER_BAD_SIZE);
  REQUIRE(decoder_state_truncate(state, -1) == DECODER_BAD_SIZE);
  REQUIRE(decoder_state_length(state) == 20 && next(state, 1) == next(twin, 1));
  REQUIRE(feed(state, 1, 3, 10) == DECODER_OK);
  REQUIRE(feed(state, 1, 3, DECODER_P_PLUS_T_MAX - 30) == DECODER_BAD_SIZE);
  REQUIRE(feed(state, 1, 3, DECODER_P_PLUS_T_MAX - 31) == DECODER_OK);
  REQUIRE(feed(state, 1, 3, 1) == DECODER_BAD_SIZE);
  REQUIRE(decoder_state_reset(state) == DECODER_OK && feed(state, 1, 2, 1) == DECODER_OK);
  REQUIRE(decoder_state_create(NULL) == DECODER_BAD_POINTER && decoder_state_length(NULL) == -1);
  decoder_state_free(state), decoder_state_free(twin), decoder_state_free(NULL);
}

static void go_back_and_branch(void) {
  decoder_state *state = prompted(1, 3, 4), *copy;
  REQUIRE(decoder_state_copy(state, &copy) == DECODER_OK);
  float wanted = next(state, 1);
  REQUIRE(feed(state, 5, 3, 20) == DECODER_OK && decoder_state_truncate(state, 4) == DECODER_OK);
  REQUIRE(next(state, 1) == wanted);
  decoder_state_free(state);
  REQUIRE(next(copy, 1) == wanted);
  decoder_state_free(copy);
}

static void keep_the_caches_here(void) {
  static float keys[6 * 3 * WIDTH], values[6 * 3 * WIDTH];
  decoder_state* state = prompted(1, 3, 5);
  REQUIRE(decoder(ids, keys, values, y, sums, 3, 5, 0) == DECODER_OK);
  float wanted = next(state, 1);
  memset(y, 0, sizeof y);
  REQUIRE(decoder(ids, keys, values, y, sums, 3, 1, 5) == DECODER_OK && y[3 * WIDTH - 1] == wanted);
  REQUIRE(decoder(ids, keys, keys, y, sums, 3, 1, 5) == DECODER_BAD_POINTER);
  REQUIRE(decoder(ids, keys, values, y, sums, 3, 9, 40) == DECODER_BAD_SIZE);
  decoder_state_free(state);
}

static void run_short_of_memory(void) {
  struct rlimit limits;
  decoder_state *state = prompted(1, 3, 20), *copy;
  REQUIRE(feed(state, 1, 3, 20) == DECODER_OK); /* Five more rows need a second page. */
  getrlimit(RLIMIT_AS, &limits);
  setrlimit(RLIMIT_AS, &(struct rlimit){4096, limits.rlim_max});
  int grown = feed(state, 1, 3, 5), copied = decoder_state_copy(state, &copy);
  setrlimit(RLIMIT_AS, &limits);
  REQUIRE(copied == DECODER_NO_MEMORY && !copy);
  REQUIRE(grown == DECODER_NO_MEMORY || sysconf(_SC_PAGESIZE) > 4096);
  REQUIRE(!grown || (decoder_state_length(state) == 40 && feed(state, 1, 3, 5) == DECODER_OK));
  decoder_state_free(state);
}

static void use_threads_and_forks(void) {
  float alone, lasts[CALLERS];
  pthread_t callers[CALLERS];
  generate(&alone);
  for (int n = 0; n < CALLERS; n++) pthread_create(callers + n, NULL, generate, lasts + n);
  for (int n = 0; n < CALLERS; n++) REQUIRE(!pthread_join(callers[n], NULL) && lasts[n] == alone);

  decoder_state* busy;
  REQUIRE(decoder_state_create(&busy) == DECODER_OK);
  pthread_create(callers, NULL, keep_busy, busy);
  for (int n = 0, status; n < 20; n++) {
    if (!fork()) alarm(20), _exit(feed(busy, 1, 3, 1));
    REQUIRE(wait(&status) > 0 && status == 0);
  }
  pthread_join(callers[0], NULL);
  decoder_state_free(busy);
}

int main(void) {
  decoder_state *first, *second;
  REQUIRE(!decoder_state_create(&first) && !decoder_state_create(&second));
  show(first, 1, 3, 20), show(second, 4, 1, 3);
  for (int n = 0; n < 20; n++) show(first, 1, 3, 1), show(second, 4, 1, 1 + n % 2);
  show(first, 1, 3, 8);
  decoder_state_free(first), decoder_state_free(second);
  refuse_bad_calls(), go_back_and_branch(), keep_the_caches_here();
  run_short_of_memory(), use_threads_and_forks();
  return puts("all right"), 0;
}
