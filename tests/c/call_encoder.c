/* Calls a model and a kernel that have two sizes each. It prints the model's outputs. */
#include <stdio.h>
#include <stdlib.h>

#include "encoder.h"

enum { INPUTS = 32, OUTPUTS = 48 };
#define REQUIRE(test) if (!(test)) printf("line %d failed\n", __LINE__), exit(1)

static void show(int b, int t) {
  float *x = malloc(b * t * INPUTS * sizeof *x), *y = malloc(b * t * OUTPUTS * sizeof *y);
  for (int n = 0; n < b * t * INPUTS; n++) x[n] = n % 7 - 3;
  REQUIRE(encode(x, y, b, t) == ENCODER_OK);
  REQUIRE(encode(x, y, 0, t) == ENCODER_BAD_SIZE);
  REQUIRE(encode(x, y, b, ENCODE_T_MAX + 1) == ENCODER_BAD_SIZE);
  REQUIRE(encode(y + b * t * OUTPUTS - 1, y, b, t) == ENCODER_BAD_POINTER);
  printf("%d %d", b, t);
  for (int n = 0; n < b * t * OUTPUTS; n++) printf(" %.9g", y[n]);
  puts("");
  free(x), free(y);
}

int main(void) {
  show(ENCODE_B_MIN, ENCODE_T_MIN), show(ENCODE_B_MAX, ENCODE_T_MAX), show(3, 7), show(1, 33);

  float x[ROW_SUMS_ROWS_MAX * ROW_SUMS_COLUMNS_MAX], sums[ROW_SUMS_ROWS_MAX];
  for (int n = 0; n < ROW_SUMS_ROWS_MAX * ROW_SUMS_COLUMNS_MAX; n++) x[n] = n;
  REQUIRE(row_sums(x, sums, 2, 3) == ENCODER_OK && sums[0] == 3 && sums[1] == 12);
  REQUIRE(row_sums(x, sums, 5, 40) == ENCODER_OK && sums[4] == 7180);
  REQUIRE(row_sums(x, sums, 6, 40) == ENCODER_BAD_SIZE);
  return puts("all right"), 0;
}
