"""Extents that follow from sizes that vary: as numbers, as torch's symbols, or as C."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from searchpolicy.ir.definition import dims
from searchpolicy.ir.definition.expr import Tensor
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.support.errors import DefinitionError

from .manifest import Argument, Cap, Extent, Formula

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
_SIGNS = {"add": " + ", "sub": " - ", "mul": "*", "floordiv": "//", "floormod": "%"}
TOLD = "+"  # In a Reading's formula, the dimension that is read. No size has this name.


def extents_of(tensor: Tensor) -> tuple[Extent, ...]:
    """A tensor's shape in terms of the sizes that vary, or nothing if it is fixed."""
    return tuple(map(as_formula, dims.dims_of(tensor))) if tensor.bounds else ()


def ranges_of(sizing: Sizing | None) -> dict[str, tuple[int, int]]:
    """The ranges of the sizes that vary, as a manifest holds them."""
    ranges = sizing.ranges if sizing else ()
    return {each.name: (each.low, each.high) for each in ranges if each.low < each.high}


def caps_of(sizing: Sizing | None) -> tuple[Cap, ...]:
    """The caps on two or more sizes. The range of a lone one obeys its cap."""
    sizes = sizing.sizes.values() if sizing else ()
    caps = dict.fromkeys(cap for size in sizes for cap in size.caps)
    return tuple(Cap(tuple(sorted(names)), most) for names, most in caps if len(names) > 1)


def as_formula(extent: dims.Extent) -> Extent:
    """An extent as a manifest holds it."""

    def apply(op: Any, left: Extent, right: Extent) -> Extent:
        if op == "add" and isinstance(right, int) and right < 0:
            return Formula("sub", left, -right)
        return Formula(op, left, right)

    return dims.folded(extent, lambda number: number, lambda size: size.name, apply)


def _value(extent: Extent, sizes: Mapping[str, object], operators: Operators) -> object:
    if isinstance(extent, Formula):
        left, right = _value(extent.left, sizes, operators), _value(extent.right, sizes, operators)
        return operators[extent.op](left, right)
    return sizes[extent] if isinstance(extent, str) else extent


def evaluate(
    extents: Sequence[Extent], sizes: Mapping[str, object], operators: Operators = ON_NUMBERS
) -> tuple[Any, ...]:
    """Work out a shape. The `sizes` are whatever the `operators` take."""
    return tuple([n if type(n) is int else _value(n, sizes, operators) for n in extents])


def formula_text(extent: Extent) -> str:
    """An extent as people write it, such as `P + T`."""
    if not isinstance(extent, Formula):
        return str(extent)
    parts = [*map(formula_text, (extent.left, extent.right))]
    if extent.op not in _SIGNS:
        return f"{extent.op}({', '.join(parts)})"
    is_sum = extent.op in ("add", "sub")
    for n, part in enumerate((extent.left, extent.right)):
        if isinstance(part, Formula) and part.op in _SIGNS:
            is_looser = part.op in ("add", "sub") and (not is_sum or (n and extent.op == "sub"))
            if is_looser or (not is_sum and (n or part.op != "mul")):
                parts[n] = f"({parts[n]})"
    return _SIGNS[extent.op].join(parts)


def sizes_in(extent: Extent) -> list[str]:
    """The names of the sizes in an extent, as often as they occur."""
    if isinstance(extent, Formula):
        return sizes_in(extent.left) + sizes_in(extent.right)
    return [extent] if isinstance(extent, str) else []


class Reading(NamedTuple):
    """A `size` is a `formula` of one dimension of an argument, TOLD, and of sizes read before."""

    size: str
    argument: int
    dimension: int
    formula: Extent


def _is_never_zero(extent: Extent, ranges: Mapping[str, tuple[int, int]]) -> bool:
    if isinstance(extent, Formula):
        parts = extent.left, extent.right
        return extent.op == "mul" and all(_is_never_zero(part, ranges) for part in parts)
    return ranges[extent][0] > 0 if isinstance(extent, str) else extent != 0


def _solved(size: str, extent: Extent, ranges: Mapping[str, tuple[int, int]]) -> Extent | None:
    """The size in terms of the extent's value. It occurs just once in the extent."""
    value: Extent = TOLD
    while isinstance(extent, Formula):
        is_left = size in sizes_in(extent.left)
        inner, other = (extent.left, extent.right) if is_left else (extent.right, extent.left)
        if extent.op == "add":
            value = Formula("sub", value, other)
        elif extent.op == "sub":
            value = Formula("add", value, other) if is_left else Formula("sub", other, value)
        elif extent.op == "mul" and _is_never_zero(other, ranges):
            value = Formula("floordiv", value, other)
        else:
            return None
        extent = inner
    return value


def possible_readings(
    arguments: Sequence[Argument], ranges: Mapping[str, tuple[int, int]]
) -> list[Reading]:
    """How to find each size that can be found: from inputs if possible, and from plain dimensions.

    A division rounds, so every dimension must be checked afterwards.
    """
    first: dict[Extent, tuple[int, int]] = {}
    for n, argument in sorted(enumerate(arguments), key=lambda pair: pair[1].output):
        for dimension, extent in enumerate(argument.extents):
            first.setdefault(extent, (n, dimension))
    order = sorted(first, key=lambda e: (arguments[first[e][0]].output, isinstance(e, Formula)))
    found: dict[str, Reading] = {}
    for _ in ranges:
        for extent in order:
            unknown = [size for size in sizes_in(extent) if size not in found]
            if len(unknown) == 1 and (formula := _solved(unknown[0], extent, ranges)):
                found[unknown[0]] = Reading(unknown[0], *first[extent], formula)
                break
    return [*found.values()]


def readings(arguments: Sequence[Argument], ranges: Mapping[str, tuple[int, int]]) -> list[Reading]:
    """How to find all the sizes, in turn. Raises DefinitionError if the shapes do not tell one."""
    found = possible_readings(arguments, ranges)
    if untold := [size for size in ranges if all(size != reading.size for reading in found)]:
        raise DefinitionError(
            f"No argument's shape tells the size {untold[0]}. It must be a dimension, or be all "
            "that is unknown in a sum or a multiple that is one. Or give it one value."
        )
    return found
