"""Interpolation, one dimension after another.

The modes differ in how they place and round their taps, and some even with the sizes. So the taps
are not worked out here: they are read off what the operator itself makes of a few test signals.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import torch
from tvm import te, tirx

from searchpolicy.graph.frontends.ops.scalars import Scalar
from searchpolicy.graph.frontends.ops.sizes import any_varies
from searchpolicy.graph.frontends.ops.stages import Index, reduce_axis, replaced
from searchpolicy.graph.frontends.ops.values import Value, stage
from searchpolicy.ir.definition.dims import NotFixed, fixed

from .call import Call, Constant, Converters, Ints, widened

# From signals along one dimension, one in each row, to what the operator makes of them.
Probe = Callable[[torch.Tensor], torch.Tensor]
Tap = tuple[int, float]  # A place in the signal, and its weight.
_WIDEST_FILTER = 6  # In elements, before antialiasing stretches it.


def _nearest(op: Call, x: Value, dim: int, probe: Probe, dtype: torch.dtype) -> Value:
    sources = probe(torch.arange(x.shape[dim], dtype=dtype)[None])[0].long()
    times = max(len(sources) // x.shape[dim], 1)
    if torch.equal(sources, torch.arange(len(sources)) // times):
        shape = replaced(x.shape, dim, len(sources))
        return x.viewed(op.name, shape, lambda index: replaced(index, dim, index[dim] // times))
    return x.take(Constant(sources), dim)


def _taps(size: int, period: int, probe: Probe, dtype: torch.dtype) -> list[list[Tap]]:
    """The taps of each result.

    A comb with teeth further apart than a filter is wide meets each result at one place at most.
    """
    residues = torch.arange(period)[:, None]
    combs = torch.arange(size) % period == residues
    weights, of_nan, of_inf = (
        probe(torch.where(combs, tooth, 0).to(dtype)) for tooth in (1, math.nan, math.inf)
    )
    centres = probe(torch.arange(size, dtype=dtype)[None]).round().long()
    first = (centres - period // 2).clamp(0, size - period)
    places = first + (residues - first) % period
    taps: list[list[Tap]] = [[] for _ in range(weights.shape[1])]
    # At an edge a place is read twice. If an infinity there gives NaN, so does a weight of 0.
    for factors, is_read in (
        (weights, of_nan.isnan()),
        (0 * weights, of_inf.isnan() & (weights != 0)),
    ):
        columns = (is_read.nonzero()[:, 1], places[is_read], factors[is_read])
        for result, place, weight in zip(*(column.tolist() for column in columns), strict=True):
            taps[result].append((place, weight))
    return taps


def _lengthened(taps: list[Tap], count: int) -> list[Tap]:
    """Make up `count` taps by splitting the first, as a weight of 0 makes NaN of an infinity."""
    (place, weight), shares = taps[0], count - len(taps) + 1
    return sorted([(place, weight / shares)] * shares + taps[1:])


def _filtered(op: Call, x: Value, dim: int, probe: Probe, dtype: torch.dtype) -> Value:
    size, resized = fixed(x.shape[dim]), fixed(op.shape[dim])
    stretch = math.ceil(size / resized) if op.name.endswith("_aa") else 1
    taps = _taps(size, min(size, (_WIDEST_FILTER + 2) * stretch + 1), probe, dtype)
    if taps == [[(place, 1)] for place in range(size)]:
        return x
    count = max(map(len, taps))
    table = torch.tensor([_lengthened(row, count) for row in taps], dtype=torch.float64)
    places, weights = table.permute(2, 1, 0)

    def element(index: Index, data: te.Tensor, factors: te.Tensor) -> tirx.Expr:
        def term(tap: tirx.Expr) -> Scalar:
            value = Scalar(data(*replaced(index, dim, tap, index[dim])))
            return value * Scalar(factors(tap, index[dim]))

        if count <= _WIDEST_FILTER:
            return reduce(operator.add, map(term, range(count))).expr
        tap = reduce_axis(count)
        return te.sum(term(tap).expr, tap)

    picked = x.take(Constant(places.long()), dim)
    shape = replaced(x.shape, dim, resized)
    return stage(op.name, shape, element, picked, Constant(weights.to(dtype)))


def _resize(name: str, op: Call, x: Value, sizes: Ints, *settings: float | None) -> Value:
    """Resize. The `settings` are `align_corners`, which a nearest mode lacks, and the scales."""
    is_nearest, count = "nearest" in name, len(sizes)
    if not is_nearest and not x.is_float:
        raise ValueError("its rounding of integers is not supported. Convert them to floats")
    flags, scales = (settings[:0], settings) if is_nearest else (settings[:1], settings[1:])
    dtype = torch.float64 if x.dtype == "float64" else torch.float32
    function = getattr(torch.ops.aten, name).default

    def probe(axis: int, signals: torch.Tensor) -> torch.Tensor:
        # An infinity must be read only once in the other dimensions, so it is put in their middle.
        size, resized = (9, [3] * count) if signals.isinf().any() else (1, [*sizes])
        resized[axis], scale = sizes[axis], scales[axis] if axis < len(scales) else None

        def row(at: int) -> tuple[int | slice, ...]:
            return slice(None), 0, *(slice(None) if n == axis else at for n in range(count))

        image = signals.new_zeros(len(signals), 1, *replaced([size] * count, axis, signals.size(1)))
        image[row(size // 2)] = signals
        made = function(image, resized, *flags, *replaced([None] * count, axis, scale))
        return made[row(1 if size > 1 else 0)]

    if any_varies(*x.shape[2:], *sizes):
        raise NotFixed("in this mode, its sides may not vary")
    x = x if is_nearest else widened(x)
    for axis in reversed(range(count)):
        x = (_nearest if is_nearest else _filtered)(op, x, 2 + axis, partial(probe, axis), dtype)
    return x


_NAMES = (
    *(f"{mode}{n}d" for mode in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d",
    "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa",
)  # fmt: skip
converts = Converters({name: partial(_resize, name) for name in _NAMES})
