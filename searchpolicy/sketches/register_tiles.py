"""The rule that gives a contraction a micro-kernel like those of BLAS libraries."""

from __future__ import annotations

from ..definition.expr import Var, free_vars, itemsize
from ..definition.graph import Op
from ..schedule.loops import Iterator
from ..schedule.replay import can_accumulate
from ..schedule.state import State
from ..schedule.state_object import StateObject
from .ansor_rules import can_tile
from .predicates import fusible_consumer, has_cache_write
from .rule import APPLY, PASS, Branch, RuleContext
from .tiling import fuse_into, split_open


def is_contraction(state: StateObject, stage_id: int) -> bool:
    """Whether the stage is an untouched reduction that reuses operands, and so suits such tiles."""
    op = state.stages[stage_id].compute
    fits = can_tile(state, stage_id) and can_accumulate(op) and bool(op.reduce_axes)
    return fits and not has_cache_write(state, stage_id)


class RegisterTile:
    """`for i: for j: for k` becomes, with j as the vector axis:

        for i.0, j.0: for k.0: for i.1, j.1:
          accumulate: for k.1: unroll i.2, j.2: vectorize j.3

    It branches on the vector axis, on whether that axis comes first or last in its levels, and
    on the level at which a consumer is fused. The sizes need not divide the extents.
    """

    def meet_condition(self, policy: RuleContext, state: StateObject, stage_id: int) -> int:
        return APPLY if is_contraction(state, stage_id) else PASS

    def apply(self, policy: RuleContext, state: StateObject, stage_id: int) -> list[Branch]:
        op, consumer_id = state.stages[stage_id].compute, fusible_consumer(state, stage_id)
        wide = [n for n, axis in enumerate(op.axes) if axis.extent > 1]
        branches = []
        for vector_axis in _vector_axes(op, wide):
            others = [n for n in wide if n != vector_axis]
            for order in dict.fromkeys([(vector_axis, *others), (*others, vector_axis)]):
                base = State(state)
                splits = _tile(base, stage_id, order, vector_axis)
                for depth in () if consumer_id is None else (1, 2):
                    assert consumer_id is not None
                    new = base.copy()
                    fuse_into(new, stage_id, consumer_id, splits, depth, order)
                    _vectorise_rows(policy, new, consumer_id, wide[-1])
                    branches.append((new.state_object, stage_id - 1))
                if consumer_id is None:
                    branches.append((base.state_object, stage_id - 1))
        return branches


def _vector_axes(op: Op, wide: list[int]) -> list[int]:
    """The last axis, and the last of each other group of axes along which an operand is reused."""

    def reused_along(axis: Var) -> tuple[bool, ...]:
        return tuple(axis not in free_vars(read) for read in op.reads)

    last_of_group = {reused_along(op.axes[n]): n for n in wide}
    chosen = [n for reused, n in last_of_group.items() if any(reused) or n == wide[-1]]
    return sorted(chosen, reverse=True)


def _tile(state: State, stage_id: int, order: tuple[int, ...], vector_axis: int) -> dict[int, int]:
    stage = state.stages[stage_id]
    rank = len(stage.compute.axes)
    splits: dict[int, int] = {}
    parts: dict[int, list[Iterator]] = {}
    for axis in sorted(order):
        splits[axis] = len(state.transform_steps)
        parts[axis] = split_open(state, stage_id, stage.iters[axis], 3 + (axis == vector_axis))
    reducing = list(stage.iters[rank:])
    first = next((n for n, axis in enumerate(stage.compute.reduce_axes) if axis.extent > 1), 0)
    block, reducing[first] = split_open(state, stage_id, reducing[first], 2)

    units = [it for axis, it in enumerate(stage.iters[:rank]) if axis not in order]
    outer, middle = ([parts[axis][level] for axis in order] for level in (0, 1))
    unrolled = [parts[axis][2] for axis in sorted(order, key=lambda n: (n == vector_axis, n))]
    lanes = parts[vector_axis][3]
    state.reorder(stage_id, [*units, *outer, block, *middle, *reducing, *unrolled, lanes])
    state.accumulate(stage_id, reducing[0])
    for it in unrolled:
        state.unroll(stage_id, it)
    state.vectorize(stage_id, lanes)
    return splits


def _vectorise_rows(policy: RuleContext, state: State, consumer_id: int, axis: int) -> None:
    stage = state.stages[consumer_id]
    row = stage.iters[stage.position(axis)]
    lanes = policy.search_task.machine.lanes(itemsize(stage.compute.outputs[0].dtype))
    state.vectorize(consumer_id, state.split(consumer_id, row, [lanes])[1])
