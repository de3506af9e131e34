"""Write out the loop program of a State."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod
from typing import ClassVar

from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import Expr, Load, Var, free_vars, substitute
from searchpolicy.ir.schedule.bounds import Loop, infer_bounds
from searchpolicy.ir.schedule.limits import LARGEST_UNROLL
from searchpolicy.ir.schedule.loops import (
    ANNOTATIONS,
    PARALLEL,
    PLAIN,
    TENSORIZE,
    UNROLL,
    VECTORIZE,
    VTHREAD,
    Kind,
)
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.support.errors import ScheduleError

from .guards import guarded_loop, specialised
from .opaque import opaque_statement
from .packing import Packs
from .statements import NOTHING, Address, For, If, Scope, Statement, Store
from .storage import Storage

# Wider vectors only make LLVM slow; it vectorises such a loop well by itself.
WIDEST_VECTOR = 128
_COPIED = (UNROLL, VTHREAD)


class Program(ABC):
    """The loop program of a state. Each device's subclass sets `storage` and `packs`."""

    storage: Storage
    packs: Packs

    def __init__(self, state: StateObject) -> None:
        assert state.definition
        self.state, self.definition = state, state.definition
        self.bounds = infer_bounds(state)
        self.arguments = state.definition.arguments

    @abstractmethod
    def _stage(self, stage_id: int) -> Statement:
        """The loops of a stage, with all that is attached to them."""

    def _in_one_thread(self, statement: Statement) -> Statement:
        return statement

    def _pack(self, stage_id: int, read_id: int) -> Scope:
        """The copy into a pack, and the buffers that must live as long as its reader's loops."""
        return Scope((self.packs.copy(stage_id, read_id),), (self.packs.buffer(stage_id, read_id),))

    def at(self, place: tuple[int, int] | None) -> Scope:
        """The stages and packs at one loop, or at the root: producers first."""
        state = self.state
        if place is None:
            placed = [n for n in self.bounds if state.stages[n].location is None]
            placed += [n for n, stage in enumerate(state.stages) if stage.compute.opaque]
        else:
            placed = state.attached.get(place, [])
        # A pack follows its producers, and precedes the nest that holds its reader.
        items = [(stage_id, True, 0) for stage_id in placed]
        items += [(stage_id, False, read_id) for stage_id, read_id in state.packed.get(place, ())]
        parts = [
            self._stage_scope(stage_id) if is_stage else self._pack(stage_id, read_id)
            for stage_id, is_stage, read_id in sorted(items)
        ]
        return joined(parts)

    def _stage_scope(self, stage_id: int) -> Scope:
        op, buffers = self.state.stages[stage_id].compute, self.storage.buffers_of(stage_id)
        if not op.opaque:
            return Scope((self._stage(stage_id),), buffers)
        statement, scratch = opaque_statement(op, self.storage)
        return Scope((self._in_one_thread(statement),), scratch + buffers)


def joined(parts: Sequence[Scope]) -> Scope:
    """One scope, in which the buffers of all the parts live to the end."""
    body = tuple(statement for part in parts for statement in part.body)
    return Scope(body, tuple(buffer for part in parts for buffer in part.buffers))


