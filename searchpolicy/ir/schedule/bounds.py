"""Bound inference: the region that each stage computes, and its axes in terms of its loops.

Lowering builds its loops from this result, so inferred and lowered bounds cannot differ.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

from searchpolicy.ir.definition.affine import Affine, Span, cover, span
from searchpolicy.ir.definition.expr import (
    ZERO,
    Apply,
    Const,
    Expr,
    Var,
    index_op,
    is_sized,
    substitute,
)
from searchpolicy.ir.definition.text import format_expr
from searchpolicy.support.errors import ScheduleError

from .loops import THREAD_BINDINGS, Iterator, Kind, Range, Stage, constant
from .state_object import StateObject


@dataclass(frozen=True, eq=False)
class Loop:
    """One loop of the program. A fused loop runs over several `pieces`; unit pieces are dropped."""

    iterator: Iterator
    pieces: tuple[Var, ...]

    @property
    def extent(self) -> int:
        return prod(piece.extent for piece in self.pieces)


@dataclass(frozen=True)
class Guard:
    """An iteration is real only while `slack` is not negative."""

    slack: Affine
    spatial: bool
    length: Expr | None = None  # Of the axis, if this is the test of its end and that varies.


@dataclass(frozen=True)
class StageBounds:
    """All that lowering needs to write a stage's loops and indices."""

    outer: tuple[Loop, ...]  # The loops of the stages that it is attached in.
    loops: tuple[Loop, ...]
    region: tuple[Span, ...]  # One span for each spatial axis.
    values: dict[Var, Expr]  # Each axis in terms of pieces.
    clamped: dict[Var, Expr]  # The same, but held inside the tensor where a guard fails.
    guards: tuple[Guard, ...]
    reducing: frozenset[Var]  # The pieces that are not purely spatial.

    @property
    def chain(self) -> tuple[Loop, ...]:
        return self.outer + self.loops


def infer_bounds(state: StateObject) -> dict[int, StageBounds]:
    """The bounds of each stage that has loops, by stage id. Consumers are worked out first."""
    if not state.concrete:
        raise ScheduleError("The state has split lengths that are not filled in.")
    bounds: dict[int, StageBounds] = {}
    for stage_id, stage in reversed(list(enumerate(state.stages))):
        if stage.has_loops:
            outer: tuple[Loop, ...] = ()
            if stage.location:
                host_id, position = state.resolve(stage.location)
                outer = bounds[host_id].outer + bounds[host_id].loops[: position + 1]
            bounds[stage_id] = _stage_bounds(stage, outer, _region(state, stage_id, outer, bounds))
    return bounds


def _region(
    state: StateObject, stage_id: int, outer: tuple[Loop, ...], bounds: dict[int, StageBounds]
) -> tuple[Span, ...]:
    """What is read of the stage in one iteration of the `outer` loops: all, of an argument."""
    stage = state.stages[stage_id]
    output = stage.compute.outputs[0]
    spans: list[list[Span | None]] = [[] for _ in output.shape]
    readers = [] if state.is_argument(stage_id) else state.readers[stage_id]
    for reader_id in dict.fromkeys(n for n, _ in readers):
        reader = bounds[reader_id]
        if reader.chain[: len(outer)] != outer:
            raise ScheduleError(
                f"{stage.name} is attached to a loop that its reader "
                f"{state.stages[reader_id].name} is not inside."
            )
        running = list(reader.chain[len(outer) :])
        if output.scope.startswith("shared"):
            running += [loop for loop in outer if loop.iterator.annotation in THREAD_BINDINGS]
        pieces = {piece for loop in running for piece in loop.pieces}
        indices = (
            pair for n, read in readers if n == reader_id for pair in enumerate(read.indices)
        )
        for dim, index in dict.fromkeys(indices):
            spans[dim].append(span(Affine.of(substitute(index, reader.values)), pieces))
    return tuple(cover(found, size) for found, size in zip(spans, output.shape, strict=True))


def _loops(stage: Stage, extents: dict[int, Expr]) -> tuple[list[Loop], dict[int, Expr], set[Var]]:
    """The stage's loops, the value of each piece by uid, and the pieces that reduce."""
    loops, reducing = [], set()
    of_pieces: dict[int, Expr] = {}
    for it in stage.iters:
        pieces = []
        for uid in stage.pieces(it.uid):
            piece = Var(stage.names[uid], constant(extents[uid]) or 1, varies=stage.varies(uid))
            of_pieces[uid] = piece if piece.extent > 1 or piece.varies else ZERO
            if of_pieces[uid] is piece:
                pieces.append(piece)
                if stage.kinds[uid] != Kind.SPATIAL:
                    reducing.add(piece)
        loops.append(Loop(it, tuple(pieces)))
    return loops, of_pieces, reducing


