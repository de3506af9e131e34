// The application of decoder_layer.py, which writes decoder.h and libdecoder.so.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "decoder.h"

constexpr int kHead = 64, kWidth = 2 * kHead, kPrompt = 5, kLongest = 20;
enum { Query, Key, Value, Output, Gate, Up, Down, kMatrices };
using Floats = std::vector<float>;

void require(int status) {
  if (status == DECODER_OK) return;
  std::fprintf(stderr, "A kernel failed with the status %d.\n", status);
  std::exit(1);
}

template <class T>
std::vector<T> read(size_t count) {
  std::vector<T> data(count);
  if (std::fread(data.data(), sizeof(T), count, stdin) != count) std::exit(2);
  return data;
}

struct Matrix {
  std::vector<uint8_t> codes = std::vector<uint8_t>(PROJECT_PACK_W_BYTES);
  Floats scales = Floats(PROJECT_PACK_SCALES_BYTES / sizeof(float));

  void apply(const float* x, float* y, int tokens) const {
    require(project(x, codes.data(), scales.data(), y, tokens));
  }
};

struct Layer {
  Matrix matrices[kMatrices];
  Floats cos, sin, gamma = Floats(kWidth, 1), keys = Floats(kLongest * kWidth), values = keys;
  int cached = 0;

  void add_product(int matrix, const Floats& input, float* x, int tokens) const {
    Floats product(input.size());
    matrices[matrix].apply(input.data(), product.data(), tokens);
    for (size_t n = 0; n < product.size(); n++) x[n] += product[n];
  }

  void run(float* x, int tokens) {
    Floats normal(tokens * kWidth), a = normal, b = normal;
    const float *c = &cos[cached * kHead / 2], *s = &sin[cached * kHead / 2];
    require(rms_norm(x, gamma.data(), normal.data(), tokens));
    matrices[Value].apply(normal.data(), &values[cached * kWidth], tokens);
    matrices[Key].apply(normal.data(), a.data(), tokens);
    require(rope(a.data(), c, s, &keys[cached * kWidth], tokens));
    matrices[Query].apply(normal.data(), a.data(), tokens);
    require(rope(a.data(), c, s, b.data(), tokens));
    for (int t = 0; t < tokens; t++)
      require(attend(&b[t * kWidth], keys.data(), values.data(), &a[t * kWidth], ++cached));
    add_product(Output, a, x, tokens);

    require(rms_norm(x, gamma.data(), normal.data(), tokens));
    matrices[Gate].apply(normal.data(), a.data(), tokens);
    matrices[Up].apply(normal.data(), b.data(), tokens);
    require(swiglu(a.data(), b.data(), normal.data(), tokens));
    add_product(Down, normal, x, tokens);
  }
};

int main() {
  Layer layer;
  auto codes = read<uint8_t>(kMatrices * kWidth * kWidth / 2);
  auto scales = read<float>(kMatrices * kWidth * kWidth / 32);
  for (int n = 0; n < kMatrices; n++) {
    require(project_pack_w(&codes[n * kWidth * kWidth / 2], layer.matrices[n].codes.data()));
    require(project_pack_scales(&scales[n * kWidth * kWidth / 32], layer.matrices[n].scales.data()));
  }
  layer.cos = read<float>(kLongest * kHead / 2);
  layer.sin = read<float>(kLongest * kHead / 2);

  Floats x = read<float>(kLongest * kWidth);
  layer.run(x.data(), kPrompt);
  for (int t = kPrompt; t < kLongest; t++) layer.run(&x[t * kWidth], 1);
  std::fwrite(x.data(), sizeof(float), x.size(), stdout);
}
