"""Convolutions and pools. How many windows there are is read off the result's shape."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from tvm import te, tirx

from searchpolicy.graph.frontends.ops.phases import convolve_by_phases, has_phases
from searchpolicy.graph.frontends.ops.scalars import Scalar, constant, lowest, select, working_type
from searchpolicy.graph.frontends.ops.sizes import any_varies, as_index
from searchpolicy.graph.frontends.ops.stages import Index
from searchpolicy.graph.frontends.ops.values import Value, layer, mapped, scalar, stage
from searchpolicy.graph.frontends.ops.windows import (
    Tap,
    Window,
    Windows,
    convolve,
    divisors,
    pad_for,
    pool,
    total,
)
from searchpolicy.ir.definition.dims import NotFixed, fixed, least, limits

from .arrays import as_array
from .call import Call, Constant, Converters, Ints, Results, widened
from .elementwise import pointwise

converts = Converters()
Sizes = Ints | int  # One for each spatial axis, or one for all.


def _windows(
    op: Call, x: Value, rank: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[Window]:
    for count in (count for count in op.shape[-rank:] if limits(count)[0] < 1):
        raise NotFixed(f"its input may be too small for it, as its result has the size {count}")
    settings = (kernel, stride or kernel, dilation, padding or 0, padding or 0)
    columns = (np.broadcast_to(setting, rank).tolist() for setting in settings)
    return [Window(*row) for row in zip(x.shape[-rank:], op.shape[-rank:], *columns, strict=True)]


def _spread_out(x: Value, windows: Windows) -> Value:
    """The input of the plain convolution that does a transposed one's work: `x` among zeros."""

    def element(at: Index, data: te.Tensor) -> tirx.Expr:
        places = [i - (w.span - 1 - w.before) for i, w in zip(at[2:], windows, strict=True)]
        tests = []
        for place, w in zip(places, windows, strict=True):
            tests += [place >= 0, place <= as_index((w.size - 1) * w.stride), place % w.stride < 1]
        read = data(*at[:2], *(i // w.stride for i, w in zip(places, windows, strict=True)))
        return tirx.if_then_else(tirx.all(*tests), read, tirx.const(0, x.dtype))

    return stage("dilate", (*x.shape[:2], *(w.count + w.span - 1 for w in windows)), element, x)


def _turned(weight: Value, groups: int) -> Value:
    """The weights of the plain convolution that does a transposed one's work."""
    inputs, outputs, *taps = weight.shape

    def source(at: Index) -> Index:
        flipped = (n - 1 - i for n, i in zip(taps, at[2:], strict=True))
        return [at[0] // outputs * (inputs // groups) + at[1], at[0] % outputs, *flipped]

    return weight.viewed("convolution", (outputs * groups, inputs // groups, *taps), source)


@converts("convolution")
def _convolution(
    op: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    kernel = [*map(fixed, weight.shape[2:])]
    windows = _windows(op, x, x.rank - 2, kernel, stride, padding, dilation)
    if not transposed:
        result = convolve(x, weight, windows, groups)
    elif isinstance(weight, Constant) and has_phases(data := as_array(weight.tensor), windows):
        result = convolve_by_phases(x, data, windows, groups)
    else:
        plain = [replace(w, stride=1, before=0, after=0) for w in windows]
        result = convolve(_spread_out(x, windows), _turned(weight, groups), plain, groups)
    if not bias:
        return result
    return pointwise(op, operator.add, result, bias.flat().along(1, x.rank), common=result.dtype)


def _regular(op: Call, x: Value, *settings: Sizes) -> list[Window]:
    """A pool's windows, padded only as far as they reach."""
    windows = _windows(op, x, 3 if "3d" in op.name else 2, *settings)
    return [replace(w, after=least(w.after, w.overhang)) for w in windows]


def _adaptive(op: Call, x: Value) -> list[Window]:
    windows, rank = [], 3 if "3d" in op.name else 2
    for size, count in zip(x.shape[-rank:], op.shape[-rank:], strict=True):
        if any_varies(size, count):
            windows.append(Window(size, count, (size + count - 1) // count + 1, stride=0))
            continue
        loose = Window(size, count, taps=0, stride=0)
        taps = max(loose.end(n) - loose.start(n) for n in range(fixed(count)))
        windows.append(Window(size, count, taps, stride=0 if size % count else taps))
    return windows


def _pooled(
    windows: Windows, fold: Callable[[Tap], tirx.Expr], fill: float, x: te.Tensor
) -> te.Tensor:
    return pool("pool", windows, fold, fill, pad_for(windows, fill, x))


def _average(op: Call, x: Value, windows: Windows, counts: Value) -> Value:
    sums = layer(op.name, partial(_pooled, windows, total, 0), x)
    return mapped(op.name, lambda total, count: (total / count).to(op.dtype), sums, counts)


@converts("avg_pool2d", "avg_pool3d")
def _avg_pool(
    op: Call,
    x: Value,
    kernel: Ints,
    stride: Ints = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Value:
    windows = _regular(op, x, kernel, stride, padding, 1)
    dtype = working_type(x.dtype)
    counts = scalar(divisor, dtype) if divisor else divisors(windows, count_include_pad, dtype)
    return _average(op, x, windows, counts)


@converts("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_avg_pool(op: Call, x: Value, sizes: Ints) -> Value:
    windows = _adaptive(op, x)
    return _average(op, x, windows, divisors(windows, False, working_type(x.dtype)))


def _largest(tap: Tap) -> tirx.Expr:
    identity = tap.value.like(lowest(tap.value.dtype)).expr
    fold = te.comm_reducer(lambda a, b: tirx.Max(a, b), lambda _: identity, "max")
    return fold(tap.value.expr, tap.axes)


def _max_positions(x: Value, maxima: Value, windows: Windows) -> Value:
    """The position of the first element that has its window's maximum, or of the last NaN."""

    def rank(best: te.Tensor, tap: Tap) -> tirx.Expr:
        flat, is_hit = constant(0, "int64"), tap.value.equals(Scalar(best(*tap.result)))
        for at, w, n in zip(tap.places, windows, tap.result[-len(windows) :], strict=True):
            flat = flat * w.size + Scalar(at)
            is_hit &= Scalar(tirx.all(at >= 0, at < as_index(w.size), at < w.end(n)))
        ranked = select(tap.value.is_nan, flat + 1, select(is_hit, -flat, lowest("int64")))
        return _largest(replace(tap, value=ranked))

    def best_ranks(data: te.Tensor, best: te.Tensor) -> te.Tensor:
        return _pooled(windows, partial(rank, best), lowest(x.dtype), data)

    ranks = layer("max_positions", best_ranks, x, maxima)
    return mapped("max_positions", lambda rank: select(rank > 0, rank - 1, -rank), ranks)


def _maximum(op: Call, x: Value, windows: Windows) -> Results:
    x, name = widened(x), op.name.removesuffix("_with_indices")
    maxima = layer(name, partial(_pooled, windows, _largest, lowest(x.dtype)), x)
    return [lambda: maxima, partial(_max_positions, x, maxima, windows)]


@converts("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(
    op: Call,
    x: Value,
    kernel: Ints,
    stride: Ints = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Results:
    return _maximum(op, x, _regular(op, x, kernel, stride, padding, dilation))


@converts("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(op: Call, x: Value, sizes: Ints) -> Results:
    return _maximum(op, x, _adaptive(op, x))
