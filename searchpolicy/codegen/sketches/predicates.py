"""What rules ask about a stage. Consumers are found by looking through inlined stages.

The public ones take `(task, state, stage_id)`, as those of Ansor's `_ffi_api` did.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from searchpolicy.ir.definition.affine import Affine, conjuncts, element_step, slack_of
from searchpolicy.ir.definition.expr import BRANCHES, Apply, Expr, Load, Var, free_vars, is_op, walk
from searchpolicy.ir.definition.flops import count_points
from searchpolicy.ir.definition.graph import Op
from searchpolicy.ir.definition.readers import DEEPEST_NODE
from searchpolicy.ir.schedule import steps
from searchpolicy.ir.schedule.intrinsics import can_accumulate
from searchpolicy.ir.schedule.loops import VECTORIZE, Location, Stage
from searchpolicy.ir.schedule.state_object import StateObject

CONSTANT_INDICES = "auto_scheduler_simplify_const_tensor_indices"
NO_SPLIT = "auto_scheduler_no_split_at_inner"
ALWAYS_UNROLL = "auto_scheduler_always_unroll_inner"
_MOST_COPIES = 64  # Of inlined bodies in one stage.
_FEW_USES = 8


def listed(op: Op, attribute: str) -> list[str]:
    """The names of axes in one of the op's attributes."""
    return [str(name) for name in op.attrs.get(attribute, ())]


def sizes(op: Op) -> tuple[int, int]:
    """The products of the spatial and of the reduction extents."""
    return prod(axis.extent for axis in op.axes), op.reduction_size


def is_tiled(stage: Stage) -> bool:
    """Whether the stage's loops were split or fused, so that their number has changed."""
    return len(stage.iters) != len(stage.axes)


def is_untouched(stage: Stage) -> bool:
    """Whether the stage has its original plain loops. Rules leave any other as it is."""
    marked = any(it.annotation for it in stage.iters)
    return stage.has_loops and not stage.relations and not marked


def _single_axes(state: StateObject, stage_id: int, location: Location) -> set[Var]:
    """The stage's axes that keep one value all through an iteration of the loop at `location`."""
    stage, (host_id, position) = state.stages[stage_id], state.resolve(location)
    if stage_id == host_id:
        return {axis for n, axis in enumerate(stage.axes) if stage.position(n) <= position}
    if stage.location != location:
        return set()
    readers = state.readers[stage_id]
    single = {n: _single_axes(state, n, location) for n in {n for n, _ in readers}}
    return {
        axis
        for dim, axis in enumerate(stage.compute.axes)
        if all(read.indices[dim] in single[n] for n, read in readers)
    }


def wide_axes(state: StateObject, stage_id: int) -> list[int]:
    """The spatial axes along which the stage computes more than one element, where it is placed."""
    stage = state.stages[stage_id]
    wide = [n for n, axis in enumerate(stage.compute.axes) if axis.extent > 1]
    single = _single_axes(state, stage_id, stage.location) if stage.location else set()
    return [n for n in wide if stage.axes[n] not in single] or wide


def steps_along(op: Op, axis: Var) -> set[int | None]:
    """How far each read moves in memory with one step of `axis`."""
    return {element_step(read, axis) for read in op.reads}


def needs_tiling(op: Op) -> bool:
    """Whether inputs are reused along spatial axes: two of them, or one in a reduction."""
    if CONSTANT_INDICES in op.attrs:
        return False
    wide = {axis for axis in op.axes if axis.extent > 1}
    if op.reduce_axes:  # Read by read, as both factors of a Gram matrix are one tensor.
        return any(not wide <= free_vars(read) for read in op.reads)
    reused = sum(
        not wide <= free_vars(*(read for read in op.reads if read.tensor is tensor))
        for tensor in op.input_tensors
    )
    return reused >= 2


def streamed_reads(op: Op) -> list[Load]:
    """The reads of a product that uses each element so seldom that it mostly waits for them."""
    if not (op.reducer and needs_tiling(op)):
        return []
    return [read for read in op.reads if count_points(op) <= _FEW_USES * read.tensor.size]


def swept_input(state: StateObject, stage_id: int) -> Load | None:
    """A read of an input that a reduction goes through in the order of memory, row after row."""
    op, inputs = state.inlined_op(stage_id), state.definition.inputs if state.definition else []
    axes = [axis for axis in op.all_axes if axis.extent > 1]
    steps = [prod(axis.extent for axis in axes[n + 1 :]) for n in range(len(axes))]
    reads = (read for read in op.reads if read.tensor in inputs)
    return next((r for r in reads if [element_step(r, axis) for axis in axes] == steps), None)


def border_tests(state: StateObject, stage_id: int) -> list[Expr]:
    """The tests of padding in a register tile's terms, if they are the same for all its lanes."""
    stage = state.stages[stage_id]
    if stage.tile_start is None or stage.dot_instruction or stage.iters[-1].annotation != VECTORIZE:
        return []
    op, lanes = state.inlined_op(stage_id), stage.axes_of(stage.iters[-1].uid)
    branches = (node for node in walk(*op.body) if is_op(node, "if_then_else"))
    return [
        test
        for test in (branch.args[0] for branch in branches)
        if all(map(slack_of, conjuncts(test)))
        and free_vars(test).isdisjoint(lanes)
        and free_vars(test).intersection(op.reduce_axes)
    ]


