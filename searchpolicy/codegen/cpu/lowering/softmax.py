"""Cheaper vector maths where a row's maximum has been taken off, as in a softmax.

exp(X[i, j] - peak[i])       cannot overflow, so it needs one clamp and one power of two
... / total[i]               divides by 1 or more, so the reciprocal can be taken once a row
    peak[i] = max(X[i, k])       may pass over a NaN, if the total brings that to every result
"""

from __future__ import annotations

from dataclasses import replace
from itertools import zip_longest

import numpy as np

from searchpolicy.ir.definition.affine import WIDE_INTEGERS, with_plain_indices
from searchpolicy.ir.definition.expr import (
    DECAY,
    Apply,
    Const,
    Expr,
    Load,
    Tensor,
    Var,
    children,
    compare,
    free_vars,
    is_float,
    is_op,
    loads,
    substitute,
    unconditional_loads,
)
from searchpolicy.ir.definition.graph import Definition, Op
from searchpolicy.ir.rewrites.online_softmax import Role

_KEEPING_NAN = ("add", "sub", "mul", "div", "cast", "tirx.log", "tirx.exp")


def _term(definition: Definition, read: Expr, kind: str) -> tuple[Op, Expr] | None:
    """The float32 reduction that `read` is of, and its term there, if it takes every one."""
    op = definition.producer.get(read.tensor) if isinstance(read, Load) else None
    if not (op and op.reducer_kind == kind and isinstance(read, Load)) or read.dtype != "float32":
        return None
    if op.where or op.lengths or op.init or not free_vars(read).isdisjoint(op.reduce_axes):
        return None
    term = substitute(op.body[0], dict(zip(op.axes, read.indices, strict=True)))
    return op, definition.written_out(term)


def _plain(node: Expr) -> Expr:
    """`node`, less a cast that only changes the width of an axis."""
    if is_op(node, "cast") and isinstance(node.args[0], Var) and node.dtype in WIDE_INTEGERS:
        return node.args[0]
    return node


def _binds(pattern: Expr, expr: Expr, axes: dict[Var, Expr | None]) -> bool:
    """Whether `pattern` is `expr` for some values of `axes`, which are filled in."""
    pattern, expr = _plain(pattern), _plain(expr)
    if isinstance(pattern, Var) and pattern in axes:
        axes[pattern] = axes[pattern] or expr
        return axes[pattern] == expr
    if isinstance(pattern, Load) and isinstance(expr, Load):
        is_alike = pattern.tensor is expr.tensor
    elif isinstance(pattern, Apply) and isinstance(expr, Apply):
        is_alike = (pattern.op, pattern.dtype) == (expr.op, expr.dtype)
    else:
        return pattern == expr
    parts = children(pattern), children(expr)
    is_alike &= len(parts[0]) == len(parts[1])
    return is_alike and all(_binds(*pair, axes) for pair in zip(*parts, strict=True))


def _runs_like(axis: Var, value: Expr | None) -> bool:
    if not isinstance(value, Var) or value.varies:
        return False
    return (value.extent, value.bound) == (axis.extent, axis.bound)


def _spans_a_dimension(axis: Var, term: Expr) -> bool:
    """Whether a read of `term` would be out of range for any value that `axis` does not take."""
    return any(
        index is axis and (size, bound) == (axis.extent, axis.bound)
        for read in unconditional_loads(term)
        for index, size, bound in zip_longest(read.indices, read.tensor.shape, read.tensor.bounds)
    )


def _place_in_its_maximum(definition: Definition, node: Expr) -> dict[Var, Expr | None] | None:
    """For exp(a - peak), where peak is a maximum that takes in `a`: its axes' values at `a`."""
    gap = definition.written_out(node.args[0]) if is_op(node, "tirx.exp") else None
    if not is_op(gap, "sub") or not (found := _term(definition, gap.args[1], "max")):
        return None
    peak, term = found[0], with_plain_indices(found[1])
    axes: dict[Var, Expr | None] = {a: None for a in peak.reduce_axes if a.extent > 1 or a.bound}
    if not _binds(term, with_plain_indices(gap.args[0]), axes):
        return None
    is_inside = all(_runs_like(a, at) or _spans_a_dimension(a, term) for a, at in axes.items())
    return axes if is_inside else None


