"""Families of operators with random shapes, on which cost models are trained and judged."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import te, tirx

import searchpolicy as sp

BUILT_IN = sp.workloads.BUILT_IN


def product(N, M, K, a_turned, b_turned, term=lambda a, b: a * b, reduce=te.sum):
    a = te.placeholder((K, N) if a_turned else (N, K), name="A")
    b = te.placeholder((M, K) if b_turned else (K, M), name="B")
    k = te.reduce_axis((0, K), "k")

    def element(i, j):
        return reduce(term(a[k, i] if a_turned else a[i, k], b[j, k] if b_turned else b[k, j]), k)

    return [a, b, te.compute((N, M), element, "C")]


def distances(N, M, K):
    return product(N, M, K, 0, 1, lambda a, b: (a - b) * (a - b))


def channels_last(H, W, CI, CO, kernel, stride):
    """A padded convolution with a bias and a ReLU, as models have it. CO is 0 for depthwise."""
    data, bias = te.placeholder((H, W, CI), name="data"), te.placeholder((CO or CI,), name="bias")
    weight = te.placeholder((kernel, kernel, CI, *[CO][: CO > 0]), name="weight")
    edge, zero = kernel // 2, tirx.const(0, "float32")

    def pixel(y, x, c):
        inside = te.all(y >= edge, y < H + edge, x >= edge, x < W + edge)
        return te.if_then_else(inside, data[y - edge, x - edge, c], zero)

    padded = te.compute((H + 2 * edge, W + 2 * edge, CI), pixel, "padded") if edge else data
    r, s, c = (
        te.reduce_axis((0, n), name) for n, name in [(kernel, "r"), (kernel, "s"), (CI, "c")]
    )

    def element(y, x, f):
        if CO:
            return te.sum(padded[y * stride + r, x * stride + s, c] * weight[r, s, c, f], [r, s, c])
        return te.sum(padded[y * stride + r, x * stride + s, f] * weight[r, s, f], [r, s])

    conv = te.compute((-(-H // stride), -(-W // stride), CO or CI), element, "conv")
    relu = te.compute(conv.shape, lambda y, x, f: te.max(conv[y, x, f] + bias[f], zero), "relu")
    return [data, weight, bias, relu]


def conv1d(L, CI, CO, kernel, dilation):
    data = te.placeholder((CI, L + (kernel - 1) * dilation), name="data")
    weight = te.placeholder((CO, CI, kernel), name="weight")
    c, r = te.reduce_axis((0, CI), "c"), te.reduce_axis((0, kernel), "r")

    def element(f, x):
        return te.sum(data[c, x + r * dilation] * weight[f, c, r], [c, r])

    return [data, weight, te.compute((CO, L), element, "conv")]


def column_sum(B, N, M):
    x, k = te.placeholder((B, N, M), name="X"), te.reduce_axis((0, N), "k")
    return [x, te.compute((B, M), lambda b, j: te.sum(x[b, k, j], k), "Y")]


@dataclass(frozen=True)
class Family:
    """Each of `sizes` is a range to draw from, or a list to choose from."""

    group: str  # Families of one group are held out together.
    define: Callable
    sizes: tuple
    constants: tuple[str, ...] = ()


def _padded(name):
    return lambda *shape: BUILT_IN[name](1, *shape, shape[-2] // 2)


def _int8_matmul(*shape):
    return BUILT_IN["matmul"](*shape, dtype="int8")


_SIDE, _ROWS, _LONG, _IMAGE = (16, 1500), (2, 800), (64, 8000), (7, 120)
_WINDOW, _WEIGHT = ([3, 3, 3, 5], [1, 1, 2]), ("weight",)
_CONV = (_IMAGE, _IMAGE, (3, 300), (16, 300), [1, 1, 3, 3, 3, 5], [1, 1, 2])
_GROUPED = ([1, 1, 2, 4, 16], (256, 4000), [512, 768, 1280, 2048, 3072])
FAMILIES = {
    "matmul": Family("products", BUILT_IN["matmul"], (_SIDE,) * 3),
    "conv_nhwc": Family("convolutions", channels_last, _CONV, _WEIGHT),
    "softmax": Family("rows", BUILT_IN["softmax"], (_SIDE, _LONG)),
    "dense": Family("products", BUILT_IN["dense"], (_ROWS, (64, 3000), _SIDE), ("W",)),
    "depthwise": Family(
        "windows", _padded("depthwise_conv2d"), (_IMAGE, _IMAGE, (16, 600), *_WINDOW), _WEIGHT
    ),
    "matvec": Family("streams", BUILT_IN["matvec"], (_LONG, _LONG)),
    "conv_nchw": Family("convolutions", _padded("conv2d_bias_relu"), _CONV, _WEIGHT),
    "attention": Family("attention", BUILT_IN["attention"], ((1, 16), (24, 400), [32, 48, 64, 80])),
    "turned_product": Family("products", product, (_SIDE, _SIDE, _SIDE, [0, 1], [0, 1, 1])),
    "depthwise_nhwc": Family(
        "windows", channels_last, (_IMAGE, _IMAGE, (16, 600), [0], *_WINDOW), _WEIGHT
    ),
    "layer_norm": Family("rows", BUILT_IN["layer_norm"], (_SIDE, _LONG)),
    "int8_matmul": Family("quantised", _int8_matmul, (_SIDE,) * 3),
    "batch_matmul": Family("products", BUILT_IN["batch_matmul"], ((2, 64), *[(8, 300)] * 3)),
    "conv1d": Family(
        "convolutions", conv1d, ((50, 4000), (4, 200), (16, 200), [3, 5, 9], [1, 2]), _WEIGHT
    ),
    "column_sum": Family("streams", column_sum, ([1, 1, 8], _LONG, _SIDE)),
    "pooling": Family("windows", _padded("pooling"), (_IMAGE, _IMAGE, (16, 300), [2, 3], [1, 2])),
    "dense_gelu": Family("products", BUILT_IN["dense_gelu"], (_ROWS, (64, 3000), _SIDE), ("W",)),
    "decode_attention": Family(
        "attention", BUILT_IN["decode_attention"], ((100, 4000), (2, 12), [1, 2, 4], [64, 128])
    ),
    "distances": Family("products", distances, (_SIDE, _SIDE, (8, 300))),
    "dense_int8": Family("quantised", BUILT_IN["dense_int8"], _GROUPED, ("W", "scales")),
    "rms_norm": Family("rows", BUILT_IN["rms_norm"], (_SIDE, _LONG)),
}
_FLOPS, _BYTES = 6e10, 3e10  # A second, on one core: only to choose shapes.
_SECONDS = (8e-5, 2e-3)


def _size(choices: tuple | list, rng: np.random.Generator) -> int:
    if isinstance(choices, list):
        return int(rng.choice(choices))
    size = np.exp(rng.uniform(*np.log(choices)))
    step = rng.choice([1, 8, 32]) if size > 32 else 1  # Real sizes are often round.
    return int(step * round(size / step))


def draw_shape(family: Family, threads: int, rng: np.random.Generator) -> list[int]:
    """A shape whose kernel is short, but much longer than a call."""
    while True:
        shape = [_size(choices, rng) for choices in family.sizes]
        dag = sp.ComputeDAG(family.define(*shape))
        size = sum(np.dtype(t.dtype).itemsize * t.size for t in dag.definition.arguments)
        if _SECONDS[0] < max(dag.flop_ct / _FLOPS, size / _BYTES) / threads < _SECONDS[1]:
            return shape