def _stage_bounds(stage: Stage, outer: tuple[Loop, ...], region: tuple[Span, ...]) -> StageBounds:
    """Fit the stage's loops to `region`, and guard each axis that they can run past."""
    op = stage.compute
    whole = [*region, *(Span(Affine(), axis.extent) for axis in op.reduce_axes)]
    extents = stage.extents([Const(part.extent) for part in whole])
    loops, of_pieces, reducing = _loops(stage, extents)
    guards: list[Guard] = []

    def guard(slack: Affine, spatial: bool, length: Expr | None = None) -> bool:
        needed = not slack.never_negative()
        if needed:
            guards.append(Guard(slack, spatial, length))
        return needed

    overrun: set[int] = set()

    def note(uid: int, value: Expr) -> Expr:
        if uid < len(whole) and is_sized(stage.axes[uid].bound):
            if whole[uid] == Span(Affine(), stage.axes[uid].extent):
                return value  # The run-time test below is the stricter.
        if guard(Affine.of(extents[uid]) - 1 - Affine.of(value), stage.kinds[uid] == Kind.SPATIAL):
            overrun.add(uid)
        return value

    def clamp(uid: int, value: Expr) -> Expr:
        last = index_op("add", extents[uid], Const(-1))
        return index_op("min", Affine.of(value).expr(), last) if uid in overrun else value

    offsets = stage.axis_values(extents, of_pieces, note)
    safe_offsets = stage.axis_values(extents, of_pieces, clamp) if overrun else offsets
    values, clamped = {}, {}
    for axis, part, offset, safe_offset in zip(
        stage.axes, whole, offsets, safe_offsets, strict=True
    ):
        value = part.base + Affine.of(offset)
        safe = (part.base + Affine.of(safe_offset)).expr()
        last = Affine.of(axis.bound) - 1 if axis.bound and is_sized(axis.bound) else None
        if last and guard(last - value, axis in op.axes, axis.bound):
            held = index_op("min", value.expr(), last.expr())
            safe = held if safe == value.expr() else index_op("min", held, safe)
        if part.base.terms:
            if not part.base.never_negative() and guard(value, True):
                safe = index_op("max", safe, ZERO)
            room = Affine((), axis.extent - 1)
            if not last and not (room - part.last).never_negative() and guard(room - value, True):
                safe = index_op("min", safe, room.expr())
        values[axis], clamped[axis] = value.expr(), safe
    return StageBounds(
        outer, tuple(loops), region, values, clamped, tuple(guards), frozenset(reducing)
    )


def with_ranges(state: StateObject) -> StateObject:
    """The same state, with the range of every loop filled in."""
    stages = list(state.stages)
    for stage_id, bounds in infer_bounds(state).items():
        stage = stages[stage_id]
        starts: list[int | str] = [_start_text(part.base, bounds.outer) for part in bounds.region]
        start_of = dict(enumerate([*starts, *(axis.start for axis in stage.compute.reduce_axes)]))
        iters = tuple(
            replace(loop.iterator, range=Range.of(loop.extent, start_of.get(loop.iterator.uid, 0)))
            if not stage.varies(loop.iterator.uid)
            else loop.iterator
            for loop in bounds.loops
        )
        stages[stage_id] = replace(stage, iters=iters)
    return replace(state, stages=tuple(stages))


def _start_text(base: Affine, outer: tuple[Loop, ...]) -> int | str:
    """A region's start as Ansor printed it, in terms of te's names for the loops."""
    if not base.terms:
        return base.const
    digits: dict[Var, Expr] = {}
    for loop in outer:
        it, below = loop.iterator, loop.extent
        for piece in loop.pieces:
            digit: Expr = Var(it.var_name)
            if piece.name != it.name and not it.name.startswith(piece.name + "@"):
                digit = Apply("floormod", (digit, Const(below)))
            below //= piece.extent
            digits[piece] = index_op("floordiv", digit, Const(below))
    return format_expr(substitute(base.expr(), digits)).replace(" + -", " - ")
