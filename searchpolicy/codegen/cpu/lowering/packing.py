"""On a CPU a pack is a dense buffer in the order of its reader's loops, filled by vectors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from searchpolicy.codegen.lowering.digits import split_index
from searchpolicy.codegen.lowering.guards import guarded_nest, or_zero, possible, run_time_stops
from searchpolicy.codegen.lowering.packing import Pack, Packs, source_stride
from searchpolicy.codegen.lowering.statements import NOTHING, For, Statement, Store
from searchpolicy.codegen.lowering.storage import Storage, temporary
from searchpolicy.ir.definition.affine import Affine, element_step
from searchpolicy.ir.definition.expr import (
    ZERO,
    Apply,
    Expr,
    Load,
    Tensor,
    Var,
    free_vars,
    itemsize,
    substitute,
)
from searchpolicy.ir.schedule.bounds import Loop, StageBounds
from searchpolicy.ir.schedule.layouts import Layout, digits_of, indices_of, layout_of
from searchpolicy.ir.schedule.loops import PARALLEL, PLAIN, UNROLL, VECTORIZE
from searchpolicy.ir.schedule.packs import fills_lanes, packed_type
from searchpolicy.support.errors import ScheduleError

from .dot_packs import (
    converted,
    copy_of_words,
    in_source_order,
    needs_zero_terms,
    term_axes,
    terms_of,
)
from .masking import (
    held_inside,
    power_of_two,
    tolerates_idle_lanes,
    vector_loop,
    zero_unless,
)
from .transposing import LEAST_LANES, MOST_ROWS, transposed

_WIDEST_COPY, _MOST_TURNED = 64, 16
_LEAST_COPY = 16  # The elements that repay a task's division of its number.


class CpuPacks(Packs):
    """Packs whose layout follows the loops, unless the user has pinned it."""

    def _laid_out(self, stage_id: int, read_id: int, value: Expr, depth: int) -> Pack:
        stage, bounds = self._state.stages[stage_id], self._bounds[stage_id]
        read, name = stage.compute.reads[read_id], self._name(stage_id, read_id)
        if layout := dict(stage.layouts).get(read_id):
            return self._pinned(stage_id, name, read, layout)
        is_ahead = read_id in dict(stage.ahead)
        value = value if is_ahead else converted(value, packed_type(stage, read))
        source = self._source(stage_id, value)
        if value == read and is_ahead:
            if any(isinstance(index, Apply) for index in read.indices):
                # A clamped axis would hide that several terms share an element.
                source = held_inside(self._storage.place(_at(read, bounds.values)))
        source = self._with_zero_terms(stage_id, source)
        inner, used = bounds.chain[depth:], free_vars(source)
        pieces = tuple(piece for loop in inner for piece in loop.pieces if piece in used)
        if stage.dot_instruction and not is_ahead and not fills_lanes(stage, read):
            pieces = in_source_order(pieces, source)
        shape = tuple(piece.extent for piece in pieces)
        lengths = self._lengths(stage_id, source, pieces)
        buffer = temporary(name, shape, source.dtype, lengths)
        if not _has_parallel(bounds.chain[:depth]):
            buffer = replace(buffer, scope="global")
        return Pack(Load(buffer, pieces), value, source, pieces, bounds.chain[:depth], inner)

    def _lengths(
        self, stage_id: int, source: Expr, pieces: tuple[Var, ...]
    ) -> tuple[Expr | None, ...]:
        """The bound of each dimension of a pack that counts the tiles of an axis that varies."""
        bounds, lengths = self._bounds[stage_id], dict[Var, Expr]()
        running = {piece for loop in bounds.chain for piece in loop.pieces}
        for slack in self._sized_slacks(stage_id):
            piece = min(pieces, key=slack.factor, default=None)
            if piece is None or (piece is pieces[-1] and piece.extent <= _WIDEST_COPY):
                continue
            if stop := run_time_stops([piece], possible([slack], running - {piece})).get(piece):
                if source_stride(source, piece) == 1:  # It may be copied in whole vectors.
                    whole = (Affine.of(stop) + (_MOST_TURNED - 1)).divide(_MOST_TURNED)[0]
                    stop = (whole * _MOST_TURNED).expr()
                lengths[piece] = stop
        return tuple(map(lengths.get, pieces))

    def _pinned(self, stage_id: int, name: str, read: Load, layout: Layout) -> Pack:
        stage = self._state.stages[stage_id]
        if stage.dot_instruction and any(a.extent % terms_of(stage) for a in term_axes(stage)):
            raise ScheduleError("A pinned layout has no zeros for a dot product's last terms.")
        buffer = Tensor(name, tuple(extent for _, extent in layout), read.dtype)
        pieces = tuple(Var(f"p{n}", extent) for n, extent in enumerate(buffer.shape))
        source = held_inside(Load(read.tensor, indices_of(layout, pieces, len(read.indices))))
        digits = digits_of(layout, _at(read, self._bounds[stage_id].values).indices)
        return Pack(held_inside(Load(buffer, digits)), read, source, pieces, (), ())

    def layout(self, stage_id: int, read_id: int) -> Layout | None:
        """The pack's layout, or None if it is no mere rearrangement, as where it repeats."""
        stage, pack = self._state.stages[stage_id], self.plans[stage_id, read_id]
        if read_id in dict(stage.layouts):
            return dict(stage.layouts)[read_id]
        indices = _at(stage.compute.reads[read_id], self._bounds[stage_id].values).indices
        return layout_of(indices, pack.pieces)

    def _with_zero_terms(self, stage_id: int, source: Expr) -> Expr:
        """`source`, with zeros past the reduction's end if a dot product would sum those terms."""
        if not needs_zero_terms(self._state.stages[stage_id]):
            return source
        slacks = [g.slack for g in self._bounds[stage_id].guards if not g.spatial]
        return or_zero([s for s in slacks if s.variables() <= free_vars(source)], source)

    def plain_copy(self, stage_id: int, read_id: int) -> Statement:
        """Plain loops that fill the pack. They compile fast, which suits a pack made once."""
        pack = self.plans[stage_id, read_id]
        buffer = pack.element.tensor
        store = Store(buffer.name, (Load(buffer, pack.pieces),), (pack.source,))
        return guarded_nest([For((piece,)) for piece in pack.pieces], [], store)

    def _along(self, stage_id: int, pack: Pack, lane: Var) -> Expr | None:
        """The source as a vector along `lane`, if zeros past an edge do its reader no harm."""
        bounds = self._bounds[stage_id]
        if not tolerates_idle_lanes(*self._state.inlined_op(stage_id).body):
            return None
        source = with_idle_lanes(pack.value, bounds.clamped, lane, bounds, self._storage)
        # The pack of a group's scales has no loop over its terms, which the test of an edge needs.
        absent = {piece for loop in pack.inner for piece in loop.pieces} - {*pack.pieces}
        if source is None or free_vars(source) & absent:
            return None
        return self._with_zero_terms(stage_id, source)

    def _run_in_memory(self, stage_id: int, pack: Pack, last: Var) -> list[Var]:
        """`last`, and the pieces that carry on from it, as a kernel's rows do from its columns.

        Only an argument may be indexed past the end of a dimension.
        """
        run, definition = [last], self._state.definition
        assert definition
        if not isinstance(pack.source, Load) or pack.source.tensor not in definition.arguments:
            return run
        guarded = {var for g in self._bounds[stage_id].guards for var in g.slack.variables()}
        for piece in reversed(pack.pieces[: pack.pieces.index(last)]):
            follows = element_step(pack.source, piece) == prod(p.extent for p in run)
            if not follows or guarded.intersection((piece, last)):
                break
            run.insert(0, piece)
        return run

    def _turned_copy(self, stage_id: int, pack: Pack, run: list[Var]) -> Statement | None:
        """Load vectors along the `run` of pieces, and store them along the pack's last."""
        row, name, along = pack.pieces[-1], pack.element.tensor.name, run[-1]
        length = prod(piece.extent for piece in run)
        in_register = self._state.register_bytes // max(itemsize(pack.source.dtype), 4)
        lane = Var(along.name, min(in_register, power_of_two(length)))
        source = self._along(stage_id, pack, along)
        if not source or lane.extent < LEAST_LANES or row.extent > MOST_ROWS:
            return None
        block = Var(along.name, -(-length // lane.extent))
        place = Affine.of(block) * lane.extent + Affine.of(lane)
        room = [s for s in [Affine((), length - 1) - place] if not s.never_negative()]
        source = substitute(source, dict.fromkeys(run, ZERO) | {along: place.expr()})
        value = zero_unless(room, source, lane)
        target = substitute(pack.element, split_index(place, run))

        def write(turned: Expr) -> Statement:
            assert isinstance(target, Load)
            loops = [For((lane,), NOTHING, PLAIN if room else UNROLL), vector_loop(row, NOTHING)]
            return guarded_nest(loops, room, Store(name, (target,), (turned,)))

        first = {along: (Affine.of(block) * lane.extent).expr()}
        slacks = self._within_size(stage_id, pack, [p for p in pack.pieces if p is not row])
        slacks = [Affine.of(substitute(slack.expr(), first)) for slack in slacks]
        return guarded_nest([For((block,))], slacks, transposed(name, row, lane, value, write))

    def _rows(self, stage_id: int, pack: Pack) -> tuple[Statement, list[Var]]:
        """The innermost loops of the copy, and the pieces that they leave."""
        *rest, last = pack.pieces
        if self._state.stages[stage_id].dot_instruction:
            if words := copy_of_words(pack, self._bounds[stage_id], self._storage):
                return words, rest[:-1]
        source, stride = pack.source, source_stride(pack.source, last)
        adjacent = [piece for piece in rest if source_stride(pack.source, piece) == 1]
        if stride > 2 and adjacent:
            run = self._run_in_memory(stage_id, pack, max(adjacent, key=lambda p: p.extent))
            if turned := self._turned_copy(stage_id, pack, run):
                return turned, [piece for piece in rest if piece not in run]
        is_lane = any(last in o.pieces and o.iterator.annotation == VECTORIZE for o in pack.inner)
        is_vector = last.extent <= _WIDEST_COPY and (is_lane or stride == 1)
        if is_vector and stride <= 2:
            source = self._along(stage_id, pack, last) or source
        store = Store(pack.element.tensor.name, (pack.element,), (source,))
        if is_vector:
            return vector_loop(last, store), rest
        slacks = self._within_size(stage_id, pack, list(pack.pieces))
        return guarded_nest([For((last,), store)], slacks, store), rest

    def copy(self, stage_id: int, read_id: int) -> Statement:
        """Read the source in its own order, but write the innermost dimension as a vector."""
        pack = self.plans[stage_id, read_id]
        if not pack.pieces or not pack.inner:
            return self.plain_copy(stage_id, read_id)
        body, rest = self._rows(stage_id, pack)
        rest.sort(key=lambda piece: -source_stride(pack.source, piece))
        shared: list[Var] = []
        if _has_parallel(pack.inner) and not _has_parallel(pack.outer):
            # Threads that later read one part of the pack had better have written it.
            shared = [p for o in pack.inner if _has_parallel([o]) for p in o.pieces if p in rest]
            shared = shared or rest[:1]
            if not self._sized_slacks(stage_id):  # A task would divide by a size.
                shared = _enough_tasks(pack, shared, rest)
        loops = [For((piece,)) for piece in rest if piece not in shared]
        if shared:
            loops.insert(0, For(tuple(shared), NOTHING, PARALLEL))
        return guarded_nest(loops, self._within_size(stage_id, pack, rest), body)

    def _sized_slacks(self, stage_id: int) -> list[Affine]:
        """Tests that leave out the whole tiles past a size that varies, which nothing reads."""
        bounds, reader = self._bounds[stage_id], self._state.stages[stage_id]
        tile = bounds.loops[len(bounds.loops) if reader.tile_start is None else reader.tile_start :]
        # A dot product's shift is summed over all of a tile's terms, so they must be zeros.
        whole = {
            piece
            for loop in tile
            for piece in loop.pieces
            if loop.iterator.annotation or reader.dot_instruction or piece not in bounds.reducing
        }
        return possible([guard.slack for guard in bounds.guards if guard.length], whole)

    def _within_size(self, stage_id: int, pack: Pack, copied: Sequence[Var]) -> list[Affine]:
        inner = {piece for loop in pack.inner for piece in loop.pieces}
        return possible(self._sized_slacks(stage_id), inner - set(copied))

    def within_size(self, stage_id: int, read_id: int) -> list[Affine]:
        """The tests of the part of a pack that is filled."""
        pack = self.plans[stage_id, read_id]
        return self._within_size(stage_id, pack, pack.pieces)


def _enough_tasks(pack: Pack, shared: list[Var], rest: list[Var]) -> list[Var]:
    """The `shared` pieces, and more, until the copy has tasks for as many threads as its reader."""
    wanted = prod(p.extent for loop in pack.inner if _has_parallel([loop]) for p in loop.pieces)
    for piece in [piece for piece in rest if piece not in shared]:
        tasks = prod(p.extent for p in shared)
        if tasks >= wanted or pack.element.tensor.size < _LEAST_COPY * tasks * piece.extent:
            break
        shared = [*shared, piece]
    return shared


def _at(read: Load, values: dict[Var, Expr]) -> Load:
    return Load(read.tensor, tuple(substitute(index, values) for index in read.indices))


def with_idle_lanes(
    value: Expr,
    axes: dict[Var, Expr],
    lane: Var,
    bounds: StageBounds,
    storage: Storage,
    packs: Sequence[Tensor] = (),
) -> Expr | None:
    """`value` at `axes`, but with lanes past an edge reading zeros, not a clamped element.

    None if that could go wrong. `packs` hold whole vectors, and so are read with no mask.
    """
    if not tolerates_idle_lanes(value):
        return None
    moving = {axis: at for axis, at in bounds.values.items() if lane in free_vars(at)}
    slacks = [guard.slack for guard in bounds.guards if lane in guard.slack.variables()]
    placed = storage.place_all(substitute(value, axes | moving))
    return zero_unless(slacks, placed, lane, packs)


def _has_parallel(loops: tuple[Loop, ...] | list[Loop]) -> bool:
    return any(loop.pieces and loop.iterator.annotation == PARALLEL for loop in loops)
