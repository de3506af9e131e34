"""Extents that follow from sizes that vary: as numbers, as torch's symbols, or as C."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from searchpolicy.ir.definition import dims
from searchpolicy.ir.definition.expr import Tensor

from .manifest import Extent, Formula

Operators = Mapping[str, Callable[[Any, Any], Any]]

ON_NUMBERS: Operators = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "min": min,
    "max": max,
}
IN_C: Operators = {
    "add": "({0} + {1})".format,
    "sub": "({0} - {1})".format,
    "mul": "({0} * {1})".format,
    "floordiv": "(({0} - (({0} % {1} + {1}) % {1})) / {1})".format,
    "floormod": "(({0} % {1} + {1}) % {1})".format,
    "min": "({0} < {1} ? {0} : {1})".format,
    "max": "({0} > {1} ? {0} : {1})".format,
}


def extents_of(tensor: Tensor) -> tuple[Extent, ...]:
    """A tensor's shape in terms of the sizes that vary, or nothing if it is fixed."""
    return tuple(map(as_formula, dims.dims_of(tensor))) if tensor.bounds else ()


def as_formula(extent: dims.Extent) -> Extent:
    """An extent as a manifest holds it."""

    def apply(op: Any, left: Extent, right: Extent) -> Extent:
        if op == "add" and isinstance(right, int) and right < 0:
            return Formula("sub", left, -right)
        return Formula(op, left, right)

    return dims.folded(extent, lambda number: number, lambda size: size.name, apply)


def evaluate(
    extents: Sequence[Extent], sizes: Mapping[str, object], operators: Operators = ON_NUMBERS
) -> tuple[Any, ...]:
    """Work out a shape. The `sizes` are whatever the `operators` take."""

    def value(extent: Extent) -> object:
        if isinstance(extent, Formula):
            return operators[extent.op](value(extent.left), value(extent.right))
        return sizes[extent] if isinstance(extent, str) else extent

    return tuple(map(value, extents))
