"""Mark the part of a product that a mask makes dead, so that lowering leaves its tiles out.

C[i, j] += A[i, k] * B[k, j] where k <= i              the terms past i
C[i, j] += (A[i, k] if k <= i else 0) * B[k, j]        the same, if all of B is finite
Y[i, j] = C[i, j] if j <= i else 0                     the results past i
"""

from __future__ import annotations

from dataclasses import replace

from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import (
    Expr,
    Load,
    Var,
    free_vars,
    is_float,
    is_op,
    loads,
    substitute,
)
from searchpolicy.ir.definition.graph import Definition, Live, Op
from searchpolicy.support.errors import ScheduleError

from .folds import WIDE_FLOATS, NewStages, applied, require_no_options
from .masks import (
    FINITE,
    axes_in,
    followers,
    is_zero,
    reading_inside,
    slacks_of,
    unless,
    unmasked,
    unsafety,
)


def _unread_results(definition: Definition, op: Op) -> list[Affine]:
    """The slacks outside of which the stages that follow the op drop its results."""
    source, found = op.outputs[0], []

    def is_fill(side: Expr) -> bool:
        return all(read.tensor is not source for read in loads(side))

    for reader, places in followers(definition, op):
        back: dict[Var, Expr] = {at: axis for axis, at in places.items() if isinstance(at, Var)}
        slacks = (substitute(s.expr(), back) for s in unmasked(reader.body[0], is_fill)[0])
        found += [Affine.of(slack) for slack in slacks if axes_in(slack) <= {*op.axes}]
        source = reader.outputs[0]
    return found


def _without_masked_terms(op: Op) -> Op:
    """The op, with strict slacks in place of its `where` and of branches round its term."""
    slacks, term = unmasked(op.body[0], is_zero)
    tested = slacks_of(op.where) if op.where else []
    if tested is None or not slacks + tested:
        return op
    live = tuple(Live(slack.expr(), is_strict=True) for slack in slacks + tested)
    return replace(op, body=(reading_inside(term),), where=None, live=live)


def _as_read(op: Op, factor: Expr) -> list[Var]:
    """The op's axes, with those last along which the factor is adjacent in memory."""
    adjacent = free_vars(*(index for read in loads(factor) for index in read.indices[-1:]))
    return sorted(op.all_axes, key=adjacent.__contains__)


def _without_zero_terms(definition: Definition, op: Op, stages: NewStages) -> Op:
    """The op, with the slacks of the masks that make a factor 0."""
    if not is_op(term := op.body[0], "mul") or op.where:
        return op
    found = (unmasked(definition.written_out(factor), is_zero)[0] for factor in term.args)
    masks = [[s for s in mask if any(map(s.factor, op.reduce_axes))] for mask in found]
    if not any(masks):
        return op
    factors = list(term.args)
    for n, factor in enumerate(factors):
        if masks[n] and not isinstance(factor, Load):  # Only a plain read can be packed.
            axes = [axis for axis in _as_read(op, factor) if axis in free_vars(factor)]
            factors[n] = stages.value(f"masked{n}", axes, factor)
    others = [(factors[1 - n], FINITE) for n, mask in enumerate(masks) if mask]
    batch = [axis for axis in op.axes if all(axis in free_vars(factor) for factor in factors)]
    unsafe = unsafety(stages, _as_read(op, others[0][0]), batch, others)
    live = tuple(Live(unless(slack, unsafe).expr()) for mask in masks for slack in mask)
    return replace(op, body=(applied("mul", *factors),), live=op.live + live)


def dead_tiles(definition: Definition, op: Op, options: tuple[int, ...]) -> Definition:
    require_no_options("dead_tiles", options)
    if op.reducer_kind != "add" or op.lengths or op.live or definition.index_checks:
        raise ScheduleError(f"{op.name} is not a plain sum, so it has no dead tiles.")
    stages, new = NewStages(op.name), op
    if op.outputs[0].dtype in WIDE_FLOATS and all(is_float(read.dtype) for read in op.reads):
        new = _without_zero_terms(definition, _without_masked_terms(op), stages)
    unread = (Live(slack.expr()) for slack in _unread_results(definition, op))
    new = replace(new, live=(*new.live, *unread))
    if not new.live:
        raise ScheduleError(f"No test of indices masks the terms or the results of {op.name}.")
    stages.ops.append(new)
    return stages.in_place_of(op, definition)
