"""Tell a convolution by its form, whatever its layout."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from searchpolicy.ir.definition.affine import Affine, is_index
from searchpolicy.ir.definition.expr import Expr, Var, children, free_vars
from searchpolicy.ir.definition.graph import Op

_MOST_WINDOWS = 2  # Each axis that is transformed multiplies the rounding error.


@dataclass(frozen=True)
class Convolution:
    """`op[batch, filters, rows] += data[batch, channels, rows + taps] * weight[...]`.

    The weight depends on the filters, the channels and the taps. The axes may come in any order.
    """

    op: Op
    data: Expr
    weight: Expr
    rows: tuple[Var, ...]
    taps: tuple[Var, ...]
    filters: tuple[Var, ...]

    @property
    def batch(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.op.axes if axis not in (*self.rows, *self.filters))

    @property
    def channels(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.op.reduce_axes if axis not in self.taps)

    @property
    def channel_count(self) -> int:
        return prod(axis.extent for axis in self.channels)

    @property
    def filter_count(self) -> int:
        return prod(axis.extent for axis in self.filters)


def _only_as_sum(expr: Expr, row: Var, tap: Var) -> bool:
    """Whether `expr` depends on the two through `row + tap` alone."""
    if not is_index(expr):
        return all(_only_as_sum(part, row, tap) for part in children(expr))
    index = Affine.of(expr)
    is_linear = index.is_linear_in(row) and index.is_linear_in(tap)
    return is_linear and index.factor(row) == index.factor(tap)


def _with_factors(op: Op, data: Expr, weight: Expr) -> Convolution | None:
    in_data, in_weight = free_vars(data), free_vars(weight)
    filters = tuple(axis for axis in op.axes if axis in in_weight)
    windows = {
        row: tap
        for row in op.axes
        for tap in op.reduce_axes
        if row in in_data and tap in in_weight and min(row.extent, tap.extent) > 1
        if _only_as_sum(data, row, tap)
    }
    rows = (*windows,)[-_MOST_WINDOWS:]
    found = Convolution(op, data, weight, rows, tuple(map(windows.__getitem__, rows)), filters)
    is_plain = len({*found.taps}) == len(rows) and in_data.isdisjoint(filters)
    is_fixed = not any(axis.bound for axis in op.all_axes if axis not in found.batch)
    return found if rows and filters and found.channels and is_plain and is_fixed else None


def as_convolution(op: Op) -> Convolution | None:
    """The op as a float32 convolution with no stride or groups, in which only a batch may vary."""
    if not op.factors or op.init or op.lengths or op.outputs[0].dtype != "float32":
        return None
    return _with_factors(op, *op.factors) or _with_factors(op, *op.factors[::-1])
