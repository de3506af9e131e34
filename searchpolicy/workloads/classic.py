"""Products, convolutions, normalisations and reductions."""

from __future__ import annotations

import math

from tvm import te, tirx

from searchpolicy.ir.definition.expr import is_float, itemsize
from searchpolicy.support.errors import DefinitionError

from .catalogue import Tensors, axis, reciprocal, workload


def _wide(value: te.TensorSlice) -> tirx.Expr:
    """Widen a narrow integer, as those are multiplied and summed in 32 bits."""
    dtype = str(value.tensor.dtype)
    return value.astype("int32") if not is_float(dtype) and itemsize(dtype) < 4 else value


def _padded(data: te.Tensor, padding: int, value: tirx.Expr) -> te.Tensor:
    if not padding:
        return data
    n, c, height, width = data.shape

    def element(n: tirx.Var, c: tirx.Var, h: tirx.Var, w: tirx.Var) -> tirx.Expr:
        inside = te.all(h >= padding, h < height + padding, w >= padding, w < width + padding)
        return te.if_then_else(inside, data[n, c, h - padding, w - padding], value)

    return te.compute((n, c, height + 2 * padding, width + 2 * padding), element, "padded")


def _windows(padded: te.Tensor, kernel: int, stride: int) -> tuple[int, int]:
    """The height and width of a windowed operator's result."""
    height, width = (n.value if isinstance(n, tirx.IntImm) else n for n in padded.shape[2:])
    if any(isinstance(side, int) and kernel > side for side in (height, width)):
        raise DefinitionError(
            f"A kernel of {kernel} does not fit the padded shape, {height}×{width}."
        )
    return (height - kernel) // stride + 1, (width - kernel) // stride + 1


@workload(1024, 1024, 1024)
def matmul(N: int, M: int, K: int, dtype: str = "float32") -> Tensors:
    """An N×K matrix times a K×M matrix."""
    a, b, k = te.placeholder((N, K), dtype, "A"), te.placeholder((K, M), dtype, "B"), axis(K, "k")
    return [a, b, te.compute((N, M), lambda i, j: te.sum(_wide(a[i, k]) * _wide(b[k, j]), k), "C")]


@workload(4096, 4096)
def matvec(N: int, K: int, dtype: str = "float32") -> Tensors:
    """An N×K matrix times a vector."""
    a, x, k = te.placeholder((N, K), dtype, "A"), te.placeholder((K,), dtype, "x"), axis(K, "k")
    return [a, x, te.compute((N,), lambda i: te.sum(_wide(a[i, k]) * _wide(x[k]), k), "y")]


@workload(12, 128, 128, 64)
def batch_matmul(B: int, N: int, M: int, K: int, dtype: str = "float32") -> Tensors:
    """B products of an N×K and a K×M matrix."""
    x, y = te.placeholder((B, N, K), dtype, "X"), te.placeholder((B, K, M), dtype, "Y")
    k = axis(K, "k")
    z = te.compute((B, N, M), lambda b, i, j: te.sum(_wide(x[b, i, k]) * _wide(y[b, k, j]), k), "Z")
    return [x, y, z]


@workload(2000, 300)
def gram(N: int, M: int, dtype: str = "float32") -> Tensors:
    """Xᵀ·X for an N×M matrix X."""
    x, k = te.placeholder((N, M), dtype, "X"), axis(N, "k")
    return [x, te.compute((M, M), lambda i, j: te.sum(_wide(x[k, i]) * _wide(x[k, j]), k), "G")]


@workload(128, 3072, 768)
def dense(N: int, M: int, K: int, dtype: str = "float32") -> Tensors:
    """N rows of K inputs, times the transpose of M×K weights, plus a bias."""
    x, w, k = te.placeholder((N, K), dtype, "X"), te.placeholder((M, K), dtype, "W"), axis(K, "k")
    product = te.compute((N, M), lambda i, j: te.sum(_wide(x[i, k]) * _wide(w[j, k]), k), "product")
    bias = te.placeholder((M,), product.dtype, "bias")
    return [x, w, bias, te.compute((N, M), lambda i, j: product[i, j] + bias[j], "Y")]


@workload(128, 3072, 768, floats_only=True)
def dense_gelu(N: int, M: int, K: int, dtype: str = "float32") -> Tensors:
    """`dense`, followed by the exact GELU."""
    *inputs, y = dense(N, M, K, dtype)
    half, one, root = (tirx.const(value, dtype) for value in (0.5, 1, 0.5**0.5))
    gelu = te.compute((N, M), lambda i, j: y[i, j] * half * (one + te.erf(y[i, j] * root)), "gelu")
    return [*inputs, gelu]


