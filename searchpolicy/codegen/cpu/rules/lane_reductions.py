"""Rules that spread a reduction's terms over vector lanes, and over threads."""

from __future__ import annotations

from math import gcd

from cost_models.machine import Machine
from searchpolicy.codegen.sketches.predicates import (
    is_plain_reduction,
    needs_tiling,
    sizes,
    steps_along,
    streamed_reads,
    wide_axes,
)
from searchpolicy.codegen.sketches.rule import APPLY, APPLY_AND_SKIP_REST, PASS, Branch, Rule
from searchpolicy.codegen.sketches.tiling import split_open
from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import Var, itemsize
from searchpolicy.ir.definition.graph import Op
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject

from .quantised import MOST_FIELDS, groups_along
from .register_tiles import RegisterTile

_LEAST_TERMS = 4
_FEW_TERMS = 16
_TILED_AXES = 2
# Fewer terms than this are not worth a thread. A multiple of it keeps each part's vectors whole.
_TERMS_A_PART, _PART_MULTIPLE = 4096, 64
# A thread reads this many parts side by side, as memory serves several streams faster than one.
_STREAMS = 8
_TILES_A_THREAD = 4


def _lane_axis(op: Op) -> int | None:
    """The last reduction axis along which the operands are adjacent."""
    long = [n for n, axis in enumerate(op.reduce_axes) if axis.extent >= _LEAST_TERMS]
    return next((n for n in reversed(long) if _is_adjacent(op, op.reduce_axes[n])), None)


def _lane_cuts(op: Op, axis: Var, most_lanes: int) -> tuple[int, int, int] | None:
    """For terms in groups: the vectors of a group, their lanes, and the fields of an element."""
    groups = groups_along(op, axis)
    if not groups:
        return None
    fields = groups.pop(0) if groups[0] <= MOST_FIELDS else 1
    elements = groups[0] // fields if groups else most_lanes
    lanes = gcd(elements, most_lanes)
    return elements // lanes, lanes, fields


def _is_adjacent(op: Op, axis: Var) -> bool:
    if not (cuts := _lane_cuts(op, axis, _LEAST_TERMS)):
        return steps_along(op, axis) - {0} == {1}
    lane = Var("lane", cuts[1])
    in_group = op.substituted({axis: (Affine.of(lane) * cuts[2]).expr()})
    return cuts[1] > 1 and {1} <= steps_along(in_group, lane) <= {0, 1, cuts[2]}


class LaneReduction(Rule[Machine]):
    """Gives each lane of each unrolled iteration a partial result, so no update waits for another.

    for i, k      ->    for i.0
                          accumulate: for k.0
                            unroll i.1, k.1
                              vectorize k.2
    """

    def meet_condition(self, state: StateObject, stage_id: int) -> int:
        fits = is_plain_reduction(state, stage_id)
        return APPLY if fits and _lane_axis(state.inlined_op(stage_id)) is not None else PASS

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        new, stage = State(state), state.stages[stage_id]
        rank, lane_axis = len(stage.compute.axes), _lane_axis(state.inlined_op(stage_id))
        assert lane_axis is not None
        outer, reducing, unrolled = list(stage.iters[:rank]), list(stage.iters[rank:]), []
        wide = wide_axes(state, stage_id)
        reuses = len(stage.compute.reads) > 1
        for axis in wide[-_TILED_AXES if reuses else -1 :]:
            outer[axis], inner = split_open(new, stage_id, outer[axis], 2)
            unrolled.append(inner)
        op, terms = state.inlined_op(stage_id), reducing.pop(lane_axis)
        most_lanes = self.device.lanes(itemsize(op.outputs[0].dtype))
        if cuts := _lane_cuts(op, op.reduce_axes[lane_axis], most_lanes):
            groups, vectors, lanes, fields = new.split(stage_id, terms, cuts)
            if cuts[0] > MOST_FIELDS:
                reducing, rolled = [*reducing, groups], vectors
                unrolled.append(fields)
            else:
                rolled, chains = split_open(new, stage_id, groups, 2)
                unrolled += [chains, vectors, fields]
        else:
            rolled, chains, lanes = split_open(new, stage_id, terms, 3)
            unrolled.append(chains)
        new.reorder(stage_id, [*outer, *reducing, rolled, *unrolled, lanes])
        new.accumulate(stage_id, [*reducing, rolled][0])
        for it in unrolled:
            new.unroll(stage_id, it)
        new.vectorize(stage_id, lanes)
        return [(new.state_object, stage_id - 1)]


class PartialResults(Rule[Machine]):
    """Cuts a long reduction with few results into parts for the threads, and tiles the parts.

    for k: S += A[k]      ->    for k.0, k.1: S.rf[k.0] += A[k]      as one of the vector tiles
                                for k.0: S += S.rf[k.0]
    """

    def meet_condition(self, state: StateObject, stage_id: int) -> int:
        if not is_plain_reduction(state, stage_id) or state.stages[stage_id].location:
            return PASS
        op, machine = state.stages[stage_id].compute, self.device
        results, terms = sizes(op)
        # A product's thread wants several register tiles, to reuse what it reads.
        is_product = needs_tiling(op) and not streamed_reads(op)
        vectors = _TILES_A_THREAD * machine.vector_registers if is_product else _STREAMS
        few = results < vectors * machine.cores * machine.lanes(4)
        return APPLY if few and terms >= max(results, 2 * _TERMS_A_PART) else PASS

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        stage = state.stages[stage_id]
        op, rank = stage.compute, len(stage.compute.axes)
        first = next(n for n, axis in enumerate(op.reduce_axes) if axis.extent > 1)
        extent = op.reduce_axes[first].extent
        parts = min(_STREAMS * self.device.cores, sizes(op)[1] // _TERMS_A_PART)
        length = -(-extent // parts)
        if length > _STREAMS * _PART_MULTIPLE:
            # An odd multiple keeps the parts from meeting in the same sets of a cache.
            length = (-(-length // _PART_MULTIPLE) | 1) * _PART_MULTIPLE
        new = State(state)
        new.rfactor(stage_id, new.split(stage_id, stage.iters[rank + first], [length])[0], 0)
        tiles = vector_tiles(self, new.state_object, stage_id)
        return [branch for tile in tiles for branch in tile.apply(new.state_object, stage_id)]


def vector_tiles(caller: Rule[Machine], state: StateObject, stage_id: int) -> list[Rule[Machine]]:
    """Which of the lane reduction and the register tile fit the stage, in that order."""
    rules = (rule(caller.device, caller.settings) for rule in (LaneReduction, RegisterTile))
    return [rule for rule in rules if rule.meet_condition(state, stage_id)]


class VectorTilesOnly(Rule[Machine]):
    """Skips Ansor's forms of a reduction where a vector tile fits, as they lose to it.

    A very short reduction also gets a branch with its loops as they are.
    """

    def meet_condition(self, state: StateObject, stage_id: int) -> int:
        return APPLY_AND_SKIP_REST if vector_tiles(self, state, stage_id) else PASS

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        terms = sizes(state.stages[stage_id].compute)[1]
        return [(state, stage_id - 1)] if terms < _FEW_TERMS else []
