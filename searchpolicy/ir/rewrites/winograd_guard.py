"""Stages that find the tiles and the filters for which Winograd's result would be wrong.

It mixes all the inputs of a tile, and all the taps of a filter. So a NaN or a huge value would
reach outputs whose own terms do not hold it, and a sum that is exact would be rounded.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import (
    ZERO,
    Apply,
    Const,
    Expr,
    Load,
    Var,
    all_of,
    cast,
    compare,
)
from searchpolicy.ir.definition.graph import Op, Reducer

from .winograd_form import Convolution

# Magnitudes are compared by their bits, among which a NaN is the largest.
_FACTOR_OF_128 = 7 << 23
# Products of factors between these can neither overflow nor underflow.
_TINY_DATA, _TINY_WEIGHT, _HUGE = (Const(127 + power << 23) for power in (-40, -70, 50))
_FEW_BITS = 14  # Sums of whole numbers times weights that have no more may well be exact.
_TOTAL, _TERM = Var("total"), Var("term")
_LARGEST, _COUNT = (
    Reducer((_TOTAL,), (_TERM,), (Apply(kind, (_TOTAL, _TERM)),), (ZERO,))
    for kind in ("max", "add")
)


def _magnitude(value: Expr) -> Expr:
    return Apply("bitand", (Apply("tirx.reinterpret", (value,)), Const(2**31 - 1)))


def _any_of(*conditions: Expr) -> Expr:
    return reduce(lambda a, b: Apply("or", (a, b), "bool"), conditions)


def _is_far_below(size: Expr, peak: Expr) -> Expr:
    return compare("lt", size, Apply("sub", (peak, Const(_FACTOR_OF_128))))


def _is_unsafe(peak: Expr, tiny: Expr, *faults: Expr) -> Expr:
    """1 if there is a fault or the peak is extreme, unless all values are 0."""
    is_bad = _any_of(compare("lt", peak, tiny), compare("lt", _HUGE, peak), *faults)
    return cast(all_of([compare("lt", ZERO, peak), is_bad]), "int32")


def _at(op: Op, *indices: Expr) -> Load:
    return Load(op.outputs[0], indices)


def _copies(axes: Sequence[Var]) -> list[Var]:
    return [replace(axis) for axis in axes]


def tile_guards(conv: Convolution, tile: Sequence[int], data: Op) -> list[Op]:
    """The last is 1 for each tile that holds a value far above all those of one of its pixels.

    A pixel of zeros may be padding, so it counts only in the middle of an output's window.
    `data` has the axes batch, channel block, rows and channel.
    """
    *batch, block, lane = _copies([*data.axes[: len(conv.batch) + 1], data.axes[-1]])
    rows = _copies(data.axes[len(batch) + 1 : -1])
    size = _magnitude(_at(data, *batch, block, *rows, lane))
    pixels = Op.compute("pixel_peak", [*batch, *rows], size, [block, lane], _LARGEST)

    def over_tiles() -> tuple[list[Var], list[Var], Load]:
        tiles = [Var(r.name, -(-r.extent // m)) for r, m in zip(conv.rows, tile, strict=True)]
        inside = [Var(r.name, m + r.extent - 1) for r, m in zip(conv.taps, tile, strict=True)]
        at = (Affine.of(t) * m + Affine.of(k) for t, m, k in zip(tiles, tile, inside, strict=True))
        outer = _copies(batch)
        return [*outer, *tiles], inside, _at(pixels, *outer, *(index.expr() for index in at))

    axes, inside, pixel = over_tiles()
    peaks = Op.compute("tile_peak", axes, pixel, inside, _LARGEST)

    axes, inside, pixel = over_tiles()
    is_middle = []
    for k, at, m, row in zip(inside, pixel.indices[len(batch) :], tile, conv.rows, strict=True):
        first = (k.extent - m + 1) // 2
        is_middle += [compare("le", Const(first), k), compare("lt", k, Const(first + m))]
        is_middle += [compare("lt", at, Const(first + row.extent))]
    counts, peak = _any_of(compare("lt", ZERO, pixel), all_of(is_middle)), _at(peaks, *axes)
    fault = _is_unsafe(peak, _TINY_DATA, all_of([counts, _is_far_below(pixel, peak)]))
    return [pixels, peaks, Op.compute("tile_is_unsafe", axes, fault, inside, _LARGEST)]


def filter_guards(taps: Op, total: Reducer | None) -> list[Op]:
    """The last gives each panel's `total` of filters that have outliers, or may sum exactly.

    `taps` has the axes panel, channel, taps and filter. A filter's largest weights are outliers if
    over three quarters of those that are not 0 lie far below them.
    """

    def over_terms() -> tuple[list[Var], list[Var], Load]:
        panel, *terms, lane = axes = _copies(taps.axes)
        return [panel, lane], terms, _at(taps, *axes)

    axes, terms, weight = over_terms()
    peaks = Op.compute("filter_peak", axes, _magnitude(weight), terms, _LARGEST)

    axes, terms, weight = over_terms()
    size = _magnitude(weight)
    low = Apply("select", (compare("lt", ZERO, size), Const(-1), ZERO))
    vote = Apply("select", (_is_far_below(size, _at(peaks, *axes)), low, Const(3)))
    crowds = Op.compute("filter_crowd", axes, vote, terms, _COUNT)

    axes, terms, weight = over_terms()
    whole = Const(127 + _FEW_BITS - 1 << 23)  # From this peak on, only fractions are lost.
    peak = Apply("tirx.reinterpret", (Apply("min", (_at(peaks, *axes), whole)),), "float32")
    shift = Apply("mul", (peak, Const(2.0 ** (24 - _FEW_BITS), "float32")), "float32")
    size = Apply("tirx.fabs", (weight,), "float32")
    rounded = Apply("sub", (Apply("add", (size, shift), "float32"), shift), "float32")
    lost = _magnitude(Apply("sub", (rounded, size), "float32"))
    tails = Op.compute("filter_tail", axes, lost, terms, _LARGEST)

    axes = over_terms()[0]
    faults = compare("lt", _at(crowds, *axes), ZERO), compare("eq", _at(tails, *axes), ZERO)
    fault = cast(
        _is_unsafe(_at(peaks, *axes), _TINY_WEIGHT, *faults), weight.dtype
    )  # A pack has one type.
    return [peaks, crowds, tails, Op.compute("panel_faults", axes[:1], fault, axes[1:], total)]
