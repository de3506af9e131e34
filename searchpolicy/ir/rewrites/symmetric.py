"""Compute only the lower half of a reduction whose result is its own transpose, and mirror it.

C[i, j] += X[k, i] * X[k, j]     ->    C[i, j] += X[k, i] * X[k, j]       where j <= i
Y[i, j] = exp(C[i, j])                 Y[i, j] = exp(C[i, j])             where j <= i
                                       Y[i, j] = Y[j, i]                  where j > i
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import (
    Apply,
    Expr,
    Load,
    Tensor,
    Var,
    is_op,
    itemsize,
    substitute,
)
from searchpolicy.ir.definition.graph import Definition, Live, Op
from searchpolicy.support.errors import ScheduleError

from .folds import require_no_options
from .masks import canonical, followers, last_of

_COMMUTATIVE = ("add", "mul", "min", "max", "eq", "ne", "and", "or")
_LEAST_BYTES = 4


def _form(expr: Expr, known: Tensor | None, has_sign: bool = True) -> Hashable:
    """Equal for expressions that differ only in ways that change no value: `a*b` and `b*a`, or
    `(a - b)²` and `(b - a)²`. All reads of the `known` tensor are taken to be equal."""
    if isinstance(expr, Load):
        return known if expr.tensor is known else expr
    if not isinstance(expr, Apply):
        return expr
    is_even = is_op(expr, "tirx.fabs") or (is_op(expr, "mul") and expr.args[0] == expr.args[1])
    parts = [_form(arg, known, not is_even) for arg in expr.args]
    commutes = expr.op in _COMMUTATIVE or (expr.op == "sub" and not has_sign)
    return expr.op, expr.dtype, frozenset(parts) if commutes else tuple(parts)


def _is_symmetric(definition: Definition, op: Op, row: Var, known: Tensor | None) -> bool:
    """Whether the op's value stays when `row` and its last axis change places."""
    column = op.axes[-1]
    if row is column or last_of(row) != last_of(column) or row.extent != column.extent:
        return False
    if len(op.outputs) > 1 or itemsize(op.outputs[0].dtype) < _LEAST_BYTES or op.live:
        return False
    # A stage such as a transpose may hide that both factors are one tensor.
    exprs = [e if known else definition.written_out(e) for e in op.expressions]
    swapped = (substitute(expr, {row: column, column: row}) for expr in exprs)
    pairs = zip(exprs, swapped, strict=True)
    return all(_form(canonical(a), known) == _form(canonical(b), known) for a, b in pairs)


def mirrored_axis(definition: Definition, op: Op) -> Var | None:
    """The axis that can change places with a reduction's last one, with no effect."""
    if not op.reducer_kind or op.lengths or definition.index_checks:
        return None
    return next((row for row in op.axes[:-1] if _is_symmetric(definition, op, row, None)), None)


def symmetric(definition: Definition, op: Op, options: tuple[int, ...]) -> Definition:
    require_no_options("symmetric", options)
    if not (row := mirrored_axis(definition, op)):
        raise ScheduleError(f"{op.name} is not a reduction whose result is symmetric.")
    rows = {op: row}
    for reader, places in followers(definition, op):
        at, source = places[row], [*rows][-1].outputs[0]
        if not isinstance(at, Var) or places[op.axes[-1]] is not reader.axes[-1]:
            break
        if not _is_symmetric(definition, reader, at, source):
            break
        rows[reader] = at
    halves = {
        old: replace(old, live=(Live((Affine.of(at) - Affine.of(old.axes[-1])).expr()),))
        for old, at in rows.items()
    }
    last = [*rows][-1]
    halves[last] = replace(halves[last], mirror=last.axes.index(rows[last]))
    return replace(definition, ops=tuple(halves.get(old, old) for old in definition.ops))
