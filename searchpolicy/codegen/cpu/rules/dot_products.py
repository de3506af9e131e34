"""Which dot-product instruction a register tile can use, and along which of its axes."""

from __future__ import annotations

from typing import NamedTuple

from cost_models.machine import Machine
from searchpolicy.codegen.sketches.rule import Rule
from searchpolicy.ir.definition.expr import Var, free_vars
from searchpolicy.ir.definition.graph import Op
from searchpolicy.ir.schedule.intrinsics import (
    BFLOAT16_DOTS,
    DOT_TERMS,
    dot_factors,
    fills_words,
    has_small_lanes,
)
from searchpolicy.ir.schedule.packs import packable_reads
from searchpolicy.ir.schedule.state_object import StateObject

_LEAST_LANES = 4


class DotPlan(NamedTuple):
    instruction: str
    axis: int  # Of the reduction axes, the one that gives the terms.
    lanes: int


def _axis_of_words(op: Op, instruction: str, vector_axis: Var) -> int:
    """The reduction axis along which a dot product's terms lie side by side, in whole words."""
    factors = dot_factors(op, instruction)
    scalars = [each for each in factors if vector_axis not in free_vars(each)]
    innermost = free_vars(*(index for each in scalars for index in each.indices[-1:]))
    for n, axis in enumerate(op.reduce_axes):
        is_shared = all(axis in free_vars(each) for each in factors)
        if is_shared and axis.extent % DOT_TERMS[instruction] == 0 and axis in innermost:
            return n
    return next((n for n, axis in enumerate(op.reduce_axes) if axis.extent > 1), 0)


def _plan(rule: Rule[Machine], op: Op, instruction: str, vector_axis: Var) -> DotPlan | None:
    if not instruction or len(packable_reads(op)) != 2:
        return None
    axis, lanes = _axis_of_words(op, instruction, vector_axis), rule.device.lanes(4)
    while lanes > vector_axis.extent:
        lanes //= 2
    terms, count = op.reduce_axes[axis], DOT_TERMS[instruction]
    in_lanes = [each for each in dot_factors(op, instruction) if vector_axis in free_vars(each)]
    fits = len(in_lanes) == 1 and terms in free_vars(*in_lanes) and terms.extent >= count
    # A pinned layout has no zeros for a last word, and an infinity times a zero would be NaN.
    fits &= not (rule.settings.layouts and terms.extent % count)
    fits &= instruction not in BFLOAT16_DOTS or fills_words(terms, instruction)
    return DotPlan(instruction, axis, lanes) if fits and lanes >= _LEAST_LANES else None


def dot_plans(
    rule: Rule[Machine], state: StateObject, stage_id: int, vector_axis: Var
) -> list[DotPlan | None]:
    """The ways to update a tile that are worth a search. None stands for plain multiply-adds."""
    op, machine = state.stages[stage_id].compute, rule.device
    # These take subnormal numbers for zero, and are not faster on every CPU, so they only compete.
    if rule.settings.vector_math and (plan := _plan(rule, op, machine.bfloat16_dot, vector_axis)):
        return [plan, None]
    instruction = machine.dot_instruction
    if instruction == "vpmaddwd" and has_small_lanes(op, {vector_axis}):
        instruction = "vpmaddubsw"
    elif instruction == "vpmaddwd":
        last_digits = {layout[-1][1] for layout in rule.settings.layouts.values() if layout}
        instruction = instruction if DOT_TERMS[instruction] in last_digits else "vpmaddwd2"
    return [_plan(rule, op, instruction, vector_axis)]
