"""Arithmetic in float64 that also bounds how far a correct kernel's result can be from it.

A bound of zero means that the kernel's type holds every intermediate exactly, as it does for
sums of small integers. An infinite bound or a NaN means that nothing can be said.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from measure.arrays import numpy_type

from ..definition.expr import COMPARISONS, is_float

Array = np.ndarray
EXACT: Array = np.zeros(())


class Unsupported(Exception):
    """The definition uses something that only its naive build can evaluate."""


@dataclass(frozen=True)
class Value:
    data: Array  # float64 for every float type.
    error: Array = field(default_factory=lambda: EXACT)

    @property
    def is_exact(self) -> bool:
        return self.error.ndim == 0 and self.error == 0


def limits(dtype: str) -> Any:
    return ml_dtypes.finfo(numpy_type(dtype))


def unit_roundoff(dtype: str) -> float:
    # A float64 kernel is compared with a reference that rounds as much as it does.
    return float(limits(dtype).eps) * (1 if dtype == "float64" else 0.5)


def held_as(data: Any, dtype: str) -> Array:
    return np.asarray(data).astype(np.float64 if is_float(dtype) else dtype, copy=False)


def rounded(data: Array, error: Array, dtype: str, units: float = 1) -> Value:
    """Add `units` roundings to `dtype`, unless an exact result needs none."""
    if units == 1 and not error.any() and dtype != "float64":
        if np.array_equal(data.astype(numpy_type(dtype)).astype(np.float64), data):
            return Value(data)
    size, info = np.abs(data), limits(dtype)
    error = error + size * (units * unit_roundoff(dtype)) + float(info.smallest_normal)
    if not size.max() < float(info.max):
        error = np.where(size < float(info.max), error, np.inf)
    return Value(data, np.asarray(error))


def _erf(x: Array) -> Any:
    from scipy.special import erf

    return erf(x)


# Each function, and the roundings that its implementation may lose.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], float]] = {
    "add": (np.add, 1), "sub": (np.subtract, 1), "mul": (np.multiply, 1), "div": (np.divide, 4),
    "min": (np.minimum, 0), "max": (np.maximum, 0), "fabs": (np.abs, 0), "floor": (np.floor, 0),
    "ceil": (np.ceil, 0), "trunc": (np.trunc, 0), "sqrt": (np.sqrt, 2), "pow": (np.power, 16),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 6), "exp": (np.exp, 16), "exp2": (np.exp2, 16),
    "log": (np.log, 16), "log2": (np.log2, 16), "log10": (np.log10, 16), "sin": (np.sin, 16),
    "cos": (np.cos, 16), "tanh": (np.tanh, 16), "erf": (_erf, 16),
    "round": (np.rint, 0), "nearbyint": (np.rint, 0), "tan": (np.tan, 16), "atan": (np.arctan, 16),
    "sinh": (np.sinh, 16), "cosh": (np.cosh, 16), "asinh": (np.arcsinh, 16),
    "log1p": (np.log1p, 16), "hypot": (np.hypot, 16),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 24),
}  # fmt: skip
# TVM computes these from differences, so near zero their error is absolute.
_ABSOLUTE = frozenset({"tanh", "erf"})

_DISCRETE: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum,
    "floordiv": np.floor_divide, "floormod": np.mod, "mod": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "and": np.logical_and, "or": np.logical_or, "not": np.logical_not,
    "shl": np.left_shift, "shr": np.right_shift, "bitand": np.bitwise_and,
    "bitor": np.bitwise_or, "bitxor": np.bitwise_xor, "bitnot": np.invert,
}  # fmt: skip


def _unknown_where(doubtful: Any) -> Array:
    return np.where(doubtful, np.inf, 0.0) if np.any(doubtful) else EXACT


def apply(op: str, args: list[Value], dtype: str) -> Value:
    name = op.rpartition(".")[2]
    if op == "cast":
        return _cast(args[0], dtype)
    if name == "isnan" and args[0].is_exact:
        return Value(np.asarray(np.isnan(args[0].data)))
    if is_float(dtype) and name in _FUNCTIONS:
        return _real(name, args, dtype)
    if is_float(dtype) or op not in _DISCRETE:
        raise Unsupported(op)
    data = held_as(_DISCRETE[op](*(arg.data for arg in args)), dtype)
    error = sum((arg.error for arg in args), EXACT)
    if op in COMPARISONS and error.any():
        gap = np.abs(args[0].data.astype(np.float64) - args[1].data)
        return Value(data, _unknown_where((error != 0) & ~(gap > error)))
    return Value(data, _unknown_where(error != 0))


def _cast(value: Value, dtype: str) -> Value:
    data, error = value.data, value.error
    if is_float(dtype):
        return rounded(held_as(data, dtype), error, dtype)
    if data.dtype.kind != "f":
        return Value(held_as(data, dtype), error)
    if dtype == "bool":
        return Value(data != 0, _unknown_where((error != 0) & ~(np.abs(data) > error)))
    info = np.iinfo(dtype)
    steady = np.trunc(data - error) == np.trunc(data + error)
    inside = (data > info.min - 1.0) & (data < info.max + 1.0)
    return Value(held_as(data, dtype), _unknown_where(~(steady & inside)))


def _real(name: str, args: list[Value], dtype: str) -> Value:
    function, units = _FUNCTIONS[name]
    operands = [arg.data for arg in args]
    data, error = np.asarray(function(*operands)), EXACT
    for n, arg in enumerate(args):
        if arg.is_exact:
            continue
        if name in ("add", "sub", "min", "max", "fabs"):
            error = error + arg.error
        elif name == "mul":
            error = error + arg.error * (np.abs(operands[1 - n]) + args[1 - n].error)
        else:
            low, high = (
                np.abs(function(*operands[:n], arg.data + shift, *operands[n + 1 :]) - data)
                for shift in (-arg.error, arg.error)
            )
            # The ends tell nothing across a pole, or over a good part of a period.
            reach = {"sin": 0.5, "cos": 0.5, "div": np.abs(arg.data) if n else np.inf}
            reach |= {"tan": np.abs(np.cos(arg.data))} if name == "tan" else {}
            error = error + np.where(
                arg.error < reach.get(name, np.inf), np.maximum(low, high), np.inf
            )
    if name == "round":  # Targets differ in which way a tie goes.
        error = error + (operands[0] % 1 == 0.5)
    if name in _ABSOLUTE:
        error = error + units * unit_roundoff(dtype)
    if dtype == "float64" and name in ("add", "sub", "mul") and not error.any():
        if all(map(is_integral, operands)) and np.abs(data).max() < 2**53:
            return Value(data)
    return (
        rounded(data, np.asarray(error), dtype, units) if units else Value(data, np.asarray(error))
    )


def is_integral(data: Array) -> bool:
    return bool(np.array_equal(np.rint(data), data))


def select(condition: Value, then: Value, otherwise: Value) -> Value:
    data = np.where(condition.data, then.data, otherwise.data)
    if condition.is_exact and then.is_exact and otherwise.is_exact:
        return Value(data)
    either = np.abs(then.data.astype(np.float64) - otherwise.data) + then.error + otherwise.error
    chosen = np.where(condition.data, then.error, otherwise.error)
    return Value(data, np.where(condition.error != 0, either, chosen))


@dataclass(frozen=True)
class SumStatistics:
    """Sums over the terms: of each term, its size, its square and its error."""

    total: Array
    sizes: Array
    squares: Callable[[], Array] | None  # None unless the terms are exact integers.
    errors: Array
    count: int

    def value(self, dtype: str) -> Value:
        """The sum, allowing for any order of addition."""
        largest_exact = 2 / float(limits(dtype).eps)
        error = self.errors + (self.count + 1) * unit_roundoff(dtype) * self.sizes
        if self.squares:
            if self.sizes.max() <= largest_exact:
                return Value(self.total)
            # Terms of random sign: no order that ignores the data strays 12 deviations away.
            exact = 2 * np.abs(self.total) + 12 * np.sqrt(self.squares()) <= largest_exact
            if exact.all():
                return Value(self.total)
        overflows = self.sizes >= float(limits(dtype).max)
        return Value(self.total, error + _unknown_where(overflows))