@workload(1, 28, 28, 128, 128, 3, 1, 1)
def conv2d(
    N: int,
    H: int,
    W: int,
    CI: int,
    CO: int,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    dtype: str = "float32",
) -> Tensors:
    """A convolution of NCHW data with OIHW weights."""
    data = te.placeholder((N, CI, H, W), dtype, "data")
    weight = te.placeholder((CO, CI, kernel, kernel), dtype, "weight")
    padded = _padded(data, padding, tirx.const(0, dtype))
    c, r, s = axis(CI, "rc"), axis(kernel, "ry"), axis(kernel, "rx")

    def element(n: tirx.Var, f: tirx.Var, y: tirx.Var, x: tirx.Var) -> tirx.Expr:
        pixel = padded[n, c, y * stride + r, x * stride + s]
        return te.sum(_wide(pixel) * _wide(weight[f, c, r, s]), [c, r, s])

    return [data, weight, te.compute((N, CO, *_windows(padded, kernel, stride)), element, "conv")]


@workload(1, 28, 28, 128, 128, 3, 1, 1)
def conv2d_bias_relu(
    N: int,
    H: int,
    W: int,
    CI: int,
    CO: int,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    dtype: str = "float32",
) -> Tensors:
    """`conv2d`, plus a bias for each channel, and then the positive part."""
    *inputs, conv = conv2d(N, H, W, CI, CO, kernel, stride, padding, dtype)
    bias, zero = te.placeholder((CO,), conv.dtype, "bias"), tirx.const(0, conv.dtype)
    relu = te.compute(
        conv.shape, lambda n, f, y, x: te.max(conv[n, f, y, x] + bias[f], zero), "relu"
    )
    return [*inputs, bias, relu]


@workload(1, 56, 56, 144, 3, 1, 1)
def depthwise_conv2d(
    N: int,
    H: int,
    W: int,
    C: int,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    dtype: str = "float32",
) -> Tensors:
    """A convolution of each channel of NCHW data with its own weights."""
    data = te.placeholder((N, C, H, W), dtype, "data")
    weight = te.placeholder((C, kernel, kernel), dtype, "weight")
    padded = _padded(data, padding, tirx.const(0, dtype))
    r, s = axis(kernel, "ry"), axis(kernel, "rx")

    def element(n: tirx.Var, c: tirx.Var, y: tirx.Var, x: tirx.Var) -> tirx.Expr:
        pixel = padded[n, c, y * stride + r, x * stride + s]
        return te.sum(_wide(pixel) * _wide(weight[c, r, s]), [r, s])

    return [data, weight, te.compute((N, C, *_windows(padded, kernel, stride)), element, "conv")]


@workload(1, 112, 112, 64, 3, 2, 1)
def pooling(
    N: int,
    H: int,
    W: int,
    C: int,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    mode: str = "max",
    dtype: str = "float32",
) -> Tensors:
    """The "max" or the "avg" of each window of NCHW data. An average counts the padding."""
    if mode not in ("max", "avg") or (mode == "avg" and not is_float(dtype)):
        raise DefinitionError(f"The mode of pooling is 'max' or, for floats, 'avg', not {mode!r}.")
    data = te.placeholder((N, C, H, W), dtype, "data")
    r, s = axis(kernel, "ry"), axis(kernel, "rx")
    padded = _padded(data, padding, te.min_value(dtype) if mode == "max" else tirx.const(0, dtype))
    shape, reduce = (N, C, *_windows(padded, kernel, stride)), te.max if mode == "max" else te.sum
    pool = te.compute(
        shape,
        lambda n, c, y, x: reduce(padded[n, c, y * stride + r, x * stride + s], axis=[r, s]),
        "pool",
    )
    if mode == "max":
        return [data, pool]
    share = tirx.const(1 / kernel**2, dtype)
    return [data, te.compute(shape, lambda n, c, y, x: pool[n, c, y, x] * share, "average")]


