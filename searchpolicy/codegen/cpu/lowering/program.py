"""Write out the loop program of a state for a CPU."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from searchpolicy.codegen.lowering.guards import (
    certain,
    guarded,
    guarded_nest,
    holds,
    possible,
)
from searchpolicy.codegen.lowering.packing import element_stride
from searchpolicy.codegen.lowering.program import Program, StageWriter, joined, pieces_of
from searchpolicy.codegen.lowering.skipping import Skips
from searchpolicy.codegen.lowering.statements import (
    NOTHING,
    For,
    If,
    Intrinsic,
    Scope,
    Statement,
    Store,
)
from searchpolicy.codegen.lowering.storage import Storage
from searchpolicy.codegen.sketches.predicates import border_tests, needs_tiling, streamed_reads
from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import Const, Expr, Load, Var, substitute
from searchpolicy.ir.definition.index_checks import IndexCheck
from searchpolicy.ir.schedule.loops import (
    PARALLEL,
    PLAIN,
    UNROLL,
    VECTORIZE,
)
from searchpolicy.ir.schedule.preparing import prepared_stages, prepared_tensors
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.support.errors import ScheduleError

from . import tables
from .bit_fields import with_float_fields
from .borders import with_interior
from .dot_product import DotProducts, axes_in_dots
from .edges import edges_of, versioned
from .extrema import with_unblended_extremum
from .group_scales import with_scales_outside
from .in_place import kept_in_outputs
from .masking import FREE_MASK_BYTES, masked, power_of_two, vector_loop
from .mirroring import mirrored
from .packing import CpuPacks, with_idle_lanes
from .peeling import peeled
from .prefetching import elements_ahead, next_panel, next_pinned_panel
from .register_tile import RegisterTile
from .remainders import remainders_of, with_remainders
from .softmax import with_softmax_maths
from .streams import later_block
from .transposing import LEAST_LANES, MOST_ROWS, transposed
from .uncached import with_streams

# LLVM can take minutes over a longer straight run of minima or maxima of one element.
_LONGEST_EXTREMUM = 16


class CpuProgram(Program):
    """A program for a CPU. One that `takes_packs` gets packs in place of its constants."""

    packs: CpuPacks

    def __init__(self, state: StateObject, takes_packs: bool = False) -> None:
        super().__init__(state)
        self.storage = Storage(state, self.bounds, kept_in_outputs(state, self.bounds))
        # For each argument that comes as the stages that are made of it, their buffer.
        self.prepared = {
            n: self.storage.join(f"{self.arguments[n].name}.packed", tensors)
            for n, tensors in (prepared_tensors(state) if takes_packs else {}).items()
        }
        self._stages_ahead = prepared_stages(state) if takes_packs else {}
        self.packs = CpuPacks(state, self.bounds, self.storage)
        # For each argument that comes packed, its reader and the read.
        self.given = {
            argument: (stage_id, read_id)
            for stage_id, stage in enumerate(state.stages if takes_packs else ())
            for read_id, argument in stage.ahead
        }
        packs = self.prepared | {n: self.packs.buffer(*read) for n, read in self.given.items()}
        self.arguments = tuple(packs.get(n, tensor) for n, tensor in enumerate(self.arguments))

    @cached_property
    def dots(self) -> dict[int, DotProducts]:
        found = {}
        for stage_id, bounds in self.bounds.items():
            if (stage := self.state.stages[stage_id]).dot_instruction:
                axes = axes_in_dots(stage, bounds)
                product = substitute(self.packs.packed_op(stage_id).body[0], axes)
                found[stage_id] = DotProducts(stage, bounds, self.storage.place_all(product))
        return found

    @cached_property
    def index_checks(self) -> list[IndexCheck]:
        """The checks that the kernel makes. Those on a packed constant are left to its packer."""
        packed = {self.definition.arguments[n] for n in self.given}
        return [c for c in self.definition.index_checks if packed.isdisjoint(c.tensors)]

    def body(self) -> Scope:
        return self._in_vectors(self.at(None))

    def preparation(self, argument: int) -> Scope:
        """The stages that fill the pack of one of the `prepared` arguments."""
        ours = (n for n, source in sorted(self._stages_ahead.items()) if source == argument)
        roots = (n for n in ours if not self.state.stages[n].location)
        return self._in_vectors(joined([Program._stage_scope(self, n) for n in roots]))

    def _stage_scope(self, stage_id: int) -> Scope:
        is_ahead = stage_id in self._stages_ahead and not self.state.stages[stage_id].location
        return NOTHING if is_ahead else super()._stage_scope(stage_id)

    def _in_vectors(self, loops: Scope) -> Scope:
        streamed = {stage.compute.outputs[0] for stage in self.state.stages if stage.streams}
        # A masked store cannot pass the caches, so whole vectors need a version with no mask.
        mask_bytes = min(self.state.register_bytes, FREE_MASK_BYTES // (2 if streamed else 1))
        whole = masked(peeled(loops), mask_bytes, self.arguments)
        if self.state.register_bytes == tables.REGISTER_BYTES:
            whole = tables.with_tables(whole)
        whole = with_streams(with_float_fields(whole), streamed)
        assert isinstance(whole, Scope)
        return whole

    def _stage(self, stage_id: int) -> Statement:
        return _CpuStageWriter(self, stage_id).write()

    def _pack(self, stage_id: int, read_id: int) -> Scope:
        if (stage_id, read_id) in self.given.values():
            return NOTHING
        copy, dots = super()._pack(stage_id, read_id), self.dots.get(stage_id)
        if dots and dots.vector.tensor is copy.buffers[0]:
            return joined([copy, dots.after_packing(self.packs.within_size(stage_id, read_id))])
        return copy


class _CpuStageWriter(StageWriter):
    """Adds register tiles, masks, prefetches, and versions for sizes that vary."""

    device, annotations = "CPU", {PLAIN, UNROLL, VECTORIZE, PARALLEL}
    skips_dead_tiles = True

    def __init__(self, program: CpuProgram, stage_id: int) -> None:
        self._dots = program.dots.get(stage_id)
        super().__init__(program, stage_id)
        self.skips = Skips(self.stage, self.bounds, program.storage)
        if self._dots and self.skips.terms:
            raise ScheduleError(f"A dot product cannot skip the dead terms of {self.op.name}.")
        self.edges = edges_of(self.stage, self.bounds)
        if self.stage.prefetches and (self.stage.tile_start is None or not needs_tiling(self.op)):
            self.ahead = elements_ahead(
                program.state, stage_id, self.bounds, self.targets[0].tensor
            )
        if self.op.reducer_kind in ("min", "max") and self.op.reduction_size > _LONGEST_EXTREMUM:
            self.max_unroll = min(self.max_unroll, _LONGEST_EXTREMUM)
        if program.state.vector_math:
            self.op = with_softmax_maths(program.definition, self.op)
        if self.stage.tile_start is not None and len(self.op.reads) == 1 and not self.op.init:
            self.op = with_unblended_extremum(self.op, program.state.register_bytes)

    def write(self) -> Statement:
        slacks = self.slacks + self.skips.results
        nest = self._nest(0, slacks)
        if self.mixed:
            nest = Scope((self._initialise_region(), nest))
        nest = guarded(possible(slacks, pieces_of(self.loops)), nest)
        if self.op.mirror is None:
            return nest
        buffer = self.program.storage.buffer(self.op.outputs[0])
        is_parallel = any(loop.iterator.annotation == PARALLEL for loop in self.loops)
        return Scope(
            (nest, mirrored(self.op, buffer, self.program.state.register_bytes, is_parallel))
        )

    def _may_reduce_in_lanes(self, position: int) -> bool:
        """Whether a tile has a partial result for each lane, or an instruction sums the terms."""
        loop, tile = self.loops[position], self.stage.tile_start
        is_last = tile is not None and tile <= position == len(self.loops) - 1
        is_vector = loop.iterator.annotation == VECTORIZE or self._is_dot(loop)
        return is_last and is_vector and len(loop.pieces) <= 1

    def _empty_loop(self, position: int) -> For:
        loop = super()._empty_loop(position)
        if loop.annotation != VECTORIZE or len(loop.pieces) != 1:
            return loop
        is_innermost = all(not o.pieces or self._is_dot(o) for o in self.loops[position + 1 :])
        return replace(loop, masks=is_innermost)

    def _nest(
        self, position: int, slacks: list[Affine], tile: RegisterTile | None = None
    ) -> Statement:
        """The loops from `position` inwards. Inside a register tile, `tile` is that tile."""
        nest = self._unversioned(position, slacks, tile)
        inner = pieces_of(self.loops[position:])
        ragged = [s for s in slacks if s in self.skips.terms and s.variables() & inner]
        if tile and position == self._straight_from and ragged:
            untested = self._unversioned(position, [s for s in slacks if s not in ragged], tile)
            nest = If(holds(certain(ragged, inner)), untested, nest)
        if tile and position == self._straight_from:
            if tests := border_tests(self.program.state, self.stage_id):
                nest = with_interior(nest, tests, self.bounds, self._tile_values(), inner)
        if tile and position == self._straight_from and self.stage.prefetches:
            fetches = [*self._weights_ahead(), *self._rows_ahead()]
            nest = Scope((*fetches, nest)) if fetches else nest
        starts_tile = tile is None and position == self.stage.tile_start
        here = [e for e in self.edges if (e.position, e.is_round_tile) == (position, starts_tile)]
        has_free_masks = self.program.state.register_bytes >= FREE_MASK_BYTES
        remainders = remainders_of(self.stage, self.bounds, has_free_masks) if starts_tile else []
        return with_remainders(nest, remainders, lambda whole: versioned(whole, here))

    def _weights_ahead(self) -> list[Intrinsic]:
        if not self.stage.prefetches:
            return []
        outside = (*self.bounds.outer, *self.loops[: self._straight_from])
        tile, pinned, fetches = self.loops[self._straight_from :], dict(self.stage.layouts), []
        for read, _ in self.stage.ahead:
            at = self.program.storage.place_all(
                self.program.packs.plans[self.stage_id, read].element
            )
            if isinstance(at, Load) and read in pinned:
                fetches += next_pinned_panel(at, outside, tile, self.bounds)
            elif isinstance(at, Load):
                fetches += next_panel(at, outside, tile)
        for load in self._evaluate(
            self.op.reads if self.stage.prepares else (), self.bounds.values
        ):
            if isinstance(load, Load) and load.tensor in self.program.arguments:
                fetches += next_pinned_panel(load, outside, tile, self.bounds)
        return fetches

    def _rows_ahead(self) -> list[Intrinsic]:
        inputs = () if self.stage.ahead else self.program.definition.inputs
        reads = (read for read in streamed_reads(self.op) if read.tensor in inputs)
        placed = (substitute(read, self.bounds.values) for read in reads)
        loops, start = self.loops[: self._straight_from], self.stage.tile_start or 0
        return [c for at in placed if isinstance(at, Load) for c in later_block(at, loops, start)]

    def _unversioned(
        self, position: int, slacks: list[Affine], tile: RegisterTile | None
    ) -> Statement:
        if tile is None and position == self.stage.tile_start:
            return self._accumulated(position)
        if tile and self._dots and position == self._straight_from:
            return self._dots.update(tile.element, tile.loops)
        if position == len(self.loops) - 2 and (turned := self._turned()):
            return turned
        starts_terms = not tile and position == (0 if self.mixed else self.first_reduction)
        terms = self.skips.terms if starts_terms and self.stage.tile_start is None else []
        slacks = slacks + terms
        if position == len(self.loops):
            if tile:
                return self._statement((tile.element,), self._tile_values(), self._tile_terms())
            nest = self._statement(self.targets, self.bounds.values)
        else:
            body = self._nest(position + 1, slacks, tile)
            nest = self._around(position, body, slacks, tile is None)
            inside = [e for e in self.edges if e.position == position + 1 and not e.is_round_tile]
            nest = inside[0].with_last_apart(nest) if len(inside) == 1 else nest
        nest = guarded(possible(terms, pieces_of(self.loops[position:])), nest)
        starts_here = position == self.first_reduction and not self.mixed
        if self.op.reducer and starts_here and self.stage.tile_start is None:
            return Scope((self._initialise(position), nest))
        return nest

    def _turned(self) -> Statement | None:
        """The last two loops, if they load vectors that lie across the rows of their target."""
        rows, lanes = (self._empty_loop(len(self.loops) - n) for n in (2, 1))
        is_block = rows.annotation == UNROLL and lanes.masks and len(rows.pieces) == 1
        if self.op.reducer or not is_block or self.targets[1:] or len(self.loops) - 2 in self.hosts:
            return None
        (row,), (lane,), (target,) = rows.pieces, lanes.pieces, self.targets
        is_across = element_stride(target, row) == 1 and target.dtype == "float32"
        if not is_across or row.extent > MOST_ROWS or self.stage.skipped:
            return None
        storage, bounds = self.program.storage, self.bounds
        value = with_idle_lanes(self.op.body[0], bounds.clamped, lane, bounds, storage)
        if value is None or not LEAST_LANES <= lane.extent == power_of_two(lane.extent):
            return None

        def write(turned: Expr) -> Statement:
            loops = [For((lane,), NOTHING, UNROLL), vector_loop(row, NOTHING)]
            return guarded_nest(loops, self.slacks, Store(self.op.name, (target,), (turned,)))

        return transposed(self.op.name, row, lane, value, write)

    def _initialise(self, position: int) -> Statement:
        store = Store(f"{self.op.name}_init", self.targets, self._first_values(self.bounds.values))
        return guarded_nest(self._spatial_loops(position), self._slacks(spatial=True), store)

    def _initialise_region(self) -> Statement:
        """Initialise all the results at once, as loops that mix in the reduction cannot."""
        loops, slacks, values = [], [], {}
        for axis, part in zip(self.op.axes, self.bounds.region, strict=True):
            offset = Var(axis.name, part.extent)
            value = part.base + Affine.of(offset)
            loops.append(For((offset,)))
            slacks += [value, Affine.of(axis.bound or Const(axis.extent)) - 1 - value]
            values[axis] = value.expr()
        targets = tuple(self._element(values))
        store = Store(f"{self.op.name}_init", targets, self._first_values(values))
        return guarded_nest(loops, slacks, store)

    def _tile_terms(self) -> tuple[Expr, ...]:
        """The tile's term with overhanging lanes reading zeros, if that is harmless, or ()."""
        last = self._empty_loop(len(self.loops) - 1)
        if not last.masks or last.pieces[0] in self.bounds.reducing:
            return ()
        packs = [self.program.packs.buffer(self.stage_id, read) for read, _ in self.stage.packs]
        values, storage = self._tile_values(), self.program.storage
        term = with_idle_lanes(self.op.body[0], values, last.pieces[0], self.bounds, storage, packs)
        return (term,) if term else ()

    @property
    def _straight_from(self) -> int:
        """The position from which all loops are unrolled or vectors, or have one iteration."""
        rolled = (n for n, o in enumerate(self.loops) if o.pieces and not o.iterator.annotation)
        return max(max(rolled, default=-1) + 1, self.stage.tile_start or 0)

    def _tile(self, position: int) -> RegisterTile:
        assert self.op.reducer
        loops = self._spatial_loops(position)
        in_lanes = self.stage.reduces_in_lanes and self._annotation(len(self.loops) - 1)
        apart = [
            self._empty_loop(n)
            for n in range(self._straight_from if in_lanes else len(self.loops), len(self.loops))
            if len(self.loops[n].pieces) == 1 and self.loops[n].pieces[0] in self.bounds.reducing
        ]
        partial = {piece for loop in apart for piece in loop.pieces}
        return RegisterTile(self.op.name, self.op.reducer, loops + apart, self.targets[0], partial)

    def _accumulated(self, position: int) -> Statement:
        tile = self._tile(position)
        update = self._nest(position, self._slacks(spatial=False) + self.skips.terms, tile)
        update = self._dots.around(update, tile.element, tile.loops) if self._dots else update
        update = with_scales_outside(update, tile.element, tile.loops)
        update = guarded(possible(self.skips.terms, pieces_of(self.loops[position:])), update)
        start = self._evaluate(self.op.init, self.bounds.values)
        earlier = self._reducing_outside(position)
        whole = tile.around(update, self._slacks(spatial=True), earlier, start)
        return self.skips.around_tile(whole, earlier)
