"""Convolutions and pools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np
from tvm import te, tirx

from searchpolicy.graph.frontends.ops.phases import convolve_by_phases, has_phases
from searchpolicy.graph.frontends.ops.quantised import convolve_any
from searchpolicy.graph.frontends.ops.scalars import Scalar, constant, lowest, select
from searchpolicy.graph.frontends.ops.sizes import as_index
from searchpolicy.graph.frontends.ops.stages import Index, reduce_axis
from searchpolicy.graph.frontends.ops.values import Value, layer, stage
from searchpolicy.graph.frontends.ops.windows import (
    Tap,
    Window,
    Windows,
    divisors,
    pad_for,
    pool,
    total,
)
from searchpolicy.ir.definition.dims import Extent, fixed, least, limits, most, product
from searchpolicy.support.errors import DefinitionError

from .elementwise import power
from .node import Converters, Node, Operand, widening
from .reductions import lp_norm

converts = Converters()


def _as_given(node: Node, kernel: Sequence[Extent]) -> list[Window]:
    """The windows as the attributes give them, with no count and no automatic padding yet."""
    sizes = node[0].shape[2:]
    strides, dilations = (node.get(name) or [1] * len(sizes) for name in ("strides", "dilations"))
    is_padded = node.get("pads") and node.get("auto_pad") != "VALID"
    pads = node.get("pads") if is_padded else [0] * 2 * len(sizes)
    return [
        Window(size, 0, taps, strides[n], dilations[n], pads[n], pads[n + len(sizes)])
        for n, (size, taps) in enumerate(zip(sizes, kernel, strict=True))
    ]


def _split_padding(node: Node, window: Window, padding: Extent) -> Window:
    before = padding // 2 if node.get("auto_pad") == "SAME_UPPER" else padding - padding // 2
    return replace(window, before=before, after=padding - before)


def windows_of(node: Node, kernel: Sequence[Extent] = ()) -> list[Window]:
    found = []
    for w in _as_given(node, kernel or node.get("kernel_shape")):
        if node.get("auto_pad").startswith("SAME"):
            last = (w.size - 1) // w.stride * w.stride
            w = _split_padding(node, w, most(last + w.span - w.size, 0))
        room = w.before + w.size + w.after - w.span
        steps = room // w.stride
        if node.get("ceil_mode"):  # One more window, unless it would start beyond the axis.
            steps = most(steps, least(-(-room // w.stride), (w.before + w.size - 1) // w.stride))
        if limits(steps)[0] < 0:
            words = f"its window of {w.span} is longer than its padded input"
            raise DefinitionError(f"{words}, of {w.size}, may be" if w.varies else words)
        found.append(replace(w, count=steps + 1))
    return found


def _with_bias(node: Node, y: Value) -> Value:
    return y + node[2].widened().along(1, y.rank) if node.optional(2) else y


@converts("Conv")
def convolution(node: Node) -> Value:
    windows = windows_of(node, node[1].shape[2:])
    return _with_bias(node, convolve_any(node[0], node[1], windows, node.get("group")))


def _spread_windows(node: Node) -> list[Window]:
    """The windows of a plain convolution, over the input with `stride` - 1 zeros between."""
    found, rank = [], node[0].rank - 2
    for axis, w in enumerate(_as_given(node, node[1].shape[2:])):
        full = (w.size - 1) * w.stride + w.span + node.get("output_padding", [0] * rank)[axis]
        if "output_shape" in node.attributes:
            extra = full - node.get("output_shape")[axis - rank]
            w = _split_padding(node, w, extra) if extra > 0 else replace(w, before=0, after=extra)
        elif node.get("auto_pad").startswith("SAME"):
            w = _split_padding(node, w, most(full - w.size * w.stride, 0))
        found.append(replace(w, count=full - w.before - w.after, before=w.span - 1 - w.before))
    return found


@converts("ConvTranspose", via=widening)
def _transposed_convolution(node: Node) -> Value:
    x, weights, windows, groups = node[0], node[1], _spread_windows(node), node.get("group")
    cropped = [replace(w, before=w.span - 1 - w.before) for w in windows]
    if weights.data is not None and has_phases(weights.data, cropped):
        return _with_bias(node, convolve_by_phases(x, weights.data, cropped, groups))
    inputs, outputs = fixed(x.shape[1]) // groups, fixed(weights.shape[1])
    zero = constant(0, x.dtype).expr
    is_finite = weights.data is not None and np.isfinite(weights.data).all()

    def is_given(at: Index) -> tirx.Expr:
        tests = []
        for i, w in zip(at, windows, strict=True):
            first, last = fixed(w.before), as_index(w.before + (w.size - 1) * w.stride)
            tests += [i >= first, i <= last, ((i - first) % w.stride).equal(0)]
        return tirx.all(*tests)

    def spread(at: Index, source: te.Tensor) -> tirx.Expr:
        places = ((i - fixed(w.before)) // w.stride for i, w in zip(at[2:], windows, strict=True))
        return tirx.if_then_else(is_given(at[2:]), source(*at[:2], *places), zero)

    def element(at: Index, source: te.Tensor, weight: te.Tensor) -> tirx.Expr:
        channel, taps = reduce_axis(inputs), [reduce_axis(w.taps) for w in windows]
        group, output = (at[1] // outputs, at[1] % outputs) if groups > 1 else (0, at[1])
        places = [i + k * w.dilation for i, k, w in zip(at[2:], taps, windows, strict=True)]
        mirrored = (fixed(w.taps) - 1 - k for k, w in zip(taps, windows, strict=True))
        factor = weight(group * inputs + channel, output, *mirrored)
        if not is_finite:  # An infinite weight must not meet the zeros.
            factor = tirx.Select(is_given(places), factor, zero)
        return te.sum(source(at[0], group * inputs + channel, *places) * factor, [channel, *taps])

    spaced = [*x.shape[:2], *(w.count + w.span - 1 for w in windows)]
    shape = [x.shape[0], groups * outputs, *(w.count for w in windows)]
    name = f"conv{len(windows)}d_transpose"
    return _with_bias(node, stage(name, shape, element, stage("pad", spaced, spread, x), weights))


def _pooled(
    name: str, x: Value, windows: Windows, fold: Callable[[Tap], tirx.Expr], fill: float = 0
) -> Value:
    name = f"{name}{len(windows)}d"
    return layer(name, partial(pool, name, windows, fold, fill), _padded(x, windows, fill))


def _padded(x: Value, windows: Windows, fill: float) -> Value:
    is_padded = any(w.before or most(w.after, 0) or w.overhang for w in windows)
    return layer("pad", partial(pad_for, windows, fill), x) if is_padded else x


def _places_of(tops: Value, x: Value, windows: Windows, by_columns: bool) -> Value:
    """For each window, the position in all of `x` of the first element that is its maximum."""
    sizes = [*map(fixed, x.shape[2:])]
    plane = prod(sizes)

    def first(top: te.Tensor, tap: Tap) -> tirx.Expr:
        position, is_top = 0, tap.value >= Scalar(top(*tap.result))
        is_top = is_top | tap.value.is_nan if x.is_float else is_top
        for place, size, w in zip(tap.places, sizes, windows, strict=True):
            before = fixed(w.before)
            position, padded = position * size + place, place + before
            is_top = is_top & Scalar(padded >= before) & Scalar(padded < before + size)
        return te.min(select(is_top, Scalar(position), plane).expr, tap.axes)

    def firsts(padded: te.Tensor, top: te.Tensor) -> te.Tensor:
        return pool("argmax_pool", windows, partial(first, top), 0, padded)

    def overall(at: Index, firsts: te.Tensor) -> tirx.Expr:
        position = firsts(*at)
        if by_columns:
            digits = (position // prod(sizes[n + 1 :]) % size for n, size in enumerate(sizes))
            position = sum(digit * prod(sizes[:n]) for n, digit in enumerate(digits))
        return (at[0] * as_index(x.shape[1]) + at[1]) * plane + position

    within = layer("argmax_pool", firsts, _padded(x, windows, 0), tops)
    return stage("positions", tops.shape, overall, within)


@converts("MaxPool", via=widening)
def _max_pool(node: Node) -> tuple[Operand, ...]:
    x, windows = node[0], windows_of(node)
    fill = lowest(x.dtype)
    tops = _pooled("max_pool", x, windows, lambda tap: te.max(tap.value.expr, tap.axes), fill)
    return tops, _places_of(tops, x, windows, node.get("storage_order")) if node.wants(1) else None


@converts("AveragePool", via=widening)
def _average_pool(node: Node) -> Value:
    x, windows = node[0], windows_of(node)
    counts = divisors(windows, node.get("count_include_pad"), x.dtype)
    # The specification does not say whether what `ceil_mode` adds is padding. It is not in PyTorch
    # and ONNX Runtime. ONNX's tests say that it is, but only for a pool that PyTorch lacks.
    if node.get("count_include_pad") and any(w.dilation > 1 for w in windows):
        counts = x.like(product(w.taps for w in windows))
    return _pooled("avg_pool", x, windows, total) / counts


@converts("LpPool", via=widening)
def _lp_pool(node: Node) -> Value:
    return lp_norm(node[0], node.get("p"), lambda x: _pooled("lp_pool", x, windows_of(node), total))


@converts("LRN", via=widening)
def _local_response_norm(node: Node) -> Value:
    x, taps, channels = node[0], node.get("size"), node[0].shape[1]
    across = Window(channels, channels, taps, before=(taps - 1) // 2, after=taps // 2)
    sums = _pooled("lrn", x * x, [across, *(Window(n, n, 1) for n in x.shape[2:])], total)
    return x / power(sums * (node.get("alpha") / taps) + node.get("bias"), node.get("beta"))
