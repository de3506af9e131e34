"""Rewrites of reducers of several values into plain reductions, whose terms have no order."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from itertools import permutations

import numpy as np

from searchpolicy.ir.definition.expr import (
    BRANCHES,
    COMPARISONS,
    ZERO,
    Apply,
    Const,
    Expr,
    Var,
    is_float,
    is_op,
)
from searchpolicy.ir.definition.graph import Definition, Op, Reducer
from searchpolicy.support.errors import ScheduleError

from .folds import (
    WIDE_FLOATS,
    NewStages,
    applied,
    is_below,
    outermost_terms,
    require_no_options,
    takes_every_term,
    windowed,
)

_EXACT_COUNT = 2**24  # A count in float32 stands still from here on.
_RATIONAL: dict[str, Callable[[Fraction, Fraction], Fraction]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv,
    "min": min, "max": max,
}  # fmt: skip


def _independent_reducers(op: Op) -> list[Reducer]:
    """A reducer for each of several values, if each takes its own terms in any order."""
    old = op.reducer
    slots = zip(old.totals, old.terms, old.results, old.identity, strict=True) if old else ()
    reducers = [Reducer((a,), (b,), (result,), (start,)) for a, b, result, start in slots]
    # Alone, a sum of 16-bit floats would mean one that is kept in float32.
    is_narrow = any(is_float(t.dtype) and t.dtype not in WIDE_FLOATS for t in op.outputs)
    fits = len(reducers) > 1 and not is_narrow and all(reducer.kind for reducer in reducers)
    return reducers if fits else []


def separate(definition: Definition, op: Op, options: tuple[int, ...]) -> Definition:
    """Make a reduction of each value, if none depends on another.

    for k: S, Q += X[k], X[k]²      ->      for k: S += X[k]
                                            for k: Q += X[k]²
    """
    require_no_options("separate", options)
    if not (reducers := _independent_reducers(op)):
        raise ScheduleError(f"{op.name} is not several independent sums, minima or the like.")
    new, values = NewStages(op.name), []
    for n, reducer in enumerate(reducers):
        output = replace(op.outputs[n], name=f"{op.name}.{reducer.kind}{n}")
        alone = replace(op, name=output.name, outputs=(output,), reducer=reducer)
        values += new.add(replace(alone, body=(op.body[n],), init=op.init[n : n + 1]))
    new.add(Op(op.name, op.outputs, op.axes, body=tuple(new.gather(op.axes, values))))
    return new.in_place_of(op, definition)


def _exactly(expr: Expr, values: Mapping[Var, Fraction], counts: set[Var]) -> Fraction:
    """A formula's value in rational numbers. Only `counts` may decide a branch in it."""

    def value(node: Expr, decides: bool = False) -> Fraction:
        if isinstance(node, Var) and node in (counts if decides else values):
            return values[node]
        if isinstance(node, Const) and abs(float(node.value)) <= 1:
            return Fraction(node.value)
        if not isinstance(node, Apply):
            raise ValueError
        if node.op == "cast" and node.dtype in WIDE_FLOATS:
            return value(node.args[0], decides)
        if node.op in BRANCHES and is_op(test := node.args[0], *COMPARISONS):
            holds = getattr(operator, test.op)(*(value(side, True) for side in test.args))
            return value(node.args[1 if holds else 2], decides)
        if node.op not in _RATIONAL or (node.op == "div" and not is_float(node.dtype)):
            raise ValueError
        decides |= node.op in ("min", "max")
        return _RATIONAL[node.op](*(value(arg, decides) for arg in node.args))

    return value(expr)


