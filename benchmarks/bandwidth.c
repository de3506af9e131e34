/* Reads memory on every core, in a given number of streams for each. */
#include <stddef.h>
#include <stdint.h>

typedef uint64_t line __attribute__((vector_size(64)));

uint64_t read_all(const line* data, size_t lines, int threads, int streams) {
  uint64_t result = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : result)
  for (int thread = 0; thread < threads; thread++) {
    /* An odd length keeps the streams out of each other's cache sets. */
    size_t length = (lines / threads / streams - 1) | 1;
    const line* own = data + thread * (lines / threads);
    line total = {0};
    for (size_t n = 0; n < length; n++)
      for (int stream = 0; stream < streams; stream++) total += own[stream * length + n];
    for (int lane = 0; lane < 8; lane++) result += total[lane];
  }
  return result;
}
