"""Knobs that place a stage, or a pack, at a depth of its reader's loops."""

from __future__ import annotations

import numpy as np

from searchpolicy.codegen.features.batch import UNPACKED, Batch, Nest, shared_depth
from searchpolicy.codegen.features.outline import StageOutline
from searchpolicy.codegen.knobs.choices import REDRAW, Choice, any_of
from searchpolicy.codegen.settings import Settings
from searchpolicy.codegen.sketches.predicates import has_rfactor, is_tiled, may_inline, needs_tiling
from searchpolicy.ir.definition.expr import free_vars
from searchpolicy.ir.rewrites.winograd import PART
from searchpolicy.ir.schedule import steps
from searchpolicy.ir.schedule.loops import UNROLL, VECTORIZE, Placement
from searchpolicy.ir.schedule.packs import indexed_by_packs_ahead, packable_reads
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject

_UNPACKED_SHARE = 0.4


def _is_movable(state: StateObject, stage_id: int) -> bool:
    stage = state.stages[stage_id]
    # Loops that were only cut into vectors may move, unless a rule has chosen their place.
    in_vectors = any(it.annotation == VECTORIZE for it in stage.iters) and not stage.location
    hosts = any(place[0] == stage_id for place in state.attached)
    fixed = is_tiled(stage) and (hosts or not in_vectors)
    fixed |= needs_tiling(stage.compute) or state.is_argument(stage_id)
    fixed |= PART in stage.compute.attrs
    return stage.has_loops and not fixed and bool(state.readers[stage_id])


def movable_stages(state: StateObject) -> set[int]:
    """The stages that the search may place. None reads one that is fixed in another's loop."""
    movable: set[int] = set()
    for stage_id, stage in enumerate(state.stages):
        sources = {state.producer_of[t] for t in state.inlined_op(stage_id).input_tensors}
        places = (state.stages[n].location for n in sources - movable)
        held = any(place and place.stage != stage.uid for place in places)
        if _is_movable(state, stage_id) and not held:
            movable.add(stage_id)
    return movable


def _feeds_partial_results(state: StateObject, stage_id: int) -> bool:
    """Whether a vector tile reads the stage in parts for the threads. Its rows are then long."""
    readers = (n for n, _ in state.readers[stage_id])
    return any(has_rfactor(state, n) and state.stages[n].reduces_in_lanes for n in readers)


def inline_attached(sketch: StateObject) -> StateObject | None:
    """The sketch with its movable attached stages inlined instead, or None if it has none.

    So is a stage that feeds partial results, as it may cost more to store than to make twice.
    """
    state = State(sketch)
    hosts = {place[0] for place in (*sketch.attached, *sketch.packed) if place}
    for stage_id, stage in enumerate(sketch.stages):
        is_placed = stage.compute_at == Placement.ITER or _feeds_partial_results(sketch, stage_id)
        is_leaf = is_placed and not stage.packs and stage_id not in hosts
        if is_leaf and _is_movable(sketch, stage_id) and may_inline(state.state_object, stage_id):
            state.compute_inline(stage_id)
    return None if len(state.transform_steps) == len(sketch.transform_steps) else state.state_object


def reads_to_place(outline: StageOutline) -> list[int]:
    """The reads of a tiled contraction whose packing is left to the search."""
    state, stage, op = outline.state, outline.stage, outline.stage.compute
    if not (op.reducer and is_tiled(stage) and needs_tiling(op)) or stage.reduces_in_lanes:
        return []
    if PART in op.attrs:  # The rewrite has laid its operands out.
        return []
    attached = {
        operand.read_id
        for operand in outline.operands
        if state.stages[state.producer_of[operand.load.tensor]].location
    }
    taken = attached | set(outline.packs) | indexed_by_packs_ahead(stage)
    return [n for n in packable_reads(op) if n not in taken]


def _open_slots(nest: Nest) -> np.ndarray:
    """The slots that can hold something: real loops outside unrolled ones and register tiles."""
    outline = nest.outline
    straight = [
        slot.position
        for slot, mark in zip(outline.inner, outline.marks, strict=True)
        if mark in (UNROLL, VECTORIZE)
    ]
    tile = outline.stage.tile_start
    end = min([*straight, len(outline.stage.iters) if tile is None else tile])
    inner = np.array([slot.closes and slot.position < end for slot in outline.inner], bool)[:, None]
    inherited = [_open_slots(nest.parent) & nest.inside] if nest.parent else []
    return np.concatenate([*inherited, inner & (nest.extents[outline.first :] > 1)])


