"""Reductions, scans, softmax and norms.

A converter keeps the reduced dimensions whatever `keepdim` says, and takes its type from the
result whatever `dtype` says.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from tvm import relax

from searchpolicy.graph.frontends.ops.formulas import called
from searchpolicy.graph.frontends.ops.scalars import Scalar, working_type
from searchpolicy.graph.frontends.ops.scans import running_sum
from searchpolicy.graph.frontends.ops.values import Operator, Value, emit, mapped
from searchpolicy.ir.definition.dims import Dim, fixed, product

from .call import (
    Call,
    Constant,
    Converters,
    Ints,
    Results,
    at_least_1d,
    cast,
    number,
    widened,
    with_axis,
)

converts = Converters()
Dims = Ints | int | None  # None and an empty list both stand for all.
Type: TypeAlias = torch.dtype | None
Weight = Value | None
_FOLDS = {"sum": "sum", "mean": "mean", "prod": "prod", "amax": "max", "amin": "min"}


def _reduced(operator: Operator, x: Value, dims: Dims) -> Value:
    """Reduce in the working type."""
    x = widened(at_least_1d(x))
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return x.reduced(operator, sorted({*map(x.axis, listed)}))


@converts(*_FOLDS)
def _fold(
    op: Call, x: Value, dims: Dims = None, keepdim: bool = False, dtype: Type = None
) -> Value:
    return _reduced(getattr(relax.op, _FOLDS[op.name]), cast(x, op.dtype), dims)


@converts("any")
def _any(op: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    x = cast(x, "bool")
    return x if dims == [] else _reduced(relax.op.max, x, dims)


@converts("argmax", "argmin")
def _position(op: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    x, axis = with_axis(x, dim)
    return emit(relax.op.argmax if "max" in op.name else relax.op.argmin, widened(x), axis, True)


@converts("max", "min")
def _extreme(op: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value | Results:
    value = partial(_reduced, getattr(relax.op, op.name), x, dim)
    return value() if dim is None else [value, partial(_position, op, x, dim)]


def _variance(x: Value, dims: Dims, correction: float | None) -> Value:
    variance = _reduced(relax.op.variance, x, dims)
    pairs = zip(at_least_1d(x).shape, variance.shape, strict=True)
    count, lost = (
        product(n for n, kept in pairs if kept == 1),
        1 if correction is None else correction,
    )
    if isinstance(count, Dim):
        return mapped(
            "var", lambda v: v * (v.like(count) / (v.like(count) - lost).maximum(0)), variance
        )
    left = max(count - lost, 0)
    if left == count:
        return variance
    factor = number(count / left if left else math.inf, variance.dtype)
    return mapped("var", Scalar.__mul__, variance, factor)


@converts("var", "std", "var_mean", "std_mean")
def _spread(
    op: Call, x: Value, dims: Dims = None, correction: float | None = 1, keepdim: bool = False
) -> Value | Results:
    def spread() -> Value:
        if op.name.startswith("var"):
            return _variance(x, dims, correction)
        # The variance may be too large for float32 where its root is not.
        return mapped("std", called("sqrt"), _variance(cast(x, "float64"), dims, correction))

    return [spread, partial(_reduced, relax.op.mean, x, dims)] if "mean" in op.name else spread()


@converts("linalg_vector_norm")
def _vector_norm(
    op: Call, x: Value, p: float = 2, dims: Dims = None, keepdim: bool = False, dtype: Type = None
) -> Value:
    working = working_type(op.dtype)
    if math.isinf(p) or p == 1 or (p != 0 and x.size == math.prod(op.shape)):
        fold = {math.inf: relax.op.max, -math.inf: relax.op.min}.get(p, relax.op.sum)
        return _reduced(fold, mapped(op.name, lambda x: abs(x.to(working)), x), dims)

    def term(x: Scalar, power: Scalar) -> Scalar:
        x = x.to(working)
        if p == 0:
            return x.differs(0).to(working)
        return x * x if p == 2 else abs(x).call("pow", power)

    total = _reduced(relax.op.sum, mapped(op.name, term, x, number(p, working)), dims)
    if p == 0:
        return total
    if p == 2:
        return mapped(op.name, called("sqrt"), total)
    return mapped(op.name, called("pow"), total, number(1 / p, working))


@converts("cumsum", "cumprod")
def _scan(op: Call, x: Value, dim: int, dtype: Type = None) -> Value:
    running = "float64" if op.dtype == "float32" else working_type(op.dtype)  # As torch's is.
    x, axis = with_axis(x, dim)
    x = cast(cast(x, op.dtype), running)
    return running_sum(x, axis) if x.varies else emit(getattr(relax.op, op.name), x, axis, running)


@converts("_softmax", "_log_softmax")
def _softmax(op: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    x, axis = with_axis(x, dim)
    return emit(getattr(relax.op.nn, op.name), widened(x), axis)


def _affine(x: Value, shape: Ints, *given: Weight) -> list[Value]:
    """A norm's weight and bias, which Relax cannot do without."""
    neutral = (Constant(torch.full([*map(fixed, shape)], value)) for value in (1.0, 0.0))
    return [cast(a or b, x.dtype) for a, b in zip(given, neutral, strict=True)]


def _with_statistics(op: Call, y: Value, rows: Callable[[], Value], eps: float) -> Results:
    """A norm's result, and the mean and the inverse deviation of each row."""

    def inverse_deviation() -> Value:
        variance = _reduced(relax.op.variance, rows(), -1)
        return mapped(op.name, lambda v: 1 / (v + eps).call("sqrt"), variance)

    return [lambda: y, lambda: _reduced(relax.op.mean, rows(), -1), inverse_deviation]


@converts("native_layer_norm")
def _layer_norm(
    op: Call, x: Value, shape: Ints, weight: Weight, bias: Weight, eps: float
) -> Results:
    x, axes = widened(x), [*range(x.rank - len(shape), x.rank)]
    y = emit(relax.op.nn.layer_norm, x, *_affine(x, shape, weight, bias), axes, eps)
    return _with_statistics(
        op, y, partial(x.reshape, (product(x.shape[: axes[0]]), product(shape))), eps
    )


@converts("native_group_norm")
def _group_norm(
    op: Call,
    x: Value,
    weight: Weight,
    bias: Weight,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Results:
    x = widened(x if x.rank > 2 else x.reshape((batch, channels, 1)))
    affine, axes = _affine(x, [channels], weight, bias), [*range(2, x.rank)]
    y = emit(relax.op.nn.group_norm, x, *affine, groups, 1, axes, eps)
    rows = partial(x.reshape, (batch * groups, channels // groups * area))
    return _with_statistics(op, y, rows, eps)