def _axes_in_order(op: Op, read: Load) -> list[int] | None:
    """The axes of a read whose indices are constants or shifted axes, unrepeated and in order."""
    found = []
    for index in read.indices:
        terms = Affine.of(index).terms
        if terms:
            atom, factor = terms[0]
            if len(terms) > 1 or factor != 1 or not isinstance(atom, Var) or atom not in op.axes:
                return None
            found.append(op.axes.index(atom))
    return found if found == sorted(set(found)) else None


def is_strictly_inlinable(op: Op) -> bool:
    """Whether the op is cheap, and reads its inputs along its axes in order."""
    dear = (
        node.op in (*BRANCHES, "tirx.exp") for node in walk(*op.body) if isinstance(node, Apply)
    )
    simple = all(_axes_in_order(op, read) is not None for read in op.reads)
    return not op.reads or (simple and not any(dear))


def may_inline(state: StateObject, stage_id: int) -> bool:
    """Whether the stage can be inlined with its readers' code staying of a sane size."""
    op = state.stages[stage_id].compute
    kept = op.is_placeholder or op.reducer or state.is_argument(stage_id)
    if kept or state.copies_if_inlined(stage_id) > _MOST_COPIES:
        return False
    return state.depth_if_inlined(stage_id) <= DEEPEST_NODE


def get_consumers(task: object, state: StateObject, stage_id: int) -> dict[int, int]:
    """The ids of the stages that read this one, as the keys (and values) of a dict."""
    return {reader: reader for reader, _ in state.state_object.readers[stage_id]}


def is_elementwise_match(
    task: object, state: StateObject, stage_id: int, target_stage_id: int
) -> bool:
    """Whether a chain of single readers, which keep the shape and the axes, ends there."""
    stages = state.state_object.stages
    while stage_id != target_stage_id:
        outputs = stages[stage_id].compute.outputs
        readers = [n for n, s in enumerate(stages) if set(outputs) & set(s.compute.input_tensors)]
        if len(readers) != 1:
            return False
        stage_id, op = readers[0], stages[readers[0]].compute
        every_axis = list(range(len(op.axes)))
        matches = (_axes_in_order(op, r) == every_axis for r in op.reads if r.tensor in outputs)
        if op.outputs[0].shape != outputs[0].shape or not all(matches):
            return False
    return True


def fusible_consumer(state: StateObject, stage_id: int) -> int | None:
    """The one consumer whose loops can be tiled to match this stage's, and then hold it."""
    consumers = list(get_consumers(None, state, stage_id))
    if len(consumers) != 1 or state.is_argument(stage_id):
        return None
    stage, consumer = state.stages[stage_id], state.stages[consumers[0]]
    both_reduce = stage.compute.reduce_axes and consumer.compute.reduce_axes
    if both_reduce or consumer.relations or consumer.name.endswith(".shared"):
        return None
    return consumers[0] if is_elementwise_match(None, state, stage_id, consumers[0]) else None


def steps_on(state: StateObject, stage_id: int) -> Iterator[tuple[int, steps.Step]]:
    """The numbered steps that were applied to the stage or inserted it, latest first."""
    for number, step in reversed(list(enumerate(state.state_object.transform_steps))):
        if step.stage_id == stage_id:
            yield number, step
        if isinstance(step, steps.CacheWrite | steps.CacheRead | steps.Rfactor):
            if stage_id == step.stage_id + isinstance(step, steps.CacheRead):
                return
            stage_id -= stage_id > step.stage_id


def has_cache_write(state: StateObject, stage_id: int) -> bool:
    """Whether this is the stage that a `cache_write` inserted."""
    return any(isinstance(step, steps.CacheWrite) for _, step in steps_on(state, stage_id))


def has_rfactor(state: StateObject, stage_id: int) -> bool:
    """Whether this is the stage that an `rfactor` inserted."""
    return state.stages[stage_id].name.endswith(".rf")


def can_tile(state: StateObject, stage_id: int) -> bool:
    """Whether the stage is untouched and reuses its operands."""
    stage = state.stages[stage_id]
    return is_untouched(stage) and needs_tiling(stage.compute)


def can_split_terms(state: StateObject, stage_id: int) -> bool:
    """Whether the stage is a reduction with whole loops whose terms may be added in any order."""
    stage = state.stages[stage_id]
    is_free = stage.compute.reducer is not None and not stage.compute.keeps_order
    return is_free and not stage.relations and not has_cache_write(state, stage_id)


def is_contraction(state: StateObject, stage_id: int) -> bool:
    """Whether the stage is an untouched reduction that reuses operands, and so suits such tiles."""
    return can_tile(state, stage_id) and is_plain_reduction(state, stage_id)


def is_plain_reduction(state: StateObject, stage_id: int) -> bool:
    """Whether the stage is untouched, and may cut up its terms and combine them in any order."""
    return may_accumulate(state, stage_id) and not state.stages[stage_id].compute.lengths


def may_accumulate(state: StateObject, stage_id: int) -> bool:
    """Whether the stage is an untouched reduction whose results can stay in registers."""
    op = state.stages[stage_id].compute
    fits = is_untouched(state.stages[stage_id]) and can_accumulate(op) and bool(op.reduce_axes)
    return fits and not has_cache_write(state, stage_id)
