"""The operators and shapes that are compared with the libraries."""

from dataclasses import dataclass

import numpy as np

import searchpolicy as sp

PRODUCTS, CONVOLUTIONS, DEPTHWISE = "products", "convolutions other than depthwise", "depthwise"
ROWS, STREAMS = "softmax, norms and attention", "streams"
GROUPS = {
    "matmul": PRODUCTS, "batch_matmul": PRODUCTS, "dense_gelu": PRODUCTS,
    "conv2d_bias_relu": CONVOLUTIONS, "depthwise_conv2d": DEPTHWISE,
    "softmax": ROWS, "layer_norm": ROWS, "attention": ROWS,
    "matvec": STREAMS, "zero_rank_reduce": STREAMS,
    "causal_attention": ROWS, "gram": PRODUCTS,
}  # fmt: skip
# Weights, which both sides may pack ahead of time.
CONSTANTS = {"dense_gelu": ["W"], "conv2d_bias_relu": ["weight"], "depthwise_conv2d": ["weight"]}


@dataclass(frozen=True)
class Case:
    workload: str
    shape: tuple[int, ...]
    dtype: str = "float32"

    def __str__(self) -> str:
        suffix = "" if self.dtype == "float32" else f":{self.dtype}"
        return f"{self.workload}:{','.join(map(str, self.shape))}{suffix}"

    @staticmethod
    def parse(text: str) -> "Case":
        workload, shape, *dtype = text.split(":")
        return Case(workload, tuple(map(int, shape.split(","))), *dtype)

    @property
    def group(self) -> str:
        return GROUPS[self.workload] if self.dtype == "float32" else self.dtype

    @property
    def constants(self) -> list[str]:
        return CONSTANTS.get(self.workload, [])

    def tensors(self) -> list:
        return sp.workloads.BUILT_IN[self.workload](*self.shape, dtype=self.dtype)


LISTED = [
    *(Case("matmul", (n, n, n)) for n in (128, 512, 1024, 2048, 509)),
    Case("matmul", (1000, 777, 333)),
    Case("dense_gelu", (128, 3072, 768)),
    Case("batch_matmul", (12, 128, 128, 64)),
    Case("conv2d_bias_relu", (1, 28, 28, 128, 128, 3, 1, 1)),
    Case("conv2d_bias_relu", (1, 56, 56, 256, 64, 1, 1, 0)),
    Case("conv2d_bias_relu", (1, 224, 224, 3, 64, 7, 2, 3)),
    Case("depthwise_conv2d", (1, 56, 56, 144, 3, 1, 1)),
    Case("softmax", (1024, 1024)),
    Case("layer_norm", (512, 768)),
    Case("attention", (12, 128, 64)),
    Case("causal_attention", (12, 2048, 64)),
    Case("gram", (2000, 300)),
    Case("matvec", (4096, 4096)),
    Case("zero_rank_reduce", (1 << 24,)),
    Case("matmul", (512, 512, 512), "int8"),
]
# The places in a shape that hold sizes, where the others hold the batch and the window.
_SIZES = {
    "conv2d_bias_relu": range(1, 5),
    "depthwise_conv2d": range(1, 4),
    "causal_attention": range(2, 3),
}


def drawn(count: int, seed: int) -> list[Case]:
    """The families in turn. Each size is within a factor of 4 of one listed case's."""
    rng, cases = np.random.default_rng(seed), []
    for n in range(count):
        workload = list(GROUPS)[n % len(GROUPS)]
        family = [case for case in LISTED if (case.workload, case.dtype) == (workload, "float32")]
        shape = list(family[rng.integers(len(family))].shape)
        for place in _SIZES.get(workload, range(len(shape))):
            shape[place] = max(round(shape[place] * 4 ** rng.uniform(-1, 1)), 1)
        cases.append(Case(workload, tuple(shape)))
    return cases
