"""The three linear maps of Winograd's F(m, r), written out with their common sums shared."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from searchpolicy.ir.definition.expr import Apply, Const, Expr, Var, compare

# By the number of products. The last is at infinity. Pairs of opposite points share their sums.
_POINTS = {3: (0, 1), 4: (0, 1, -1), 5: (0, 1, -1, 2), 6: (0, 0.625, -0.625, 1.5, -1.5)}
MOST_PRODUCTS = max(_POINTS)

_Term = tuple[float, Expr]


def _sum(terms: Sequence[_Term]) -> _Term:
    """The sum, as a factor and what it multiplies, in one instruction for each further term."""
    lead = max(range(len(terms)), key=lambda n: (terms[n][0] == 1, n))
    scale, total = terms[lead]
    for factor, value in (*terms[:lead], *terms[lead + 1 :]):
        if abs(ratio := factor / scale) == 1:
            total = Apply("add" if ratio > 0 else "sub", (total, value), "float32")
        else:
            total = Apply("tirx.fma", (value, Const(ratio, "float32"), total), "float32")
    return scale, total


@dataclass(frozen=True, eq=False)
class LinearMap:
    """A matrix. The columns of a group are summed first, as several rows have that sum."""

    matrix: np.ndarray
    groups: tuple[float, ...]  # For each column.

    def _row(self, row: np.ndarray, values: Sequence[Expr]) -> Expr:
        groups: dict[float, list[_Term]] = {}
        for column in map(int, np.flatnonzero(row)):
            groups.setdefault(self.groups[column], []).append((float(row[column]), values[column]))
        scale, total = _sum([*map(_sum, groups.values())])
        return total if scale == 1 else Apply("mul", (total, Const(scale, "float32")), "float32")

    def result(self, number: Var, values: Sequence[Expr]) -> Expr:
        """That element of the product with `values`. It has a case for each, to be unrolled."""
        *cases, chosen = (self._row(row, values) for row in self.matrix)
        for n, case in reversed([*enumerate(cases)]):
            chosen = Apply("select", (compare("eq", number, Const(n)), case, chosen), "float32")
        return chosen


@dataclass(frozen=True)
class Transforms:
    """A tile of results is `results @ ((weights @ taps) * (data @ inputs))`."""

    data: LinearMap
    weights: LinearMap
    results: LinearMap


def _by_parity(matrix: np.ndarray) -> LinearMap:
    return LinearMap(matrix, tuple(n % 2 for n in range(matrix.shape[1])))


@cache
def transforms(tile: int, taps: int) -> Transforms:
    """Toom and Cook's, from two polynomials' values at points. A tile of 1 is the direct sum."""
    if tile == 1:
        same = _by_parity(np.eye(taps))
        return Transforms(same, same, _by_parity(np.ones((1, taps))))
    points = np.array(_POINTS[tile + taps - 1], float)

    def values(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    others = [np.delete(points, n) for n in range(len(points))]
    data = np.array([*(np.append(np.poly(o)[::-1], 0) for o in others), np.poly(points)[::-1]])
    scales = np.array([*(np.prod(p - o) for p, o in zip(points, others, strict=True)), 1])
    results = LinearMap(values(tile).T, (*np.abs(points), np.inf))
    return Transforms(_by_parity(data), _by_parity(values(taps) / scales[:, None]), results)
