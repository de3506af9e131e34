"""Read the formulas in which torch writes sizes and its conditions on them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from functools import reduce

import numpy as np
import sympy

from searchpolicy.ir.definition.dims import Extent, NotFixed, least, limits, most, product

Values = Mapping[sympy.Symbol, Extent]
# By the names of torch's classes, which are not public.
_OF_INTEGERS: dict[str, Callable[[Extent, Extent], Extent]] = {
    "Add": operator.add, "Mul": operator.mul, "Min": least, "Max": most,
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv,
    "Mod": operator.mod, "PythonMod": operator.mod,
    "CeilDiv": lambda a, b: -(-a // b),
}  # fmt: skip
_ROUNDINGS = ("FloorToInt", "TruncToInt", "CeilToInt")
_LARGEST_DENOMINATOR = 1 << 10  # With a power of two up to it, floats make no error on sizes.
_TESTS = {
    "==": np.equal, "!=": np.not_equal, "<": np.less, "<=": np.less_equal, ">": np.greater,
    ">=": np.greater_equal,
}  # fmt: skip


def _ratio(formula: sympy.Expr, values: Values) -> tuple[Extent, int]:
    """A real formula that floats compute exactly, as a numerator and a denominator."""
    kind = type(formula).__name__
    if formula.is_Float:
        exact = Fraction(float(formula))
        if exact.denominator <= _LARGEST_DENOMINATOR:
            return exact.numerator, exact.denominator
    elif kind == "Mul":
        tops, bottoms = zip(*(_ratio(part, values) for part in formula.args), strict=True)
        return product(tops), reduce(operator.mul, bottoms)
    elif kind == "IntTrueDiv" and formula.args[1].is_Integer and formula.args[1] > 0:
        return as_extent(formula.args[0], values), int(formula.args[1])
    return as_extent(formula.args[0] if kind == "ToFloat" else formula, values), 1


def as_extent(formula: sympy.Expr, values: Values) -> Extent:
    """A size, given the values of its symbols."""
    kind = type(formula).__name__
    if formula.is_Integer:
        return int(formula)
    if formula in values:
        return values[formula]
    if kind in _OF_INTEGERS:
        return reduce(_OF_INTEGERS[kind], (as_extent(part, values) for part in formula.args))
    if kind in ("Pow", "PowByNatural") and formula.args[1].is_Integer and formula.args[1] > 0:
        return product([as_extent(formula.args[0], values)] * int(formula.args[1]))
    if kind in _ROUNDINGS:
        top, bottom = _ratio(formula.args[0], values)
        if kind != "TruncToInt" or limits(top)[0] >= 0:
            return (top + (bottom - 1 if kind == "CeilToInt" else 0)) // bottom
    raise NotFixed(f"a size may not be computed with {kind}")


def _gap(test: sympy.Rel, values: Values) -> Extent:
    """A number with the sign of the left side less the right."""
    (a, b), (c, d) = (_ratio(side, values) for side in test.args)
    return a * d - c * b


def holds(
    condition: sympy.Basic, values: Values, samples: Callable[[Extent], np.ndarray]
) -> np.ndarray:
    """Whether a condition holds at each of some points, at which `samples` evaluates a size."""
    if isinstance(condition, sympy.Rel):
        return np.asarray(_TESTS[condition.rel_op](samples(_gap(condition, values)), 0))
    if condition in (sympy.true, sympy.false):
        return np.asarray(bool(condition))
    parts: Iterable[np.ndarray] = (holds(part, values, samples) for part in condition.args)
    if isinstance(condition, sympy.Not):
        return np.asarray(~next(iter(parts)))
    if not isinstance(condition, sympy.And | sympy.Or):
        raise NotFixed(f"a condition may not use {type(condition).__name__}")
    return reduce(np.logical_and if isinstance(condition, sympy.And) else np.logical_or, parts)


def plainly_holds(condition: sympy.Basic, values: Values) -> bool:
    """Whether the limits of its sizes are enough to show that a condition always holds."""
    if isinstance(condition, sympy.And | sympy.Or):
        each = all if isinstance(condition, sympy.And) else any
        return each(plainly_holds(part, values) for part in condition.args)
    if not isinstance(condition, sympy.Rel):
        return bool(condition == sympy.true)
    low, high = limits(_gap(condition, values))
    return bool(_TESTS[condition.rel_op](np.arange(np.sign(low), np.sign(high) + 1), 0).all())
