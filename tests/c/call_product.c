/* Calls a standalone N x M x K matmul, and prints how many elements are wrong. */
#include <stdio.h>
#include <stdlib.h>

#include "op.h"

int main(void) {
  static float a[N * K], b[K * M], c[N * M + M]; /* The last row of c must stay zero. */
  for (int n = 0; n < N * K; n++) a[n] = rand() % 7 - 3;
  for (int n = 0; n < K * M; n++) b[n] = rand() % 7 - 3;
  if (op(a, b, c)) return 1;

  int wrong = 0;
  for (int n = 0; n < N * M + M; n++) {
    float sum = 0;
    for (int k = 0; n < N * M && k < K; k++) sum += a[n / M * K + k] * b[k * M + n % M];
    wrong += sum != c[n];
  }
  printf("%d wrong\n", wrong);
}