def _worth_attaching(reader: StageOutline) -> np.ndarray:
    """Ansor's limits: not in an untiled reduction, nor in spatial loops below a reduction's."""
    worth, reduced = np.ones(len(reader.slots), bool), False
    for n, slot in enumerate(reader.inner if reader.stage.tile_start is None else (), reader.first):
        reduced |= not slot.spatial
        if reduced and (slot.spatial or not is_tiled(reader.stage)):
            worth[n:] = False
    return worth[:, None]


class Location(Choice):
    """Where a stage is computed: 0 is the root, and others are depths in its reader's loops.

    for y, x: P = pad(A)          ->    for y.0                    at depth 1
    for y.0, ...: C += P * W              for y, x: P = pad(A)     only the rows that y.0 reads
                                          for ...: C += P * W
    """

    weight, places_stage = 0.06, True

    def __init__(self, outline: StageOutline, settings: Settings) -> None:
        super().__init__(outline, settings)
        self.first_needed = self.stage_id + 1

    def _options(self, batch: Batch) -> np.ndarray:
        assert self.outline.parent
        state, parent = self.outline.state, batch.nests[self.outline.parent.stage_id]
        outputs = set(self.outline.stage.compute.outputs)
        options = _open_slots(parent) & _worth_attaching(parent.outline)
        for reader_id in {reader_id for reader_id, _ in state.readers[self.stage_id]}:
            reader = batch.nests[reader_id]
            options &= np.arange(len(options))[:, None] < shared_depth(reader, parent)
            # Packs and first values are read before the loops that the stage could be in.
            options &= not any(
                load.tensor in outputs for load in state.inlined_op(reader_id).early_reads
            )
            for operand in reader.outline.operands:
                if operand.load.tensor in outputs and operand.read_id in reader.packs:
                    options &= reader.packs[operand.read_id] == UNPACKED
        return options

    def repair(self, batch: Batch, values: np.ndarray, rng: np.random.Generator) -> None:
        usual = np.full(batch.size, REDRAW)
        if self.settings.extended:  # In a long chain of stages, uniform choices recompute too much.
            usual[rng.random(batch.size) < 0.3] = 0
        batch.place(self.outline, self.choose(values, self._options(batch), usual, rng))

    def steps(self, values: list[int], fused: dict[int, int]) -> list[steps.Step]:
        if values[0] == self.outline.depth:
            return []
        if not values[0]:
            return [steps.ComputeRoot(self.stage_id)]
        slot = self.outline.slots[values[0] - 1]
        return [steps.ComputeAt(self.stage_id, slot.stage_id, slot.position)]

    def read(self, nest: Nest) -> int:
        return int(nest.depth[0])


class Packing(Choice):
    """Where an operand is copied into loop order: 0 is nowhere, 1 the root, and so on inwards.

    for j.0, i, k, j.1: C += A * B      ->    for j.0
                                                for k, j.1: B.packed = B
                                                for i, k, j.1: C += A * B.packed
    """

    weight = 0.15

    def __init__(self, outline: StageOutline, settings: Settings, read_id: int) -> None:
        super().__init__(outline, settings)
        self.first_needed = self.stage_id
        self._read_id, stage = read_id, outline.stage
        # A dot product takes its vectors only from a pack.
        lanes = [it for it in stage.iters if it.annotation == VECTORIZE]
        axes = [a for n, a in enumerate(stage.axes) if stage.iters[stage.position(n)] in lanes]
        moves = free_vars(stage.compute.reads[read_id]).intersection(axes)
        self._is_required = bool(stage.dot_instruction and moves)

    def repair(self, batch: Batch, values: np.ndarray, rng: np.random.Generator) -> None:
        nest = batch.nests[self.stage_id]
        options = np.concatenate([np.ones((1, batch.size), bool), _open_slots(nest)])
        usual = np.where(rng.random(batch.size) < _UNPACKED_SHARE, 0, REDRAW)
        chosen = self.choose(values, options, usual, rng)
        if self._is_required:
            chosen = values[:, 0] = np.where(chosen, chosen, any_of(options, rng) + 1)
        batch.pack(nest, self._read_id, chosen + UNPACKED)

    def steps(self, values: list[int], fused: dict[int, int]) -> list[steps.Step]:
        if values[0] < 2:
            return [steps.Pack(self.stage_id, self._read_id, steps.ROOT, 0)] if values[0] else []
        slot = self.outline.slots[values[0] - 2]
        return [steps.Pack(self.stage_id, self._read_id, slot.stage_id, slot.position)]

    def read(self, nest: Nest) -> int:
        return int(nest.packs[self._read_id][0]) - UNPACKED if self._read_id in nest.packs else 0
