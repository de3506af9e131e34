"""Make a layer whose shapes vary into cases, each with a schedule for a part of the sizes' ranges.

One row wants other tiles and threads than a thousand do. So one size, that of the rows, is cut
into parts. Each case is tuned at a point in its part, and is lowered with edges that move.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from searchpolicy.graph.graph import Case, Layer, SizeCarrier
from searchpolicy.ir.definition.dims import Dim, Extent, on_arrays
from searchpolicy.ir.definition.expr import Size, Tensor, Var, free_vars
from searchpolicy.ir.definition.graph import Definition
from searchpolicy.ir.definition.sizing import SizeRange, Sizing, with_sizing
from searchpolicy.ir.definition.text import sized_hash
from searchpolicy.tasks.compute_dag import ComputeDAG

from .local_sizes import in_local_sizes
from .network import is_product

# Where each part ends, and the length that it is tuned at.
_ANY = 2**63
_PRODUCT_PARTS = {1: 1, 16: 12, 160: 96, _ANY: 384}
_OTHER_PARTS = {8: 4, _ANY: 128}
_LAYOUT_LENGTH = 96  # The case that is tuned nearest to this chooses the constants' layouts.
_FEW, _TYPICAL_FEW, _TYPICAL_LENGTH = 64, 2, 128  # A size with a low top is like a batch.
_MOST_POINTS, _DENSE = 100_000, {1: 400, 2: 100}


def _values(size: Size, dense: int) -> np.ndarray:
    """Some of a size's values: all the lowest, those round each part's end, and the highest."""
    low, high = size.start, size.start + size.extent - 1
    marks = [*_PRODUCT_PARTS, *_PRODUCT_PARTS.values(), *_OTHER_PARTS.values()]
    values = {*range(low, low + dense), *(2**n for n in range(31)), high - 1, high}
    values.update(mark + step for mark in marks for step in range(-1, 9))
    return np.array(sorted(value for value in values if low <= value <= high))


def _reachable(sizing: Sizing, meanings: Sequence[Extent]) -> np.ndarray:
    """Values that a layer's sizes have together in some call, a row for each, smallest first."""
    used = {var for dim in meanings if isinstance(dim, Dim) for var in dim.variables}
    sizes = [size for size in sizing.sizes.values() if size in used]
    choices = [_values(size, _DENSE.get(len(sizes), 20)) for size in sizes]
    if prod(map(len, choices)) <= _MOST_POINTS:
        columns = [grid.reshape(-1) for grid in np.meshgrid(*choices)]
    else:
        rng = np.random.default_rng(0)
        columns = [np.append(v[[0, -1]], rng.choice(v, _MOST_POINTS)) for v in choices]
    named = {each.name: np.full(len(columns[0]), each.low) for each in sizing.ranges}
    named |= {size.name: column for size, column in zip(sizes, columns, strict=True)}
    allowed = np.full(len(columns[0]), True)
    for names, cap in sizing.caps:
        allowed &= sum(named[name] for name in names) <= cap
    values: dict[Var, np.ndarray] = {size: named[size.name][allowed] for size in sizes}
    points = np.unique(np.column_stack([on_arrays(dim, values) for dim in meanings]), axis=0)
    return points[np.argsort(points.prod(1, float), kind="stable")]


def _rows_first(definition: Definition, sizes: Sequence[Size]) -> list[Size]:
    """The sizes, led by that of the result's innermost axis that varies, but for a last one."""
    axes = definition.ops[-1].axes
    bounds = [axis.bound for axis in (*axes[-1:], *axes[:-1]) if axis.bound]
    return sorted(sizes, key=lambda size: size not in free_vars(*bounds[-1:]))


def _tuning_point(points: np.ndarray, length: int) -> np.ndarray:
    """The point nearest to this `length` of the first size, with typical values of the others."""
    typical = np.where(points.max(0) <= _FEW, _TYPICAL_FEW, max(length, _TYPICAL_LENGTH))
    typical[0] = length
    gaps = np.abs(np.log(points / typical))
    return points[np.lexsort((gaps.sum(1), gaps[:, 0]))[0]]


def _cases(
    definition: Definition, ranges: Sequence[SizeRange], points: np.ndarray
) -> list[tuple[ComputeDAG, Case]]:
    whole, first = Sizing(tuple(ranges)), ranges[0]
    parts = _PRODUCT_PARTS if any(map(is_product, definition.ops)) else _OTHER_PARTS
    found, low = [], first.low
    for end, length in parts.items():
        high = first.high if first.high < 1.5 * end else end  # No case for a sliver.
        inside = points[(low <= points[:, 0]) & (points[:, 0] <= high)]
        if len(inside):
            high = first.high if high >= points[:, 0].max() else high
            point = dict(zip(whole.dims, map(int, _tuning_point(inside, length)), strict=True))
            found.append((whole.between(first.name, low, high), point, inside))
            low = high + 1
    dags = [ComputeDAG(with_sizing(definition, whole.at(point))) for _, point, _ in found]
    gaps = [abs(np.log(point[first.name] / _LAYOUT_LENGTH)) for _, point, _ in found]
    leader = dags[int(np.argmin(gaps))]
    return [
        (dag, Case(ComputeDAG(with_sizing(definition, sizing), sizing), inside, leader))
        for dag, (sizing, _, inside) in zip(dags, found, strict=True)
    ]


class CaseMaker:
    """Makes the cases of a model's layers, once for all layers that are alike."""

    def __init__(self, sizing: Sizing) -> None:
        self._sizing = sizing
        self._points: dict[tuple[Extent, ...], np.ndarray] = {}
        self._cases: dict[tuple[str, tuple[Extent, ...]], list[tuple[ComputeDAG, Case]]] = {}

    def layers(self, name: str, definition: Definition, arguments: Sequence[Tensor]) -> list[Layer]:
        local, meanings = in_local_sizes(name, definition)
        sizes = _rows_first(local, [*meanings])
        formulas = tuple(meanings[size] for size in sizes)
        if formulas not in self._points:
            self._points[formulas] = _reachable(self._sizing, formulas)
        if (key := (sized_hash(local), formulas)) not in self._cases:
            ranges = [SizeRange(s.name, s.start, s.start + s.extent - 1) for s in sizes]
            self._cases[key] = _cases(local, ranges, self._points[formulas])
        named: Mapping[str, Extent] = {size.name: meanings[size] for size in sizes}
        carriers = [SizeCarrier(t.name, (), t.dtype) for t in local.arguments[len(arguments) :]]
        cases = self._cases[key]
        return [
            Layer(
                f"{name}_to_{case.sizing.ranges[0].high}" if cases[1:] else name,
                dag,
                (*arguments, *carriers),
                case=case,
                sizes=named,
            )
            for dag, case in cases
        ]
