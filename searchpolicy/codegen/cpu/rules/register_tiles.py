"""The rule that gives a reduction a micro-kernel like those of BLAS libraries."""

from __future__ import annotations

from itertools import pairwise, product

from cost_models.machine import Machine
from searchpolicy.codegen.sketches.predicates import (
    can_tile,
    fusible_consumer,
    may_accumulate,
    steps_along,
    wide_axes,
)
from searchpolicy.codegen.sketches.rule import APPLY, PASS, Branch, Rule
from searchpolicy.codegen.sketches.tiling import fuse_into
from searchpolicy.ir.definition.affine import element_step
from searchpolicy.ir.definition.expr import Var, free_vars, itemsize
from searchpolicy.ir.definition.graph import Op
from searchpolicy.ir.schedule.intrinsics import DOT_TERMS
from searchpolicy.ir.schedule.loops import Iterator
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject

from .dot_products import DotPlan, dot_plans
from .quantised import MOST_FIELDS, groups_along
from .vectors import vectorise_rows

_CONFLICTING_BYTES = 1024


def suits_register_tile(state: StateObject, stage_id: int) -> bool:
    """Whether it is a contraction, or a reduction whose results read neighbouring elements."""
    if not may_accumulate(state, stage_id):
        return False
    op = state.inlined_op(stage_id)
    wide = [axis for axis in op.axes if axis.extent > 1]
    if op.lengths:
        return not op.length_axes.issuperset(wide)
    return can_tile(state, stage_id) or bool(wide and steps_along(op, wide[-1]) <= {0, 1, 2})


class RegisterTile(Rule[Machine]):
    """Keeps a tile of results in vector registers while the terms are added.

    for i, j, k      ->    for i.0, j.0, k.0, i.1, j.1
                             accumulate: for k.1
                               unroll i.2, j.2
                                 vectorize j.3

    It branches on the vector axis (here j), on whether that axis comes first or last in its
    levels, and on the level at which a consumer is fused. The sizes need not divide the extents.
    """

    def meet_condition(self, state: StateObject, stage_id: int) -> int:
        return APPLY if suits_register_tile(state, stage_id) else PASS

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        op, attached = state.stages[stage_id].compute, state.stages[stage_id].location
        consumer_id = None if attached else fusible_consumer(state, stage_id)
        wide, branches = wide_axes(state, stage_id), []
        for vector_axis in _vector_axes(op, wide):
            others = [n for n in wide if n != vector_axis]
            last, first = (*others, vector_axis), (vector_axis, *others)
            orders = [last] if attached or not others else [first, last]
            dots = [None] if attached else dot_plans(self, state, stage_id, op.axes[vector_axis])
            for order, dot in product(orders, dots):
                base = State(state)
                splits = self._tile(base, stage_id, order, vector_axis, dot)
                if consumer_id is None:
                    branches.append((base.state_object, stage_id - 1))
                    continue
                for depth in (1, 2):
                    new = base.copy()
                    fuse_into(new, stage_id, consumer_id, splits, depth, order)
                    vectorise_rows(self.device, new, consumer_id, wide[-1])
                    branches.append((new.state_object, stage_id - 1))
        return branches

    def _tile(
        self,
        state: State,
        stage_id: int,
        order: tuple[int, ...],
        vector_axis: int,
        dot: DotPlan | None,
    ) -> dict[int, int]:
        """Tile the stage in place. Returns the split step of each spatial axis that has one."""
        stage = state.stages[stage_id]
        op, rank = stage.compute, len(stage.compute.axes)
        first = next((n for n, axis in enumerate(op.reduce_axes) if axis.extent > 1), 0)
        instruction, dotted, dot_lanes = dot or ("", 0, 0)
        splits: dict[int, int] = {}
        parts: dict[int, list[Iterator]] = {}
        for axis in sorted(order):
            splits[axis] = len(state.transform_steps)
            # Rows whose reductions differ in length cannot share a tile.
            rows = 1 if op.axes[axis] in op.length_axes else None
            lengths = [None, rows, dot_lanes or None] if axis == vector_axis else [None, rows]
            parts[axis] = state.split(stage_id, stage.iters[axis], lengths)
        reducing = list(stage.iters[rank:])
        block: list[Iterator] = []
        terms: list[Iterator] = []
        fields: list[Iterator] = []
        if not op.lengths and not dot_lanes and (groups := groups_along(op, op.reduce_axes[first])):
            lengths = [outer // inner for inner, outer in pairwise([1, *groups])]
            whole, *inside = state.split(stage_id, reducing[first], lengths[::-1])
            fields = [inside.pop()] if groups[0] <= MOST_FIELDS else []
            *block, rolled = state.split(stage_id, whole, [None])
            reducing[first : first + 1] = [rolled, *inside]
        elif not op.lengths:
            words = [DOT_TERMS[instruction]] if dot_lanes and dotted == first else []
            cuts = state.split(stage_id, reducing[first], [None, *words])
            block, reducing[first], terms = cuts[:1], cuts[1], cuts[2:]
            if dot_lanes and dotted != first:
                word = [DOT_TERMS[instruction]]
                reducing[dotted], *terms = state.split(stage_id, reducing[dotted], word)
            if not dot_lanes and _has_short_taps(op, first, op.axes[vector_axis]):
                reducing.append(reducing.pop(first))

        units = [it for axis, it in enumerate(stage.iters[:rank]) if axis not in order]
        outer, middle = ([parts[axis][level] for axis in order] for level in (0, 1))
        unrolled = [parts[axis][2] for axis in sorted(order, key=lambda n: (n == vector_axis, n))]
        unrolled, lanes = [*fields, *unrolled], parts[vector_axis][3]
        state.reorder(
            stage_id, [*units, *outer, *block, *middle, *reducing, *unrolled, lanes, *terms]
        )
        state.accumulate(stage_id, reducing[0])
        for it in unrolled:
            state.unroll(stage_id, it)
        state.vectorize(stage_id, lanes)
        for it in terms:
            state.dot_product(stage_id, it, instruction)
        return splits


def _vector_axes(op: Op, wide: list[int]) -> list[int]:
    """The last axis, and the last of each other group of axes along which an operand is reused."""

    def reused_along(axis: Var) -> tuple[bool, ...]:
        return tuple(axis not in free_vars(read) for read in op.reads)

    wide = [n for n in wide if op.axes[n] not in op.length_axes]
    last_of_group = {reused_along(op.axes[n]): n for n in wide}
    chosen = [n for reused, n in last_of_group.items() if any(reused) or n == wide[-1]]
    return sorted(chosen, reverse=True)


def _has_short_taps(op: Op, first: int, vector_axis: Var) -> bool:
    """Whether the first reduction axis had better be innermost, as channels before a window had.

    LLVM unrolls a short loop of taps, and spills the tile to keep the scalars that taps share.
    But the channels must not all fall into a few sets of the cache.
    """
    channels, *taps = op.reduce_axes[first:]
    if not 1 < max((tap.extent for tap in taps), default=1) <= channels.extent / 2:
        return False
    scalars = [read for read in op.reads if vector_axis not in free_vars(read)]
    if len(scalars) != 1 or all(isinstance(index, Var) for index in scalars[0].indices):
        return False
    step = (element_step(scalars[0], channels) or 0) * itemsize(scalars[0].dtype)
    return step % _CONFLICTING_BYTES != 0
