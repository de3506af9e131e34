"""The steps that pack operands, and which reads they apply to."""

from __future__ import annotations

from dataclasses import replace

from searchpolicy.ir.definition.expr import (
    Const,
    Expr,
    Load,
    Tensor,
    Var,
    cast,
    free_vars,
    is_op,
    is_sized,
    loads,
    unconditional_loads,
)
from searchpolicy.ir.definition.graph import Op
from searchpolicy.support.errors import ScheduleError

from . import steps
from .intrinsics import terms_type
from .layouts import require_covers
from .loops import VECTORIZE, Stage
from .preparing import prepared_layout, prepared_tensors, source_of
from .state_object import StateObject, location_of


def packable_reads(op: Op) -> list[int]:
    """The reads that may be copied ahead of time: those that every iteration performs."""
    if op.where is not None or op.lengths:
        return []
    always = set(unconditional_loads(*op.body)) - set(op.early_reads)
    return [n for n, read in enumerate(op.reads) if read in always]


def fills_lanes(stage: Stage, read: Load) -> bool:
    lanes = (stage.axes_of(it.uid) for it in stage.iters if it.annotation == VECTORIZE)
    return not free_vars(read).isdisjoint(axis for axes in lanes for axis in axes)


def packed_type(stage: Stage, read: Load) -> str:
    """The type of a pack that the kernel makes: that in which a register tile multiplies it."""
    op, instruction = stage.compute, stage.dot_instruction
    if not instruction:
        uses = {factor for factor in op.factors if read in loads(factor)}
        is_widened = read.dtype in ("float16", "bfloat16") and uses == {cast(read, "float32")}
        return "float32" if is_widened and stage.tile_start is not None else read.dtype
    if fills_lanes(stage, read):
        return "int16" if instruction == "vpmaddwd2" else read.dtype
    vector = next(other for other in op.reads if other != read)
    return terms_type(instruction, vector.dtype, read.dtype)


def indexed_by_packs_ahead(stage: Stage) -> set[int]:
    """The reads with an index that is packed ahead. The kernel cannot pack those itself."""
    reads = stage.compute.reads
    ahead = {reads[n] for n, _ in stage.ahead}
    return {n for n, read in enumerate(reads) if ahead and ahead & set(loads(*read.indices))}


def pack(state: StateObject, stage: Stage, step: steps.Pack) -> Stage:
    if step.read_id not in packable_reads(stage.compute):
        raise ScheduleError(f"{stage.name} has no unconditional read {step.read_id} to pack.")
    if step.read_id in indexed_by_packs_ahead(stage):
        raise ScheduleError(f"An index of {stage.name}'s read {step.read_id} is packed ahead.")
    at_root = step.target_stage_id == steps.ROOT
    location = None if at_root else location_of(state, step.target_stage_id, step.target_iter_id)
    return replace(
        stage,
        packs=tuple({**dict(stage.packs), step.read_id: location}.items()),
        ahead=tuple(pair for pair in stage.ahead if pair[0] != step.read_id),
        layouts=tuple(pair for pair in stage.layouts if pair[0] != step.read_id),
    )


def _uses(state: StateObject, tensor: Tensor) -> int:
    """How many reads of `tensor` remain. An inlined stage that nothing reads has none."""
    needed, count = set[Tensor](), 0
    for stage in reversed(state.stages):
        op = stage.compute
        if stage.has_loops or op.opaque or needed.intersection(op.outputs):
            needed.update(op.input_tensors)
            count += sum(read.tensor is tensor for read in op.reads)
            if op.opaque and tensor in op.input_tensors:
                count += 1
    return count


def _is_plain(op: Op, index: Expr) -> bool:
    if any(axis.bound for axis in free_vars(index)):  # A pack made ahead cannot follow a size.
        return False
    if is_op(index, "floordiv"):  # Several terms share an element.
        return index.args[0] in op.reduce_axes and isinstance(index.args[1], Const)
    return isinstance(index, Var | Const) and not is_sized(index)


def reads_to_pack_ahead(state: StateObject, stage_id: int) -> dict[int, int]:
    """The reads that can be packed ahead, each with its position among the arguments.

    Each is the only read of an input, and its pack would repeat no element.
    """
    op = state.stages[stage_id].compute
    arguments = state.definition.arguments if state.definition else ()
    packed = [op.reads[n] for n, _ in state.stages[stage_id].packs]
    indexing = loads(*(index for read in packed for index in read.indices))
    found = {}
    for read_id in packable_reads(op):
        if op.reads[read_id] in indexing:  # The other read's pack is a second reader.
            continue
        tensor, indices = op.reads[read_id].tensor, op.reads[read_id].indices
        is_input = state.stages[state.producer_of[tensor]].compute.is_input
        if tensor in arguments and is_input and _uses(state, tensor) == 1:
            if all(_is_plain(op, index) for index in indices):
                found[read_id] = arguments.index(tensor)
    return found


def prepared_input(state: StateObject, stage_id: int, read_id: int) -> int | None:
    """If the read is of a stage that is made of one input alone, that input's position."""
    reads = state.stages[stage_id].compute.reads[max(read_id, 0) : read_id + 1]
    made = (read for read in reads if state.stages[state.producer_of[read.tensor]].has_loops)
    return next((source_of(state, read) for read in made), None)


def pack_ahead(state: StateObject, stage: Stage, step: steps.PackAhead) -> Stage:
    if prepared_input(state, step.stage_id, step.read_id) == step.argument:
        reader = replace(stage, prepares=(*stage.prepares, step.argument))
        stages = tuple(reader if other is stage else other for other in state.stages)
        prepared_tensors(replace(state, stages=stages))
        return reader
    if reads_to_pack_ahead(state, step.stage_id).get(step.read_id) != step.argument:
        raise ScheduleError(
            f"The read {step.read_id} of {stage.name} cannot be packed ahead. It must be the only "
            "read of an input, with axes as its indices."
        )
    packed = pack(state, stage, steps.Pack(step.stage_id, step.read_id, steps.ROOT, 0))
    return replace(packed, ahead=(*packed.ahead, (step.read_id, step.argument)))


def lay_out(state: StateObject, stage: Stage, step: steps.LayOut) -> Stage:
    if (argument := prepared_input(state, step.stage_id, step.read_id)) in stage.prepares:
        if step.digits != sum(prepared_layout(state, argument) or (), ()):
            raise ScheduleError(f"The weights of {stage.name} are made in another layout.")
        return stage
    if step.read_id not in dict(stage.ahead) or len(step.digits) % 2 or not step.digits:
        raise ScheduleError(
            f"A layout is pairs of numbers, for a read of {stage.name} packed ahead."
        )
    require_covers(step.layout, stage.compute.reads[step.read_id].tensor)
    layouts = {**dict(stage.layouts), step.read_id: step.layout}
    return replace(stage, layouts=tuple(layouts.items()))


def expand(state: StateObject, stage: Stage, step: steps.Expand) -> Stage:
    if stage.packs:
        raise ScheduleError(f"{stage.name} has packs, so its reads cannot change.")
    return replace(stage, compute=state.inlined_op(step.stage_id))
