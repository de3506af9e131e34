/* Reads memory on every core, in a given number of streams for each. */
#include <stddef.h>
#include <stdint.h>

/* A vector wider than the registers would be kept in memory, and slow the loop to a third. */
typedef uint64_t vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
enum { PARTS = 64 / sizeof(vector) };
typedef vector line[PARTS];

uint64_t read_all(const line* data, size_t lines, int threads, int streams) {
  uint64_t result = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : result)
  for (int thread = 0; thread < threads; thread++) {
    /* An odd length keeps the streams out of each other's cache sets. */
    size_t length = (lines / threads / streams - 1) | 1;
    const line* own = data + thread * (lines / threads);
    vector total = {0};
    for (size_t n = 0; n < length; n++)
      for (int stream = 0; stream < streams; stream++)
        for (int part = 0; part < PARTS; part++) total += own[stream * length + n][part];
    for (size_t lane = 0; lane < sizeof total / 8; lane++) result += total[lane];
  }
  return result;
}