class StageWriter:
    """What writing one stage's loops takes on any device. It refuses loops that cannot run."""

    device: ClassVar[str]
    annotations: ClassVar[Collection[int]]  # Those that the device can run.
    skips_dead_tiles: ClassVar[bool] = False

    def __init__(self, program: Program, stage_id: int) -> None:
        self.program, self.stage_id = program, stage_id
        self.stage = program.state.stages[stage_id]
        self.op = program.packs.packed_op(stage_id)
        self.bounds = program.bounds[stage_id]
        self.loops = self.bounds.loops
        self.slacks = [guard.slack for guard in self.bounds.guards]
        self.targets = tuple(self._element(self.bounds.values))
        kinds = [loop.iterator.iter_kind for loop in self.loops]
        self.mixed = Kind.MIXED in kinds
        self.first_reduction = (
            kinds.index(Kind.REDUCTION) if Kind.REDUCTION in kinds else len(kinds)
        )
        self.reducing = self.bounds.reducing  # The pieces that TVM is told reduce.
        self.ahead: tuple[Address, ...] = ()  # What its vector loop prefetches.
        self.max_unroll = max(self.stage.max_unroll, 0)
        places = (*program.state.attached, *program.state.packed)
        self.hosts = [p[1] for p in places if p and p[0] == stage_id]  # Loops that hold something.
        self._check()

    def _check(self) -> None:
        state, name = self.program.state, self.stage.name
        tile = self.stage.tile_start
        if self.op.live and not self.skips_dead_tiles:
            raise ScheduleError(f"{name} has dead tiles, which a {self.device} cannot skip.")
        for position, loop in enumerate(self.loops):
            it = loop.iterator
            if self._may_reduce_in_lanes(position):
                continue
            if it.annotation not in self.annotations:
                word = ANNOTATIONS[it.annotation]
                raise ScheduleError(
                    f"{it.name} of {name} is marked {word}, which a {self.device} cannot run."
                )
            if it.annotation in (PARALLEL, VECTORIZE) and self.bounds.reducing & set(loop.pieces):
                raise ScheduleError(
                    f"{it.name} of {name} reduces, so its iterations cannot run side by side. "
                    "Use rfactor first, or make it the innermost loop of a tile that accumulates."
                )
            if (length := self._length(position)) is not None:
                if free_vars(length) & pieces_of(self.loops[position:]):
                    raise ScheduleError(
                        f"{it.name} of {name} must be inside the loops that its length depends on."
                    )
        unrolled = prod(o.extent for o in self.bounds.chain if o.iterator.annotation in _COPIED)
        if unrolled > LARGEST_UNROLL:
            raise ScheduleError(f"{name} unrolls more than {LARGEST_UNROLL} iterations.")
        if tile is not None and self.mixed:
            raise ScheduleError(f"{name} cannot accumulate: it fuses spatial and reduction loops.")
        # The first value is written outside these loops, and the tile is stored outside them.
        start = min(self.first_reduction, len(self.loops) if tile is None else tile)
        if self.mixed:
            start = 0
        for load in state.inlined_op(self.stage_id).early_reads:
            producer = self.program.bounds.get(state.producer_of[load.tensor])
            if producer and len(producer.outer) > len(self.bounds.outer) + start:
                raise ScheduleError(
                    f"{load.tensor.name} is attached inside the reduction it starts."
                )
        if tile is not None and self.hosts:
            if pieces_of(self.loops[tile : max(self.hosts) + 1]) - self.bounds.reducing:
                raise ScheduleError(f"Nothing can be attached inside the register tile of {name}.")

    def _may_reduce_in_lanes(self, position: int) -> bool:
        return False

    def _length(self, position: int) -> Expr | None:
        """The length of a loop, if it varies. Past an edge it is that of the last real row."""
        uid = self.loops[position].iterator.uid
        if not self.stage.varies(uid):
            return None
        return self._evaluate([self.op.length_of[self.stage.axes[uid]]], self.bounds.clamped)[0]

    def _is_dot(self, loop: Loop) -> bool:
        return bool(self.stage.dot_instruction) and loop.iterator.annotation == TENSORIZE

    def _element(self, values: dict[Var, Expr]) -> list[Load]:
        indices = tuple(values[axis] for axis in self.op.axes)
        return [self.program.storage.place(Load(tensor, indices)) for tensor in self.op.outputs]

    def _evaluate(self, exprs: Sequence[Expr], values: dict[Var, Expr]) -> tuple[Expr, ...]:
        return tuple(self.program.storage.place_all(substitute(expr, values)) for expr in exprs)

    def _first_values(self, values: dict[Var, Expr]) -> tuple[Expr, ...]:
        assert self.op.reducer
        return self._evaluate(self.op.init or self.op.reducer.identity, values)

    def _statement(
        self, targets: tuple[Load, ...], values: dict[Var, Expr], terms: tuple[Expr, ...] = ()
    ) -> Statement:
        op = self.op
        results = terms or self._evaluate(op.body, values)
        if op.reducer:
            results = op.reducer.combine(targets, results)
        store = Store(op.name, targets, results, self.reducing, self.ahead)
        return If(self._evaluate([op.where], values)[0], store) if op.where else store

    def _around(
        self, position: int, body: Statement, slacks: list[Affine], may_specialise: bool
    ) -> Statement:
        """`body` in the loop at `position`, after whatever is attached there."""
        loop, stage = self.loops[position], self.stage
        if any(stage.position(uid, outermost=True) == position for uid in stage.skipped):
            return NOTHING
        inside = self.program.at((self.stage_id, position))
        if inside.body:
            body = Scope((*inside.body, body), inside.buffers)
        if not loop.pieces:
            return body
        pragma = stage.max_unroll_at
        unrolls = pragma is not None and position >= stage.position(pragma, outermost=True)
        max_unroll = self.max_unroll if unrolls else 0
        written = replace(self._empty_loop(position), body=body, max_unroll=max_unroll)
        fitted = guarded_loop(written, slacks, pieces_of(self.loops[position + 1 :]))
        if fitted is written and may_specialise and not written.masks:
            return specialised(written)
        return fitted

    def _annotation(self, position: int) -> int:
        """The loop's annotation, dropped where the runtime could not honour it."""
        loop = self.loops[position]
        annotation = loop.iterator.annotation
        if annotation == PARALLEL:
            outer = self.bounds.outer + self.loops[:position]
            if any(o.pieces and o.iterator.annotation in (PARALLEL, VECTORIZE) for o in outer):
                return PLAIN
        if annotation == VECTORIZE:
            hosts = any(n >= position for n in self.hosts)
            nested = any(
                (o.pieces and o.iterator.annotation > UNROLL and not self._is_dot(o))
                or self.stage.varies(o.iterator.uid)
                for o in self.loops[position + 1 :]
            )
            in_tile = (self.stage.tile_start or 0) > position
            if hosts or nested or in_tile or loop.extent > WIDEST_VECTOR:
                return PLAIN
        return annotation

    def _empty_loop(self, position: int) -> For:
        pieces, annotation = self.loops[position].pieces, self._annotation(position)
        return For(pieces, NOTHING, annotation, self._length(position))

    def _spatial_loops(self, position: int) -> list[For]:
        """Empty copies of the spatial loops from `position` inwards."""
        return [
            self._empty_loop(n)
            for n, loop in enumerate(self.loops)
            if n >= position and loop.pieces and loop.iterator.iter_kind == Kind.SPATIAL
        ]

    def _tile_values(self) -> dict[Var, Expr]:
        """The axes inside a register tile, where overhanging rows repeat the last real one."""
        return self.bounds.values | {axis: self.bounds.clamped[axis] for axis in self.op.axes}

    def _reducing_outside(self, position: int) -> list[Var]:
        return [p for o in self.loops[:position] for p in o.pieces if p in self.bounds.reducing]

    def _slacks(self, spatial: bool) -> list[Affine]:
        """Those of the spatial axes, or those of the reduction axes."""
        return [guard.slack for guard in self.bounds.guards if guard.spatial == spatial]


def pieces_of(loops: Sequence[Loop]) -> set[Var]:
    return {piece for loop in loops for piece in loop.pieces}