def _has_no_floor(peak: Op) -> bool:
    """Whether a maximum starts below all finite terms. One that starts at 0 may be none of them."""
    start = peak.reducer.identity[0] if peak.reducer else None
    return isinstance(start, Const) and float(start.value) <= float(np.finfo(np.float32).min)


def _peak_under(definition: Definition, read: Expr) -> Tensor | None:
    """The maximum, if `read` sums such exponentials of all its terms, and so is 1 or more."""
    if not (found := _term(definition, read, "add")):
        return None
    total, term = found
    if (axes := _place_in_its_maximum(definition, term)) is None:
        return None
    peak, places = loads(children(children(term)[0])[1])[0], set(axes.values())
    covers = len(places) == len(axes) and all(_runs_like(*pair) for pair in axes.items())
    is_one_row = free_vars(peak).isdisjoint(total.reduce_axes)
    is_reached = covers and _has_no_floor(definition.producer[peak.tensor])
    return peak.tensor if is_reached and is_one_row and places <= {*total.reduce_axes} else None


def _keeps_nan(node: Expr, reads: set[Load]) -> bool:
    """Whether `node` is NaN if these reads are."""
    if is_op(node, *_KEEPING_NAN) and is_float(node.dtype):
        return any(_keeps_nan(arg, reads) for arg in node.args)
    return isinstance(node, Load) and node in reads


def _needs_no_nan(definition: Definition, peak: Op) -> bool:
    """Whether all that depends on a row's maximum ends in a NaN of that row's total anyway."""
    if peak.tag == Role.PEAK:
        return True
    wide = [n for n, axis in enumerate(peak.axes) if axis.extent > 1 or axis.bound]
    rows = {peak.outputs[0]: wide}  # The dimensions of each tensor that tell the maximum's row.
    unsure = {peak.outputs[0]}  # Those that would differ. The others are NaN all along the row.
    for op in definition.ops:
        if rows.keys().isdisjoint(op.input_tensors):
            continue
        reads = {read for read in op.reads if read.tensor in rows}
        places = {tuple(_plain(read.indices[n]) for n in rows[read.tensor]) for read in reads}
        row = places.pop() if len(places) == 1 and len(op.outputs) == 1 else None
        differs = not unsure.isdisjoint(op.input_tensors)
        if row is None or not set(row) <= set(op.axes):
            if differs:
                return False
            continue
        if op.reducer:
            is_nan = _peak_under(definition, Load(op.outputs[0], op.axes)) is peak.outputs[0]
        else:
            is_nan = _keeps_nan(op.body[0], {read for read in reads if read.tensor not in unsure})
        if is_nan or differs:
            rows[op.outputs[0]] = [op.axes.index(axis) for axis in row]
        if differs and not is_nan:
            unsure.add(op.outputs[0])
    return unsure.isdisjoint(definition.whole)


def with_softmax_maths(definition: Definition, op: Op) -> Op:
    """`op`, with the cheaper forms wherever they are safe."""
    along = [axis for axis in op.axes if axis.extent > 1][-1:]

    def cheaper(node: Expr) -> Expr:
        if is_op(node, "tirx.exp") and _place_in_its_maximum(definition, node) is not None:
            return Apply(DECAY, node.args, node.dtype)
        if is_op(node, "div") and free_vars(divisor := node.args[1]).isdisjoint(along):
            if _peak_under(definition, divisor):
                inverse = Apply("div", (Const(1, node.dtype), divisor), node.dtype)
                return Apply("mul", (node.args[0], inverse), node.dtype)
        return node

    if not any(other.reducer_kind == "max" for other in definition.ops):
        return op
    own = definition.producer.get(op.outputs[0])
    if own and op.reducer and op.reducer_kind == "max" and _needs_no_nan(definition, own):
        total, term = op.reducer.totals[0], op.reducer.terms[0]
        larger = Apply("select", (compare("lt", total, term), term, total), total.dtype)
        op = replace(op, reducer=replace(op.reducer, results=(larger,)))
    return op.rewritten(cheaper)
