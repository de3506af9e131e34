"""Make a sketch's inner loops follow the layouts that its constants are pinned to."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from math import prod
from operator import mul

from cost_models.machine import Machine
from searchpolicy.codegen.knobs.tile_sizes import fill_holes
from searchpolicy.codegen.settings import Settings
from searchpolicy.ir.definition.expr import Apply, Const, Hole, Load, Var, free_vars
from searchpolicy.ir.schedule.layouts import Layout
from searchpolicy.ir.schedule.loops import TENSORIZE, VECTORIZE, SplitOf, Stage, constant
from searchpolicy.ir.schedule.replay import initial_state, replay
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.support.errors import ScheduleError

_FEW_ROWS = 16


def _pinned_reads(sketch: StateObject) -> Iterator[tuple[Stage, Load, Layout]]:
    for stage in sketch.stages:
        for read_id, layout in stage.layouts:
            yield stage, stage.compute.reads[read_id], layout


def _lane_axes(stage: Stage) -> list[set[Var]]:
    """The axes of the vector loop, and of a dot product's terms inside it."""
    marked = (it for it in stage.iters if it.annotation in (VECTORIZE, TENSORIZE))
    return [stage.axes_of(it.uid) for it in marked]


def loads_whole_vectors(sketch: StateObject) -> bool:
    """Whether its lanes run along the last digits of the largest pinned constant."""
    largest = max(_pinned_reads(sketch), key=lambda pin: pin[1].tensor.size, default=None)
    if largest is None:
        return True
    stage, read, layout = largest
    lanes = _lane_axes(stage)
    last = [free_vars(read.indices[dimension]) for dimension, _ in layout[-len(lanes) :]]
    return last == lanes


def _lengths_inside_out(stage: Stage, uid: int) -> Iterator[Const | Hole]:
    """The lengths that were cut from the loop `uid`, and in turn from its outermost part."""
    for split in stage.relations:
        if isinstance(split, SplitOf) and split.parent == uid and split.inner_to_outer:
            yield from (n for n in reversed(split.lengths) if isinstance(n, Const | Hole))
            yield from _lengths_inside_out(stage, split.parts[0])


def _fitting_lengths(stage: Stage, read: Load, layout: Layout, lanes: int) -> dict[Hole, int]:
    """Lengths that make loops end where digits do, so that indices need no division.

    Along a spatial axis only the lanes matter, as the other loops lie outside the reduction.
    """
    found = {}
    for dimension, index in enumerate(read.indices):
        axis, scale = index, 1
        if isinstance(index, Apply):
            axis, scale = index.args[0], constant(index.args[1]) or 1
        if not isinstance(axis, Var):
            continue
        extents = [extent for owner, extent in layout if owner == dimension]
        ends, covered = [*accumulate(extents[:0:-1], mul, initial=scale)][1:], 1
        is_lanes = {axis} in _lane_axes(stage)
        for length in _lengths_inside_out(stage, stage.axes.index(axis)):
            end = next((end for end in ends if end > covered and end % covered == 0), 0)
            if isinstance(length, Const):
                covered *= int(length.value)
            elif end and (axis in stage.compute.reduce_axes or (is_lanes and covered == 1)):
                found[length] = min(end, lanes) if is_lanes and covered == 1 else end // covered
                covered *= found[length]
            else:
                break
    return found


def _one_panel_at_a_time(stage: Stage, read: Load) -> dict[Hole, int]:
    """With few rows, memory is the limit. So a tile reads its panel to the end before the next."""
    rows = prod(axis.extent for axis in stage.compute.axes if axis not in free_vars(read))
    lanes = [axis for axes in _lane_axes(stage)[:1] for axis in axes if axis in stage.compute.axes]
    if rows > _FEW_ROWS or stage.tile_start is None or len(lanes) != 1:
        return {}
    middle = [*_lengths_inside_out(stage, stage.axes.index(lanes[0]))][2:3]
    return {length: 1 for length in middle if isinstance(length, Hole)}


def follow_layouts(sketch: StateObject, machine: Machine, settings: Settings) -> StateObject:
    """Fix the lengths that pinned layouts decide. Raises ScheduleError if one is not packed."""
    pinned = {argument for argument, layout in settings.layouts.items() if layout}
    if not pinned:
        return sketch
    assert sketch.definition
    pinned -= {argument for stage in sketch.stages for argument in stage.prepares}
    if missing := pinned - {argument for stage in sketch.stages for _, argument in stage.ahead}:
        name = sketch.definition.arguments[min(missing)].name
        raise ScheduleError(f"{name} is pinned to a layout, but this sketch cannot pack it ahead")
    lengths: dict[Hole, int] = {}
    for stage, read, layout in sorted(_pinned_reads(sketch), key=lambda pin: pin[1].tensor.size):
        lengths |= _fitting_lengths(stage, read, layout, machine.lanes(1))
        lengths |= _one_panel_at_a_time(stage, read)
    steps = fill_holes(sketch.transform_steps, lengths.items())
    return replay(initial_state(sketch.definition.original or sketch.definition), steps)
