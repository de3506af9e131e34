"""A whole sum of products and its error bound, from a few matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from searchpolicy.ir.definition.expr import Expr, free_vars, is_float
from searchpolicy.ir.definition.graph import Op

from .arithmetic import (
    EXACT,
    Array,
    SumStatistics,
    Value,
    finite_sizes,
    held_as,
    may_be_zero,
    unit_roundoff,
)

_SCANNED_AT_ONCE = 1 << 15


def _survey(data: Array) -> tuple[float, bool]:
    """A bound on the finite sizes, and whether all are finite. A fraction gives (inf, False)."""
    flat, largest, is_finite = data.reshape(-1), 1.0, True
    for start in range(0, flat.size, _SCANNED_AT_ONCE):
        sizes = np.abs(flat[start : start + _SCANNED_AT_ONCE])
        if (np.floor(sizes) < sizes).any():
            return math.inf, False
        if not np.isfinite(top := sizes.max()):
            top, is_finite = sizes[np.isfinite(sizes)].max(initial=0), False
        largest = max(largest, float(top))
    return largest, is_finite


def sum_of_products(op: Op, factors: Sequence[Expr], a: Value, b: Value) -> Value:
    """The op's output, from the values of its two `factors` on the grid of all its axes."""
    axes, dtype = op.all_axes, op.outputs[0].dtype
    used = [
        [n for n, axis in enumerate(axes) if axis in free_vars(f) and axis.extent > 1]
        for f in factors
    ]
    kept = [n for n, axis in enumerate(op.axes) if axis.extent > 1]

    def product(*operands: Array) -> Array:
        arguments: list[Array | list[int]] = []
        for operand, dims in zip(operands, used, strict=True):
            shape = [axis.extent if n in dims else 1 for n, axis in enumerate(axes)]
            arguments += [np.broadcast_to(operand, shape).squeeze(), dims]
        return np.reshape(np.einsum(*arguments, kept, optimize=True), op.outputs[0].shape)

    x, y = (value.data.astype(np.float64, copy=False) for value in (a, b))
    count, errors = op.reduction_size, EXACT
    if not a.is_exact:
        errors = errors + product(a.error, finite_sizes(y) + b.error)
    if not b.is_exact:
        errors = errors + product(finite_sizes(x), b.error)
    # An infinity needs its factor's sign. NumPy sums first over what only one of them has.
    is_plain = set(used[0]) - set(kept) == set(used[1]) - set(kept)
    is_exact = a.is_exact and b.is_exact
    if not (is_plain and is_exact) and (np.isinf(x).any() or np.isinf(y).any()):
        a_zero, b_zero = (may_be_zero(v) * 1.0 if is_plain else np.ones(()) for v in (a, b))
        doubts = product(a_zero, np.isinf(y) * 1.0) + product(np.isinf(x) * 1.0, b_zero)
        errors = errors + np.where(doubts > 0, np.inf, 0)

    (x_most, x_is_integral), (y_most, y_is_integral) = _survey(x), _survey(y)
    ceiling = np.asarray(x_most * y_most * count)
    # Sums of such small integers are exact in float32, which takes half the time.
    kind = np.float32 if ceiling <= 2**24 else np.float64
    u, v = x.astype(kind, copy=False), y.astype(kind, copy=False)
    if not is_float(dtype):
        exact = product(u, v) if ceiling < 2**53 else product(a.data, b.data)
        return Value(held_as(exact.astype(np.int64), dtype), errors)
    integral = is_exact and x_is_integral and y_is_integral
    small = integral and ceiling * unit_roundoff(dtype) <= 1
    sizes = ceiling if small else held_as(product(np.abs(u), np.abs(v)), dtype)
    squares = (lambda: product(x * x, y * y)) if integral else None
    return SumStatistics(held_as(product(u, v), dtype), sizes, squares, errors, count).value(dtype)
