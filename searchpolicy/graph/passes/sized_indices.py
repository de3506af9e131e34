"""Simplify indices that divide by a size that varies, as those of a reshape do.

(b*T + t) // T   ->   b           if t runs over T
(b*T + t) % T    ->   t
"""

from __future__ import annotations

from math import prod

from searchpolicy.ir.definition.dims import (
    Dim,
    Extent,
    NotFixed,
    as_expr,
    as_extent,
    dim_of,
    limits,
    long_division,
    terms_of,
)
from searchpolicy.ir.definition.expr import Expr, Size, Var, cast, is_op, is_sized, rewrite


def _highest(index: Extent) -> Extent:
    """The index with each axis where it makes its term largest. What it cannot tell, it leaves."""
    total: Extent = 0
    for monomial, factor in terms_of(index).items():
        axes = [a for a in monomial if isinstance(a, Var) and not isinstance(a, Size)]
        others = prod(Dim.of_atom(atom) for atom in monomial if atom not in axes)
        low, high = limits(factor * others)
        if axes and low >= 0:
            total += factor * others * prod(dim_of(axis) - 1 for axis in axes)
        elif not axes or high > 0:
            total += factor * prod(map(Dim.of_atom, monomial))
    return total


def is_below(index: Extent, end: Extent) -> bool:
    """Whether an index can be shown to stay from 0 up to `end`, as its axes run."""
    return limits(-_highest(-index))[0] >= 0 and limits(end - _highest(index))[0] > 0


def _simplified(node: Expr) -> Expr:
    if not is_op(node, "floordiv", "floormod") or not is_sized(node.args[1]):
        return node
    try:
        value, divisor = map(as_extent, node.args)
    except NotFixed:
        return node
    for quotient, rest in ((0, value), long_division(value, divisor)):
        if is_below(rest, divisor):
            return cast(as_expr(quotient if node.op == "floordiv" else rest), node.dtype)
    return node


def without_needless_divisions(index: Expr) -> Expr:
    return rewrite(index, _simplified)
