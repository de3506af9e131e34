"""The parts from which rewrites of reductions are put together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from searchpolicy.ir.definition.expr import (
    ZERO,
    Apply,
    Const,
    Expr,
    Load,
    Var,
    cast,
    compare,
    index_op,
    is_float,
    tensor_over,
)
from searchpolicy.ir.definition.graph import Definition, Op, Reducer
from searchpolicy.ir.definition.intervals import type_interval
from searchpolicy.support.errors import ScheduleError

# The tag of a stage that only collects reductions of the same data, to give them one loop.
GATHERING = "searchpolicy.gathering"
WIDE_FLOATS = ("float32", "float64")
_LONGEST = 2**30


def applied(op: str, *args: Expr) -> Expr:
    """An operation whose result has the type of its last operand."""
    return Apply(op, args, args[-1].dtype)


def is_below(value: Expr, limit: float) -> Expr:
    """Whether a float's size is below `limit`, which that of a NaN is not."""
    return compare("lt", applied("tirx.fabs", value), Const(limit, value.dtype))


def folding(kind: str, dtype: str) -> Reducer:
    total, term = Var("x", dtype=dtype), Var("y", dtype=dtype)
    least, most = (-math.inf, math.inf) if is_float(dtype) else type_interval(dtype)
    start = Const({"add": 0, "max": least, "min": most}[kind], dtype)
    return Reducer((total,), (term,), (applied(kind, total, term),), (start,))


class NewStages:
    """Collects ops. They are written with any axes, and each gets copies of its own."""

    def __init__(self, stem: str) -> None:
        self.ops: list[Op] = []
        self._stem = stem

    def add(self, op: Op) -> list[Load]:
        """Returns the element of each output, at the axes that the op was written with."""
        own = {axis: replace(axis) for axis in op.all_axes}
        axes, over = (tuple(own[axis] for axis in part) for part in (op.axes, op.reduce_axes))
        self.ops.append(replace(op.substituted(own), axes=axes, reduce_axes=over))
        return [Load(tensor, op.axes) for tensor in op.outputs]

    def value(self, name: str, axes: Sequence[Var], body: Expr) -> Load:
        return self.add(Op.compute(f"{self._stem}.{name}", axes, body))[0]

    def fold(
        self, name: str, axes: Sequence[Var], how: str | Reducer, term: Expr, over: Sequence[Var]
    ) -> Load:
        """A reduction, by a reducer or by "add", "min" or "max"."""
        reducer = folding(how, term.dtype) if isinstance(how, str) else how
        return self.add(Op.compute(f"{self._stem}.{name}", axes, term, over, reducer))[0]

    def gather(self, axes: Sequence[Var], values: Sequence[Expr]) -> list[Load]:
        name = f"{self._stem}.parts"
        outputs = tuple(tensor_over(f"{name}{n}", axes, v.dtype) for n, v in enumerate(values))
        return self.add(Op(name, outputs, tuple(axes), body=tuple(values), tag=GATHERING))

    def in_place_of(self, op: Op, definition: Definition) -> Definition:
        ops = (new for old in definition.ops for new in (self.ops if old is op else [old]))
        return replace(definition, ops=tuple(ops))


def takes_every_term(op: Op) -> bool:
    """Whether it reduces several terms, a fixed number of them, with no `where` or `init`."""
    is_fixed = not op.lengths and not any(axis.bound for axis in op.reduce_axes)
    return is_fixed and not op.where and not op.init and 1 < op.reduction_size <= _LONGEST


def outermost_terms(op: Op) -> Var:
    """The first reduction axis that has more than one step."""
    return next(axis for axis in op.reduce_axes if axis.extent > 1)


def windowed(op: Op, axis: Var, start: Expr, length: Expr, typical: int) -> Op:
    """The reduction over only `length` steps of `axis` from `start`, which data may decide.

    This is how a rewrite hands the original reducer the rare rows that have special values.
    """
    step = Var(axis.name, max(typical, 2), varies=True)
    # The clamp spares the call a test of the index.
    place = index_op("min", index_op("add", start, step), Const(axis.extent - 1))
    moved = op.substituted({axis: cast(index_op("max", place, ZERO), axis.dtype)})
    over = tuple(step if other is axis else other for other in op.reduce_axes)
    return replace(moved, reduce_axes=over, lengths=(length,))


def require_no_options(name: str, options: tuple[int, ...]) -> None:
    if options:
        raise ScheduleError(f"The rewrite {name!r} takes no options.")


def block_option(name: str, options: tuple[int, ...], most: int) -> int:
    if len(options) != 1 or not 1 <= options[0] <= most:
        raise ScheduleError(f"The rewrite {name!r} takes one option: a block from 1 to {most}.")
    return options[0]
