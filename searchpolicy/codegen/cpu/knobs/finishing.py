"""The steps that every sketch for a CPU gets, as no search is needed to know that they help."""

from __future__ import annotations

from cost_models.machine import Machine
from searchpolicy.codegen.cpu.rules.vectors import vectorise_rows
from searchpolicy.codegen.settings import Settings
from searchpolicy.codegen.sketches.predicates import is_tiled, needs_tiling
from searchpolicy.ir.definition.expr import has_polynomial, itemsize, walk
from searchpolicy.ir.schedule.intrinsics import REGISTER_SIZES
from searchpolicy.ir.schedule.layouts import layout_text
from searchpolicy.ir.schedule.loops import VECTORIZE, Kind
from searchpolicy.ir.schedule.packs import reads_to_pack_ahead
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject

from .pinning import follow_layouts

_SHORTEST_ROW = 4


def _long_last_axis(state: StateObject, stage_id: int) -> int | None:
    """The last axis of an elementwise stage, if it is long and its loop is plain and innermost."""
    stage = state.stages[stage_id]
    wide = [n for n, axis in enumerate(stage.compute.axes) if axis.extent > 1]
    if stage.compute.reducer or not wide:
        return None
    if stage.compute.axes[wide[-1]].extent < _SHORTEST_ROW and not stage.grows(wide[-1]):
        return None
    hosts = [place[1] for place in state.attached if place[0] == stage_id]
    position = stage.position(wide[-1])
    if is_tiled(stage) and (not hosts or max(hosts) >= position):
        return None
    marked = any(it.annotation == VECTORIZE or it.iter_kind != Kind.SPATIAL for it in stage.iters)
    is_last = all(
        it.uid < len(stage.axes) and it.uid > wide[-1] for it in stage.iters[position + 1 :]
    )
    return wide[-1] if is_last and not marked and not stage.iters[position].annotation else None


def _has_time_to_prefetch(state: StateObject, stage_id: int, machine: Machine) -> bool:
    """Whether it is a fused stage so full of arithmetic that it would leave memory idle."""
    assert state.definition
    stage = state.stages[stage_id]
    alike = [t for t in state.definition.arguments if t.shape == stage.compute.outputs[0].shape]
    beyond_l2 = sum(t.size * itemsize(t.dtype) for t in alike) > machine.l2_bytes * machine.cores
    is_busy = any(map(has_polynomial, walk(*state.inlined_op(stage_id).body)))
    return bool(stage.location) and beyond_l2 and is_busy


def finish(sketch: StateObject, machine: Machine, settings: Settings) -> StateObject:
    """Vectorise elementwise rows, pack constants ahead, prefetch, and turn on vector maths."""
    state = State(sketch)
    for stage_id, stage in enumerate(sketch.stages):
        if not stage.has_loops:
            continue
        if settings.extended and (axis := _long_last_axis(sketch, stage_id)) is not None:
            vectorise_rows(machine, state, stage_id, axis)
            if _has_time_to_prefetch(sketch, stage_id, machine):
                state.prefetch(stage_id)
        if is_tiled(stage) and needs_tiling(stage.compute):
            for read_id, argument in reads_to_pack_ahead(sketch, stage_id).items():
                if argument in settings.constants:
                    state.pack_ahead(stage_id, read_id)
                    if layout := settings.layouts.get(argument):
                        state.lay_out(stage_id, read_id, layout_text(layout))
            is_streamed = machine.is_cold and bool(state.stages[stage_id].ahead)
            if settings.extended and is_streamed and stage.tile_start is not None:
                state.prefetch(stage_id)
    if settings.extended:
        if machine.vector_bytes in REGISTER_SIZES:
            state.vector_unit(machine.vector_bytes)
        nodes = walk(*(expr for stage in sketch.stages for expr in stage.compute.expressions))
        if settings.vector_math and any(map(has_polynomial, nodes)):
            state.vector_math()
    return follow_layouts(state.state_object, machine, settings)