def _is_welford(op: Op, reducer: Reducer, slots: tuple[int, ...]) -> bool:
    """Whether these slots are a count, a mean and a sum of squared deviations.

    The update can be written in many ways. Two rational functions that agree at arbitrary points
    are the same, so it is evaluated.
    """
    count, mean, squares = slots
    counts, dtype = {reducer.totals[count], reducer.terms[count]}, op.outputs[mean].dtype
    starts = (op.body[count], op.body[squares], *reducer.identity)
    if [_exactly(expr, {}, counts) for expr in starts] != [1, 0, 0, 0, 0]:
        return False
    for n in (0, 1, 2, 3, op.reduction_size):
        x, m, q = Fraction(7919 + n, 1009), Fraction(104729 * n, 2003), Fraction(611953 * n, 4001)
        before = (Fraction(n), m, q, Fraction(1), x, Fraction(0))
        after = [n + 1, m + (x - m) / (n + 1), q + (x - m) ** 2 * n / (n + 1)]
        names = (side[slot] for side in (reducer.totals, reducer.terms) for slot in slots)
        values = dict(zip(names, before, strict=True))
        if [_exactly(reducer.results[slot], values, counts) for slot in slots] != after:
            return False
    is_wide = op.outputs[count].dtype in (*WIDE_FLOATS, "int32", "int64")
    return is_wide and dtype in WIDE_FLOATS and op.outputs[squares].dtype == dtype


def _welford_slots(op: Op) -> tuple[int, ...]:
    fits = len(op.outputs) == 3 and takes_every_term(op) and op.reduction_size <= _EXACT_COUNT
    for slots in permutations(range(3)):
        with suppress(ValueError, ZeroDivisionError):
            if fits and op.reducer and _is_welford(op, op.reducer, slots):
                return slots
    return ()


def has_unordered_sums(op: Op) -> bool:
    """Whether it reduces several values, and one of these rewrites would round them differently."""
    kinds = {r.kind for r in _independent_reducers(op) if is_float(r.results[0].dtype)}
    return bool(kinds & {"add", "mul"} or _welford_slots(op))


def welford(definition: Definition, op: Op, options: tuple[int, ...]) -> Definition:
    """Replace Welford's running mean and variance by sums round a first estimate of the mean.

    for k: n, mean, M2 = update(X[k])    ->    for k: rough += X[k] / n
                                               for k: D += X[k] - rough; Q += (X[k] - rough)²
                                               mean, M2 = rough + D / n, Q - D² / n

    A row in which either form could overflow, or that has a NaN, goes through the update itself.
    """
    require_no_options("welford", options)
    if not (slots := _welford_slots(op)):
        raise ScheduleError(f"{op.name} is not Welford's update over a fixed number of terms.")
    count, mean_slot, squares_slot = slots
    x, size, new = op.body[mean_slot], op.reduction_size, NewStages(op.name)
    n, zero = Const(size, x.dtype), Const(0, x.dtype)

    def total(name: str, term: Expr) -> Expr:
        return new.fold(name, op.axes, "add", term, op.reduce_axes)

    rough = new.value("rough", op.axes, applied("div", total("sum", x), n))
    gap = applied("sub", x, rough)
    gaps, spread = total("gaps", gap), total("squares", applied("mul", gap, gap))
    error = applied("div", gaps, n)
    squares = applied("max", applied("sub", spread, applied("mul", gaps, error)), zero)
    mean, squares = new.gather(op.axes, [applied("add", rough, error), squares])

    # No term's square is above this, and an update multiplies one by up to 4 n.
    reach = applied("add", squares, applied("mul", applied("mul", mean, mean), n))
    is_safe = is_below(reach, float(np.finfo(x.dtype).max) / (8 * size))
    found: dict[int, Expr] = {mean_slot: mean, squares_slot: squares}
    found[count] = Const(size, op.outputs[count].dtype)
    init = (applied("select", is_safe, found[s], Const(0, found[s].dtype)) for s in range(3))
    axis = outermost_terms(op)
    length = applied("select", is_safe, ZERO, Const(axis.extent))
    new.add(replace(windowed(op, axis, ZERO, length, 0), init=tuple(init)))
    return new.in_place_of(op, definition)