@workload(1024, 1024, floats_only=True)
def softmax(N: int, M: int, dtype: str = "float32") -> Tensors:
    """The softmax of each of N rows."""
    x, k, r = te.placeholder((N, M), dtype, "X"), axis(M, "k"), axis(M, "r")
    peak = te.compute((N,), lambda i: te.max(x[i, k], axis=k), "peak")
    power = te.compute((N, M), lambda i, j: te.exp(x[i, j] - peak[i]), "power")
    total = te.compute((N,), lambda i: te.sum(power[i, r], r), "total")
    return [x, te.compute((N, M), lambda i, j: power[i, j] / total[i], "Y")]


@workload(512, 768, floats_only=True)
def layer_norm(N: int, M: int, dtype: str = "float32") -> Tensors:
    """Each of N rows normalised (epsilon 1e-5), then scaled and shifted."""
    x, k, r = te.placeholder((N, M), dtype, "X"), axis(M, "k"), axis(M, "r")
    gamma, beta = te.placeholder((M,), dtype, "gamma"), te.placeholder((M,), dtype, "beta")
    share, epsilon, one = reciprocal(M, dtype), tirx.const(1e-5, dtype), tirx.const(1, dtype)
    total = te.compute((N,), lambda i: te.sum(x[i, k], k), "total")
    centred = te.compute((N, M), lambda i, j: x[i, j] - total[i] * share, "centred")
    squares = te.compute((N,), lambda i: te.sum(centred[i, r] * centred[i, r], r), "squares")
    scale = te.compute((N,), lambda i: one / te.sqrt(squares[i] * share + epsilon), "scale")
    y = te.compute((N, M), lambda i, j: centred[i, j] * scale[i] * gamma[j] + beta[j], "Y")
    return [x, gamma, beta, y]


def _attention(H: int, T: int, D: int, dtype: str, is_causal: bool) -> Tensors:
    q, k, v = (te.placeholder((H, T, D), dtype, name) for name in "QKV")
    d, p, r, s = axis(D, "d"), axis(T, "p"), axis(T, "r"), axis(T, "s")
    square, scale = (H, T, T), tirx.const(D**-0.5, dtype)
    dots = te.compute(square, lambda h, i, j: te.sum(q[h, i, d] * k[h, j, d], d), "dots")

    def score(h: tirx.Var, i: tirx.Var, j: tirx.Var) -> tirx.Expr:
        scaled = dots[h, i, j] * scale
        return tirx.Select(j <= i, scaled, tirx.const(-math.inf, dtype)) if is_causal else scaled

    scores = te.compute(square, score, "scores")
    peak = te.compute((H, T), lambda h, i: te.max(scores[h, i, p], axis=p), "peak")
    power = te.compute(square, lambda h, i, j: te.exp(scores[h, i, j] - peak[h, i]), "power")
    total = te.compute((H, T), lambda h, i: te.sum(power[h, i, r], r), "total")
    mixed = te.compute((H, T, D), lambda h, i, j: te.sum(power[h, i, s] * v[h, s, j], s), "mixed")
    return [q, k, v, te.compute((H, T, D), lambda h, i, j: mixed[h, i, j] / total[h, i], "Y")]


@workload(12, 128, 64, floats_only=True)
def attention(H: int, T: int, D: int, dtype: str = "float32") -> Tensors:
    """softmax(Q·Kᵀ/√D)·V for H heads, each of T positions that are D wide."""
    return _attention(H, T, D, dtype, is_causal=False)


@workload(12, 2048, 64, floats_only=True)
def causal_attention(H: int, T: int, D: int, dtype: str = "float32") -> Tensors:
    """`attention`, in which no position sees a later one."""
    return _attention(H, T, D, dtype, is_causal=True)


@workload(1024, 1024)
def row_reduce(N: int, M: int, dtype: str = "float32") -> Tensors:
    """The sum of each of N rows."""
    x, k = te.placeholder((N, M), dtype, "X"), axis(M, "k")
    return [x, te.compute((N,), lambda i: te.sum(_wide(x[i, k]), k), "Y")]


@workload(1 << 20)
def zero_rank_reduce(N: int, dtype: str = "float32") -> Tensors:
    """The sum of N numbers, as a tensor of rank 0."""
    a, k = te.placeholder((N,), dtype, "A"), axis(N, "k")
    return [a, te.compute((), lambda: te.sum(_wide(a[k]), k), "B")]


@workload(128)
def zero_rank_compute(N: int, dtype: str = "float32") -> Tensors:
    """The first of N numbers, as a tensor of rank 0."""
    a = te.placeholder((N,), dtype, "A")
    return [a, te.compute((), lambda: a[0], "B")]
