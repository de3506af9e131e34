"""The steps that every sketch for a CPU gets, as no search is needed to know that they help."""

from __future__ import annotations

from collections.abc import Collection

from cost_models.machine import Machine
from searchpolicy.codegen.cpu.rules.vectors import vectorise_rows
from searchpolicy.codegen.settings import Settings
from searchpolicy.codegen.sketches.predicates import is_tiled, needs_tiling, swept_input
from searchpolicy.ir.definition.expr import has_polynomial, itemsize, walk
from searchpolicy.ir.schedule.intrinsics import BFLOAT16_DOTS, REGISTER_SIZES
from searchpolicy.ir.schedule.layouts import layout_text
from searchpolicy.ir.schedule.loops import VECTORIZE, Kind
from searchpolicy.ir.schedule.packs import reads_to_pack_ahead
from searchpolicy.ir.schedule.replay import may_stream
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject

from .pinning import follow_layouts

_SHORTEST_ROW, _SHORTEST_STREAM = 4, 512
_BEYOND_L3 = 1.25
_STREAMED_LANES = 64  # Unaligned ends are written word by word, so they must be a small part.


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
    shape = stage.compute.outputs[0].shape
    if stage.reduces_in_lanes and (read := swept_input(state, stage_id)):
        shape = read.tensor.shape
    elif stage.compute.reducer:
        return False
    alike = [t for t in state.definition.arguments if t.shape == shape]
    beyond_l2 = sum(t.size * itemsize(t.dtype) for t in alike) > machine.l2_bytes * machine.cores
    is_busy = any(map(has_polynomial, walk(*state.inlined_op(stage_id).body)))
    return bool(stage.location) and beyond_l2 and is_busy


def outputs_to_stream(sketch: StateObject, machine: Machine) -> list[int]:
    """The stages that write long rows of an output which no cache could keep.

    Vector maths hides the fetching of an output anyway. CPUs without AVX are not known to gain.
    """
    assert sketch.definition
    all_bytes = sum(t.size * itemsize(t.dtype) for t in sketch.definition.arguments)
    if all_bytes <= _BEYOND_L3 * machine.l3_bytes or machine.vector_bytes < 32:
        return []
    if any(map(has_polynomial, walk(*(e for op in sketch.definition.ops for e in op.body)))):
        return []
    found = []
    for stage_id, stage in enumerate(sketch.stages):
        output = stage.compute.outputs[0]
        is_large = output.size * itemsize(output.dtype) > all_bytes / 8
        if is_large and may_stream(sketch, stage_id) and not sketch.readers[stage_id]:
            axis = _long_last_axis(sketch, stage_id)
            if axis is not None and output.shape[axis] >= _SHORTEST_STREAM:
                found.append(stage_id)
    return found


def finish(
    sketch: StateObject, machine: Machine, settings: Settings, streamed: Collection[int] = ()
) -> StateObject:
    """Vectorise elementwise rows, pack constants ahead, prefetch, and turn on vector maths."""
    state = State(sketch)
    for stage_id, stage in enumerate(sketch.stages):
        if not stage.has_loops:
            continue
        if settings.extended and (axis := _long_last_axis(sketch, stage_id)) is not None:
            lanes = _STREAMED_LANES if stage_id in streamed else 0
            vectorise_rows(machine, state, stage_id, axis, lanes)
            if lanes:
                state.stream(stage_id)
        in_vectors = state.stages[stage_id] is not stage or stage.reduces_in_lanes
        if settings.extended and in_vectors and _has_time_to_prefetch(sketch, stage_id, machine):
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
        flushes = any(stage.dot_instruction in BFLOAT16_DOTS for stage in sketch.stages)
        if settings.vector_math and (flushes or any(map(has_polynomial, nodes))):
            state.vector_math()
    return follow_layouts(state.state_object, machine, settings)
